"""Declares tools in TypeScript, as Kimi K2.5 was trained to see them.

Its template takes this text as `tools_ts_str`. Kimi's tokenizer makes it with Python code, which is never run.
"""

import json
from typing import Any

from headrace.errors import UserError
from headrace.structured_output.json_schema import Schema, list_at

_INDENT = "  "
_ROOT_NAME = "parameters"  # for a schema that refers to itself
_NAMES = {"integer": "number", "object": "{}", "array": "Array<any>"}
_LIMITS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}


def declare_tools(tools: list[Any]) -> str:
    try:
        functions = "".join(_function(tool["function"]) for tool in tools)
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"a tool needs a function with a name, and parameters in JSON Schema: {error!r}") from None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


def _function(function: dict[str, Any]) -> str:
    schema = function.get("parameters") or {}
    parameters = _object(schema, indent="")
    text = ""
    if '"$ref": "#"' in json.dumps(schema):
        text += f"interface {_ROOT_NAME} {parameters}\n"
        parameters = _ROOT_NAME
    for name, definition in (schema.get("$defs") or schema.get("definitions") or {}).items():
        text += f"{_description(definition, indent='')}interface {name} {_type(definition, indent='')}\n"
    return f"{text}{_description(function, indent='')}type {function['name']} = (_: {parameters}) => any;\n"


def _type(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict):
        return "any" if schema else "never"
    if reference := schema.get("$ref"):
        return _ROOT_NAME if reference == "#" else reference.rpartition("/")[2]
    if branches := list_at(schema, "anyOf") or list_at(schema, "oneOf"):
        return " | ".join(_type(branch, indent) for branch in branches)
    if values := list_at(schema, "enum"):
        return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in values)
    kind = schema.get("type", "any")
    if kind == "object":
        return _object(schema, indent)
    if kind == "array":
        return _array(schema.get("items") or {}, indent)
    return " | ".join(_NAMES.get(name, name) for name in list_at(schema, "type") or [kind])


def _object(schema: Schema, indent: str) -> str:
    inner = indent + _INDENT
    properties = schema.get("properties") or {}
    required = set(list_at(schema, "required"))
    names = sorted(properties, key=lambda name: (name not in required, name))
    members = [_member(name if name in required else f"{name}?", properties[name], inner) for name in names]
    if (others := schema.get("additionalProperties")) is not None:
        members.append(f"{inner}[k: string]: {_type(others, inner)}")
    if not members:
        return "{}"
    return "{\n" + ",\n".join(members) + f"\n{indent}}}"


def _member(key: str, schema: Any, indent: str) -> str:
    comments = _comments(schema, indent)
    if isinstance(schema, dict) and (default := schema.get("default")) is not None:
        shown = str(default) if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
        comments += f"{indent}// Default: {shown}\n"
    return f"{comments}{indent}{key}: {_type(schema, indent)}"


def _array(items: Any, indent: str) -> str:
    inner = indent + _INDENT
    if comments := _comments(items, inner):
        return f"Array<\n{comments}{inner}{_type(items, inner)}\n{indent}>"
    return f"Array<{_type(items, indent)}>"


def _comments(schema: Any, indent: str) -> str:
    """A value's description, and then its limits."""
    text = _description(schema, indent)
    if not isinstance(schema, dict) or "enum" in schema:
        return text
    if limits := [f"{key}: {schema[key]}" for key in _LIMITS.get(str(schema.get("type")), ()) if key in schema]:
        text += f"{indent}// {', '.join(limits)}\n"
    return text


def _description(schema: Any, indent: str) -> str:
    if not isinstance(schema, dict) or not schema.get("description"):
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in schema["description"].split("\n"))
