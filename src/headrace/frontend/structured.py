"""A user's schema, regex, choices or grammar, as a grammar that the engine can enforce."""

import json
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from headrace.checkpoint import Checkpoint
from headrace.engine.grammars import new_matcher
from headrace.messages import Grammar
from headrace.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_CHARACTERS = 2**20
MAX_GRAMMAR_LINES = 2048  # Reading GBNF takes time that grows with the square of its rules.


def grammar_of(params: StructuredOutputsParams) -> Grammar:
    try:
        params = msgspec.convert(msgspec.structs.asdict(params), StructuredOutputsParams)
        if params.regex is not None:
            return Grammar(lark(f"start: /{regex_to_lark(params.regex, use_ascii='d')}/"))
        if params.grammar is not None:
            if params.grammar.count("\n") > MAX_GRAMMAR_LINES:
                raise ValueError(f"the grammar is over the limit of {MAX_GRAMMAR_LINES} lines")
            return Grammar(lark(any_to_lark(_within_limit(params.grammar))))
        if params.choice is not None:
            if not params.choice:
                raise ValueError("choice is empty")
            return Grammar(lark("start: CHOICE", "CHOICE: " + " | ".join(map(literal, params.choice))))
        return Grammar(lark(f"start: %json {schema_text(schema_of(params))}"), is_json=True)
    except Exception as error:  # The GBNF reader raises plain Exception.
        raise ValueError(f"the structured output is not valid: {error}") from None


def schema_of(params: StructuredOutputsParams) -> Any:
    """None unless it asks for JSON."""
    schema = {"type": "object"} if params.json_object else params.json
    return json.loads(schema) if isinstance(schema, str) else schema


def schema_text(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    # A schema's own options could tell llguidance to skip the keywords that it cannot enforce.
    return json.dumps(schema | {"x-guidance": {"lenient": False}})


def lark(*rules: str) -> str:
    # Forcing allows fixed text only as the tokenizer splits it, and fails where that gives an added token.
    return LLMatcher.grammar_from_lark("\n".join([*rules, '%llguidance {"no_forcing": true}']))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def checked_grammar(checkpoint: Checkpoint, grammar: Grammar) -> Grammar:
    """Compiles it, which can take a second but does not hold the GIL."""
    if problem := _problem(checkpoint, _within_limit(grammar.definition)):
        raise ValueError(f"the schema or grammar cannot be enforced: {problem}")
    return grammar


@lru_cache(32)
def _problem(checkpoint: Checkpoint, definition: str) -> str:
    matcher = new_matcher(checkpoint, definition)
    matcher.compute_bitmask()  # A grammar that matches nothing fails only here.
    return (matcher.get_error() or "; ".join(matcher.get_grammar_warnings()))[:1000]


def _within_limit(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"the schema or grammar has {len(text)} characters; the limit is {MAX_GRAMMAR_CHARACTERS}")
    return text
