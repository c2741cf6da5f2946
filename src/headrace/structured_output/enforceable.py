"""Rewrites the keywords that pydantic and zod emit, and llguidance refuses, into ones that it enforces.

What only annotates is dropped. A keyword that has no rewrite stays, and llguidance then refuses it by name.
Subschemas are changed where they stand, since a `$ref` may point to any of them.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from headrace.errors import UserError
from headrace.structured_output.json_schema import Schema, list_at, resolve_pointer, subschemas

ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# llguidance refuses these, or takes them for limits where they stand beside a recursive reference.
_ANNOTATIONS = ("contentSchema", "deprecated", "discriminator")
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_NOTHING: Schema = {"enum": []}  # allows no value, as `false` does
_MAX_NAME_CHARACTERS = 2**21  # Many records can refer to one long list of names.

# llguidance has formats only for values, so keys need patterns.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_KEY_PATTERNS = {
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
}
_ON_STRINGS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "pattern", "minLength", "maxLength"}


def make_enforceable(root: Schema) -> None:
    """Rewrite a schema in place."""
    schemas = list(_reachable(root))
    tags: set[tuple[int, str]] = set()
    for schema in schemas:
        _untie_discriminated_union(schema, root, tags)
        _drop_annotations(schema)
        _drop_branches_with_lookarounds(schema)
        if schema.get("not") is True or schema.get("not") == {}:  # zod's `undefined` and `never`
            del schema["not"]
            schema |= _NOTHING

    name_characters = 0
    for schema in schemas:
        if "propertyNames" in schema:
            name_characters += len(json.dumps(_resolved(schema["propertyNames"], root)))
            if name_characters > _MAX_NAME_CHARACTERS:
                raise UserError(f"the schema's propertyNames come to over {_MAX_NAME_CHARACTERS} characters in all")
            _limit_keys(schema, root)


def _reachable(root: Schema) -> Iterator[Schema]:
    seen = set()
    stack: list[Any] = [root]
    while stack:
        schema = stack.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            stack += subschemas(schema)
            stack += [schema.get("propertyNames"), resolve_pointer(root, schema.get("$ref"))]


def _resolved(schema: Any, root: Schema) -> Any:
    """The target of a schema that is only a reference, or else the schema."""
    if isinstance(schema, dict) and _ON_STRINGS & schema.keys() == {"$ref"}:
        return resolve_pointer(root, schema["$ref"])
    return schema


def _drop_annotations(schema: Schema) -> None:
    for key in _ANNOTATIONS:
        schema.pop(key, None)
    if schema.get("format") not in ENFORCED_FORMATS:
        schema.pop("format", None)
    elif _has_lookaround(schema):  # zod restates a format as a pattern.
        del schema["pattern"]
    # No grammar can forbid repeats. A set drops them as it is read, which matters only if it must have several items.
    min_items = schema.get("minItems", 0)
    if not schema.get("uniqueItems") or min_items in (0, 1):
        schema.pop("uniqueItems", None)


def _has_lookaround(schema: Any) -> bool:
    return isinstance(schema, dict) and bool(_LOOKAROUND.search(str(schema.get("pattern", ""))))


def _drop_branches_with_lookarounds(schema: Schema) -> None:
    """pydantic writes a decimal as a number or a string of such a pattern, and the number will do."""
    branches = list_at(schema, "anyOf")
    if not any(isinstance(branch, dict) and branch.get("type") == "number" for branch in branches):
        return
    for branch in filter(_has_lookaround, branches):
        del branch["pattern"]
        branch |= _NOTHING


def _untie_discriminated_union(schema: Schema, root: Schema, done: set[tuple[int, str]]) -> None:
    """Once every branch must have its tag, which a default leaves optional, no value fits two of them.

    `done` holds the branches, by id, with the tags that they have been given.
    """
    match schema:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)} if "anyOf" not in schema:
            schema["anyOf"] = schema.pop("oneOf")
        case _:
            return
    for branch in branches:
        branch = _resolved(branch, root)
        if isinstance(branch, dict) and "properties" in branch and (id(branch), tag) not in done:
            done.add((id(branch), tag))
            if tag not in list_at(branch, "required"):
                branch["required"] = [*list_at(branch, "required"), tag]


def _limit_keys(schema: Schema, root: Schema) -> None:
    """Replace `propertyNames` by a further part that allows only such keys."""
    keys = _resolved(schema["propertyNames"], root)
    if keys is True:
        keys = {}
    if not isinstance(keys, dict):
        return
    limits = _ON_STRINGS & keys.keys()
    part: Schema
    if not limits and "format" not in keys:
        del schema["propertyNames"]
        schema.setdefault("additionalProperties", True)
        return
    if names := _names(keys):
        part = {"properties": dict.fromkeys(names, True)}
    elif pattern := _key_pattern(keys, limits):
        part = {"patternProperties": {pattern: True}}
    else:
        return
    del schema["propertyNames"]
    schema["allOf"] = [*list_at(schema, "allOf"), part | {"additionalProperties": False}]


def _names(keys: Any) -> list[str]:
    """The keys that a schema lists, or none if it is not just a list."""
    if not isinstance(keys, dict):
        return []
    limits = _ON_STRINGS & keys.keys()
    if limits == {"anyOf"}:
        branches = [_names(branch) for branch in list_at(keys, "anyOf")]
        return [name for names in branches for name in names] if all(branches) else []
    values = []
    if limits == {"const"}:
        values = [keys["const"]]
    elif limits == {"enum"}:
        values = list_at(keys, "enum")
    # An enum of numbers stands for their text.
    return [value if isinstance(value, str) else json.dumps(value) for value in values]


def _key_pattern(keys: Schema, limits: set[str]) -> str | None:
    if limits == {"pattern"}:
        return str(keys["pattern"])
    if not limits:
        return _KEY_PATTERNS.get(keys["format"])
    if limits <= {"minLength", "maxLength"} and "format" not in keys:
        return rf"^[\s\S]{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return None
