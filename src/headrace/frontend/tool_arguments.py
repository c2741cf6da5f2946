"""Gives a call's arguments the types that its tool's schema declares."""

import json
from typing import Any

from headrace.errors import UserError
from headrace.frontend.tool_formats import Untyped, load_json
from headrace.structured_output.json_schema import resolve_pointer

_TYPE_NAMES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Some templates show these.


class ArgumentTypes:
    """The JSON types of one tool's parameters."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        self._by_reference: dict[str, set[str]] = {}
        properties = schema.get("properties", {})
        self._by_name = {name: self._declared(member) for name, member in properties.items()}

    def convert(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: _as_declared(value, self._by_name.get(name, set())) for name, value in arguments.items()}

    def _declared(self, schema: Any) -> set[str]:
        if isinstance(schema, bool):
            return set()
        if not isinstance(schema, dict):
            raise UserError(f"a schema must be an object, not {type(schema).__name__}")
        types = _named_types(schema)
        types.update(_type_of(value) for value in _list_at(schema, "enum"))
        for keyword in ("anyOf", "oneOf", "allOf"):
            for part in _list_at(schema, keyword):
                types |= self._declared(part)
        if isinstance(reference := schema.get("$ref"), str):
            types |= self._referenced(reference)
        return types

    def _referenced(self, reference: str) -> set[str]:
        if reference not in self._by_reference:
            self._by_reference[reference] = set()  # It may refer to itself.
            self._by_reference[reference] = self._declared(resolve_pointer(self._root, reference) or {})
        return self._by_reference[reference]


def _named_types(schema: dict[str, Any]) -> set[str]:
    names = schema.get("type", [])
    if not isinstance(names, list):
        names = [names]
    for name in names:
        if name not in _TYPE_NAMES.values():
            raise UserError(f"{name!r} is not a JSON type")
    return set(names)


def _list_at(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    if not isinstance(value, list):
        raise UserError("enum, anyOf, oneOf and allOf must be lists")
    return value


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _as_declared(value: Any, types: set[str]) -> Any:
    if isinstance(value, int | float) and types == {"string"}:
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    was_quoted = not isinstance(value, Untyped)
    if was_quoted and (not types or "string" in types):
        return value
    try:
        parsed = load_json(_PYTHON_CONSTANTS.get(value, value))
        json.dumps(parsed, allow_nan=False)
    except ValueError:
        return value
    if not types:
        return parsed
    kind = _type_of(parsed)
    is_declared = kind in types or (kind == "integer" and "number" in types)
    return parsed if is_declared and kind != "string" else value
