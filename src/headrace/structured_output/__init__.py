"""Holds outputs to a JSON schema, a regex, a list of choices or a grammar, with llguidance.

`grammars` writes a user's constraint in llguidance's form. The engine's `manager` gives each distinct
grammar a `worker` process, which compiles it and computes its masks within a budget. A costly grammar
can then be stopped at any moment, and no step has to wait for it.
"""
