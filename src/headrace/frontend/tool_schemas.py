"""Reads a tool's JSON schema: the types of its parameters, under whatever names its author gave them."""

from typing import Any, NamedTuple

from headrace.errors import UserError
from headrace.structured_output.json_schema import (
    COMBINERS,
    DEFINITIONS,
    NAMED_CHILDREN,
    OTHER_CHILDREN,
    Schema,
    reachable,
    resolve_pointer,
)

Types = frozenset[str]
NO_TYPES: Types = frozenset()  # The schema does not say.

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_LOOSE_NAMES = {
    "string": "string str text char varchar",
    "integer": "integer int long short uint int32 int64",
    "number": "number float double decimal float32 float64",
    "boolean": "boolean bool",
    "array": "array list tuple set sequence",
    "object": "object dict map mapping",
    "null": "null none",
}
_STANDARD_NAME = {loose: name for name, spellings in _LOOSE_NAMES.items() for loose in spellings.split()}


class ParameterTypes(NamedTuple):
    """The JSON types that each parameter of a tool may have."""

    named: dict[str, Types]
    others: Types = NO_TYPES

    def of(self, name: str) -> Types:
        return self.named.get(name, self.others)


UNKNOWN_PARAMETERS = ParameterTypes({})


def with_standard_types(schema: Any) -> Any:
    """A copy in which names such as "int" and "List[str]" are those of JSON Schema."""
    if isinstance(schema, list):
        return [with_standard_types(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword == "type" and value in ("any", "Any"):
            del copy[keyword]
        elif keyword == "type":
            copy[keyword] = _standard_name(value)
        elif keyword in OTHER_CHILDREN or keyword in COMBINERS:
            copy[keyword] = with_standard_types(value)
        elif keyword in (*NAMED_CHILDREN, *DEFINITIONS) and isinstance(value, dict):
            copy[keyword] = {name: with_standard_types(child) for name, child in value.items()}
    return copy


def _standard_name(name: Any) -> Any:
    if isinstance(name, list):
        return [_standard_name(each) for each in name]
    if not isinstance(name, str):
        return name
    return _STANDARD_NAME.get(name.partition("[")[0].lower(), name)


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def parameter_types(schema: Schema) -> ParameterTypes:
    finder = _TypeFinder(schema)
    named: dict[str, Types] = {}
    others = NO_TYPES
    for part in reachable(schema, _parts):  # Each of these describes the arguments as a whole.
        if isinstance(properties := part.get("properties"), dict):
            for name, member in properties.items():
                named[name] = finder.declared(member) | named.get(name, NO_TYPES)
        if isinstance(member := part.get("additionalProperties"), dict):
            others |= finder.declared(member)
    return ParameterTypes(named, others)


class _TypeFinder:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._by_reference: dict[str, Types] = {}

    def declared(self, schema: Any) -> Types:
        if isinstance(schema, bool):
            return NO_TYPES
        if not isinstance(schema, dict):
            raise UserError(f"a schema must be an object, not {type(schema).__name__}")
        names = schema.get("type")
        if not isinstance(names, list):
            names = [names]
        types = {name for name in _LOOSE_NAMES if name in names}
        types.update(map(type_of, _list_at(schema, "enum")))
        if "const" in schema:
            types.add(type_of(schema["const"]))
        for part in _parts(schema):
            types |= self.declared(part)
        if isinstance(reference := schema.get("$ref"), str):
            types |= self._referenced(reference)
        return frozenset(types)

    def _referenced(self, reference: str) -> Types:
        if reference not in self._by_reference:
            self._by_reference[reference] = NO_TYPES  # It may refer to itself.
            self._by_reference[reference] = self.declared(resolve_pointer(self._root, reference) or {})
        return self._by_reference[reference]


def _parts(schema: Schema) -> list[Any]:
    return [part for keyword in COMBINERS for part in _list_at(schema, keyword)]


def _list_at(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    if not isinstance(value, list):
        raise UserError("enum, anyOf, oneOf and allOf must be lists")
    return value
