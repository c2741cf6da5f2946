"""Writes a user's schema, regex, choices or grammar in llguidance's form. Nothing is compiled here."""

import json
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from headrace.errors import UserError
from headrace.messages import Grammar
from headrace.sampling_params import StructuredOutputsParams
from headrace.structured_output.closed_objects import close_objects
from headrace.structured_output.enforceable import make_enforceable

MAX_DEFINITION_CHARACTERS = 2**20
MAX_REGEX_CHARACTERS = 2**14
MAX_GRAMMAR_CHARACTERS = 2**16
MAX_GRAMMAR_LINES = 2048
FRAMED = "framed"  # what a frame calls the grammar within it

# Forcing allows fixed text only as the tokenizer splits it, and fails where that gives an added token.
_NO_FORCING = '%llguidance {"no_forcing": true}'


def grammar_of(params: StructuredOutputsParams) -> Grammar:
    try:
        params = msgspec.convert(msgspec.structs.asdict(params), StructuredOutputsParams)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise _invalid(error) from None
    if params.regex is not None:
        return _regex_grammar(params.regex)
    if params.grammar is not None:
        return _raw_grammar(params.grammar)
    if params.choice is not None:
        return _choice_grammar(params.choice)
    return lark_grammar([f"start: {json_rule(schema_of(params))}"], is_json=True)


def schema_of(params: StructuredOutputsParams) -> Any:
    """The JSON schema that `params` ask for, or None if they ask for something else."""
    if params.json_object:
        return {"type": "object"}
    if not isinstance(params.json, str):
        return params.json
    _check_size("schema", len(params.json), MAX_DEFINITION_CHARACTERS)
    try:
        return json.loads(params.json)
    except (ValueError, RecursionError) as error:
        raise _invalid(error) from None


def json_rule(schema: Any, close_empty: bool = False) -> str:
    """The body of a Lark rule that matches this schema, once it is enforceable and its objects are closed."""
    if not isinstance(schema, dict):
        raise UserError("a JSON schema must be an object")
    try:
        text = json.dumps(schema)
        _check_size("schema", len(text), MAX_DEFINITION_CHARACTERS)
        schema = json.loads(text)  # a copy of our own
        make_enforceable(schema)
        # A schema's own options could tell llguidance to skip the keywords that it cannot enforce.
        return "%json " + json.dumps(close_objects(schema, close_empty) | {"x-guidance": {"lenient": False}})
    except RecursionError:
        raise UserError("a JSON schema is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise _invalid(error) from None


def literal(text: str) -> str:
    """A Lark terminal that matches this text."""
    return json.dumps(text, ensure_ascii=False)


def lark_grammar(rules: list[str], is_json: bool = False) -> Grammar:
    definition = "\n".join([*rules, _NO_FORCING])
    check_total_size(len(definition))
    _check_unicode(definition)
    return Grammar(definition, is_json=is_json)


def check_total_size(characters: int) -> None:
    """For all of a grammar's rules. Closed and escaped, they are longer than what the user wrote."""
    _check_size("whole grammar", characters, 4 * MAX_DEFINITION_CHARACTERS)


def whole_definition(grammar: Grammar) -> str:
    """What llguidance compiles."""
    definition = grammar.definition
    if grammar.is_raw:
        definition = convert_raw(definition).definition
    if not grammar.frame:
        return definition
    return json.dumps({"grammars": [{"lark_grammar": grammar.frame}, {"name": FRAMED, "lark_grammar": definition}]})


def convert_raw(text: str) -> Grammar:
    """A user's Lark or GBNF in llguidance's form. The time can grow with the square of its size."""
    try:
        rules = any_to_lark(text)
    except Exception as error:  # The GBNF reader raises plain Exception.
        raise _invalid(error) from None
    return lark_grammar([rules])


def _regex_grammar(regex: str) -> Grammar:
    _check_size("regex", len(regex), MAX_REGEX_CHARACTERS)
    _check_unicode(regex)
    return lark_grammar([f"start: /{regex_to_lark(regex, use_ascii='d')}/"])


def _raw_grammar(text: str) -> Grammar:
    _check_size("grammar", len(text), MAX_GRAMMAR_CHARACTERS)
    _check_size("grammar", text.count("\n"), MAX_GRAMMAR_LINES, unit="lines")
    _check_unicode(text)
    return Grammar(text, is_raw=True)


def _choice_grammar(choices: list[str]) -> Grammar:
    if not choices:
        raise UserError("choice is empty")
    _check_size("list of choices", sum(map(len, choices)) + len(choices), MAX_DEFINITION_CHARACTERS)
    return lark_grammar(["start: CHOICE", "CHOICE: " + " | ".join(map(literal, choices))])


def _invalid(cause: Exception) -> UserError:
    return UserError(f"the structured output is not valid: {cause}")


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError("the structured output holds a lone surrogate") from None


def _check_size(name: str, size: int, limit: int, unit: str = "characters") -> None:
    if size > limit:
        raise UserError(f"the {name} has {size} {unit}; the limit is {limit}")
