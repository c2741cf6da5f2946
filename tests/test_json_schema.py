"""A schema that lists properties allows no others, and still allows everything that it names."""

import copy
import json

import pytest
from support.grammars import allows, matches

from headrace import StructuredOutputsParams
from headrace.errors import UserError
from headrace.frontend.tool_formats import FORMATS
from headrace.frontend.tool_grammar import tool_grammar
from headrace.frontend.tools import Tools
from headrace.structured_output.closed_objects import close_objects
from headrace.structured_output.grammars import grammar_of


def having(*names, **keywords):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **keywords}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


A = {"a": 1}
AB = {"a": 1, "b": 2}
AZ = {"a": 1, "z": 0}
INHERITING = {
    "properties": {"base": ref("base"), "child": {"allOf": [ref("base"), having("b")]}},
    "$defs": {"base": having("a")},
}


@pytest.mark.parametrize(
    "schema, valid, invented",
    [
        (having("a"), A, AZ),
        (having("a", required=["a", "b"]), AB, AB | AZ),
        ({"type": "array", "items": having("a")}, [A], [AZ]),
        ({"type": "array", "prefixItems": [having("a")]}, [A], [AZ]),
        ({"type": "object", "additionalProperties": having("a")}, {"any": A}, {"any": AZ}),
        ({"properties": {"properties": having("a")}}, {"properties": A}, {"properties": AZ}),
        ({"anyOf": [having("a"), having("b")]}, A, AB),
        ({"allOf": [having("a")]}, A, AZ),
        ({"prefixItems": [having("a")], "items": having("b")}, [A, {"b": 2}], [AB]),
        ({"allOf": [{"items": having("a")}, {"items": having("a"), "minItems": 1}]}, [A], [AZ]),
        ({"allOf": [{"properties": {"a": {"enum": [1, 2]}}}, {"properties": {"a": {"const": 1}}}]}, A, AZ),
        ({"allOf": [having("a"), having("b")]}, AB, AB | AZ),
        (having("a", anyOf=[having("b"), {"required": ["a"]}]), AB, AB | AZ),
        (having("a", **ref("b"), **{"$defs": {"b": having("b")}}), AB, AB | AZ),
        (INHERITING, {"base": A, "child": AB}, {"base": AB}),
        (INHERITING, {"child": AB}, {"child": AB | AZ}),
        ({"properties": {"a": {"const": 1}, "next": {"$ref": "#"}}}, {"next": {"next": A}}, {"next": {"next": AZ}}),
        ({"$ref": "#/components/a~1b", "components": {"a/b": having("a")}}, A, AZ),
        ({"$ref": "#/parts/1", "parts": [having("z"), having("a")]}, A, AZ),
        ({"$id": "https://example.com/a", "$ref": "#/definitions/a", "definitions": {"a": having("a")}}, A, AZ),
    ],
)
def test_an_object_gets_no_key_that_its_schema_does_not_name(schema, valid, invented):
    before = copy.deepcopy(schema)
    assert allows(schema, valid)
    assert not allows(schema, invented)
    assert schema == before


@pytest.mark.parametrize(
    "schema, value",
    [
        ({"type": "object"}, AZ),
        (having(), AZ),
        (having("a", additionalProperties=True), AZ),
        (having("a", additionalProperties={"type": "integer"}), AZ),
        (having("a", patternProperties={"^z": {"type": "integer"}}), AZ),
        (having("a", required=["a"], minProperties=2), AZ),
        (having("a", const=AZ), AZ),
        ({"const": {"properties": A}}, {"properties": A}),
        ({"allOf": [{"properties": {"x": having("a")}}, {"properties": {"x": having("b")}}]}, {"x": AB}),
    ],
)
def test_a_schema_that_asks_for_other_keys_keeps_them(schema, value):
    assert allows(schema, value)


@pytest.mark.parametrize("other", [having("b", required=["b"]), {"const": AB}, {"minProperties": 2}])
@pytest.mark.parametrize(
    "first, second",
    [
        ("items", "items"),
        ("prefixItems", "prefixItems"),
        ("prefixItems", "items"),
        ("properties", "additionalProperties"),
        ("additionalProperties", "additionalProperties"),
        ("properties", "patternProperties"),
        ("patternProperties", "additionalProperties"),
    ],
)
def test_two_parts_that_describe_one_child_do_not_close_it_against_each_other(first, second, other):
    def part(keyword, child):
        forms = {"prefixItems": [child], "properties": {"x": child}, "patternProperties": {"^x": child}}
        return {keyword: forms.get(keyword, child)}

    schema = {"allOf": [part(first, having("a", required=["a"])), part(second, other)]}
    assert close_objects(schema) is schema
    assert allows(schema, [AB] if "items" in first.lower() else {"x": AB})


@pytest.mark.parametrize(
    "parameters, valid, invented",
    [
        (having(required=[]), {}, A),
        (having(required=["a"]), A, AZ),
        ({"properties": {"x": having()}}, {"x": {}}, {"x": A}),
    ],
)
def test_a_tool_with_empty_properties_gets_no_invented_key(parameters, valid, invented):
    tools = Tools([{"function": {"name": "f", "strict": True, "parameters": parameters}}], FORMATS["llama3_json"])
    grammar = tool_grammar(tools, {}, only="f", required=True, parallel=False)

    def allows_call(arguments):
        return matches(grammar, tools.format.lead % "f" + json.dumps(arguments) + tools.format.tail)

    assert allows_call(valid)
    assert not allows_call(invented)


def test_a_schema_that_closing_would_blow_up_is_left_as_it_is():
    members = {str(index): {"allOf": [ref("large"), having("a")]} for index in range(2000)}
    schema = {"properties": members, "$defs": {"large": having("x" * 100_000)}}
    assert close_objects(schema) is schema


@pytest.mark.parametrize("schema", ["[" * 100_000, '{"items":' * 900 + "{}" + "}" * 900, "[]", {"const": {1j}}])
def test_what_is_no_schema_is_the_users_error(schema):
    with pytest.raises(UserError, match=r"not valid|too deeply|must be an object"):
        grammar_of(StructuredOutputsParams(json=schema))
