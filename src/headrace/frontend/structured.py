"""A user's schema, regex, choices or grammar, as a grammar that the engine can enforce."""

import json
from functools import lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from headrace.checkpoint import Checkpoint
from headrace.engine.grammars import new_matcher
from headrace.errors import UserError
from headrace.messages import Grammar
from headrace.sampling_params import StructuredOutputsParams

MAX_DEFINITION_CHARACTERS = 2**20
# The time to compile these can grow with the square of their size.
MAX_REGEX_CHARACTERS = 2**14
MAX_GRAMMAR_CHARACTERS, MAX_GRAMMAR_LINES = 2**16, 2048


def grammar_of(params: StructuredOutputsParams) -> Grammar:
    try:
        params = msgspec.convert(msgspec.structs.asdict(params), StructuredOutputsParams)
        if params.regex is not None:
            _check_size("regex", len(params.regex), MAX_REGEX_CHARACTERS)
            return Grammar(lark(f"start: /{regex_to_lark(params.regex, use_ascii='d')}/"))
        if params.grammar is not None:
            _check_size("grammar", len(params.grammar), MAX_GRAMMAR_CHARACTERS)
            _check_size("grammar", params.grammar.count("\n"), MAX_GRAMMAR_LINES, "lines")
            return Grammar(lark(any_to_lark(params.grammar)))
        if params.choice is not None:
            if not params.choice:
                raise UserError("choice is empty")
            return Grammar(lark("start: CHOICE", "CHOICE: " + " | ".join(map(literal, params.choice))))
        return Grammar(lark(f"start: %json {schema_text(schema_of(params))}"), is_json=True)
    except Exception as error:  # The GBNF reader raises plain Exception.
        raise UserError(f"the structured output is not valid: {error}") from None


def schema_of(params: StructuredOutputsParams) -> Any:
    """None unless it asks for JSON."""
    schema = {"type": "object"} if params.json_object else params.json
    return json.loads(schema) if isinstance(schema, str) else schema


def schema_text(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise UserError("a JSON schema must be an object")
    # A schema's own options could tell llguidance to skip the keywords that it cannot enforce.
    return json.dumps(schema | {"x-guidance": {"lenient": False}})


def lark(*rules: str) -> str:
    # Forcing allows fixed text only as the tokenizer splits it, and fails where that gives an added token.
    return LLMatcher.grammar_from_lark("\n".join([*rules, '%llguidance {"no_forcing": true}']))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def checked_grammar(checkpoint: Checkpoint, grammar: Grammar) -> Grammar:
    """Compiles it, which can take a second but does not hold the GIL."""
    _check_size("schema or list of choices", len(grammar.definition), MAX_DEFINITION_CHARACTERS)
    if problem := _problem(checkpoint, grammar.definition):
        raise UserError(f"the schema or grammar cannot be enforced: {problem}")
    return grammar


@lru_cache(32)
def _problem(checkpoint: Checkpoint, definition: str) -> str:
    matcher = new_matcher(checkpoint, definition)
    matcher.compute_bitmask()  # A grammar that matches nothing fails only here.
    return (matcher.get_error() or "; ".join(matcher.get_grammar_warnings()))[:1000]


def _check_size(name: str, size: int, limit: int, unit: str = "characters") -> None:
    if size > limit:
        raise UserError(f"the {name} has {size} {unit}; the limit is {limit}")
