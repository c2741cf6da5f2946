"""Schemas as pydantic and zod write them."""

import copy
import datetime
import enum
import json
import pathlib
import uuid
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher
from support.grammars import allows

from headrace import StructuredOutputsParams
from headrace.errors import UserError
from headrace.structured_output.grammars import grammar_of

ID = "12345678-1234-4234-8234-123456789abc"
NUMBER = {"type": "number"}
STRING = {"type": "string"}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: int = 0


class Branch(pydantic.BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Tree | None" = None


class Painted(pydantic.BaseModel):
    parts: dict[Colour, "Painted"]


Tree = Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]
Branch.model_rebuild()


@pytest.mark.parametrize(
    "kind, valid, invalid",
    [
        (set[int], [1, 2], ["a"]),
        (frozenset[Colour], ["red"], ["green"]),
        (dict[Colour, int], {"blue": 1}, {"green": 1}),
        (dict[Literal["a", "b"], int], {"a": 1, "b": 2}, {"a": "x"}),
        (dict[uuid.UUID, int], {ID: 1}, {"a": 1}),
        (dict[datetime.date, int], {"2020-12-31": 1}, {"2020-11-31": 1}),
        (dict[datetime.datetime, int], {"2020-12-31T23:00:00Z": 1}, {"today": 1}),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 1}, {"abc": 1}),
        (dict[pathlib.Path, int], {"/a": 1}, {"/a": "x"}),
        (Painted, {"parts": {"red": {"parts": {}}}}, {"parts": {"red": {"parts": {"green": {"parts": {}}}}}}),
        (Tree, {"kind": "branch", "child": {"kind": "leaf", "size": 1}}, {"size": 1}),
        (pathlib.Path, "/a", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.Json[int], "1", 1),
        (datetime.date, "2020-01-01", "today"),
    ],
)
def test_a_grammar_from_pydantic_allows_what_pydantic_does(kind, valid, invalid):
    adapter = pydantic.TypeAdapter(kind)
    schema = adapter.json_schema()
    before = copy.deepcopy(schema)
    assert allows(schema, valid) and not allows(schema, invalid)
    assert schema == before
    adapter.validate_json(json.dumps(valid))
    with pytest.raises(pydantic.ValidationError):
        adapter.validate_json(json.dumps(invalid))


def tagged(tag, **properties):
    return {"type": "object", "properties": {"kind": {"const": tag}, **properties}}


def one_of(*branches):
    """As zod writes a union of schemas that it reuses."""
    names = {str(index): branch for index, branch in enumerate(branches)}
    return {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in names], "$defs": names}


def record(keys, **keywords):
    return {"type": "object", "propertyNames": keys, "additionalProperties": NUMBER, **keywords}


@pytest.mark.parametrize(
    "schema, valid, invalid",
    [
        (record(STRING), {"a": 1}, {"a": "x"}),
        (record(STRING | {"pattern": "^[a-z]+$"}), {"a": 1, "b": 2}, {"A": 1}),
        (record(STRING | {"pattern": "^[a-z]+$"}), {}, {"a": "x"}),
        (record({"minLength": 1}), {"a": 1}, {"": 1}),
        (record({"anyOf": [{"const": "a"}, {"const": "b"}]}, required=["a", "b"]), {"a": 1, "b": 2}, {"a": 1}),
        (one_of(tagged("a"), tagged("b", next={"$ref": "#"})), {"kind": "b", "next": {"kind": "a"}}, {}),
        (one_of(tagged("a"), STRING, NUMBER), 1, None),
        ({"properties": {"next": {"$ref": "#", "deprecated": True, "x-order": 1}}}, {"next": {}}, {"other": 1}),
        ({"anyOf": [{"not": {}}, STRING]}, "a", None),
        (STRING | {"format": "cuid2", "pattern": "^[0-9a-z]+$"}, "a1", "A"),
        (STRING | {"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"}, "a@b.org", ".a@b.org"),
        ({"anyOf": [NUMBER, STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]}, 1.5, "."),
        ({"properties": {"format": {"const": {"format": "x"}}}}, {"format": {"format": "x"}}, {"format": {}}),
        (
            {"properties": {"a": record({"enum": ["x"]}), "b": {"$ref": "#/properties/a/additionalProperties"}}},
            {"a": {"x": 1}, "b": 2},
            {"b": "x"},
        ),
        ({"$ref": "#/components/set", "components": {"set": {"type": "array", "uniqueItems": True}}}, [1], 1),
    ],
)
def test_other_generators_keywords_are_enforced_or_ignored(schema, valid, invalid):
    assert allows(schema, valid) and not allows(schema, invalid)


@pytest.mark.parametrize(
    "schema, name",
    [
        ({"type": "array", "contains": STRING}, "contains"),
        (record({"pattern": "^a", "maxLength": 3}), "propertyNames"),
        (one_of(tagged("a"), tagged("a", size=NUMBER)), "oneOf"),
        (one_of(NUMBER, {"type": "integer"}), "oneOf"),
        (STRING | {"format": "uri", "pattern": "^(?!http:)"}, "look-around"),
        ({"not": STRING}, '"not"'),
        (STRING | {"pattern": "^(?=.*[0-9]).+$"}, "look-around"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(schema, name):
    grammar = grammar_of(StructuredOutputsParams(json=schema))
    assert name in LLMatcher.validate_grammar(grammar.definition).split("1 | start")[0]


def test_many_records_over_one_long_list_of_names_are_refused_before_they_are_copied():
    members = {str(index): record({"$ref": "#/$defs/names"}) for index in range(2000)}
    schema = {"properties": members, "$defs": {"names": {"enum": ["x" * 100_000]}}}
    with pytest.raises(UserError, match="propertyNames"):
        grammar_of(StructuredOutputsParams(json=schema))
