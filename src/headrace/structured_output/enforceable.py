"""Rewrites the keywords that pydantic and zod emit, and llguidance refuses, into ones that it enforces.

What only annotates is dropped. A keyword that has no rewrite stays, and llguidance then refuses it by name.
`uniqueItems` stays for `unique_items.py`.
Subschemas are changed where they stand, since a `$ref` may point to any of them.
"""

import json
import re
from typing import Any

from headrace.errors import UserError
from headrace.structured_output.json_schema import Schema, list_at, reachable, resolve_pointer, subschemas

ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# llguidance refuses these, or takes them for limits where they stand beside a recursive reference.
_ANNOTATIONS = ("contentSchema", "deprecated", "discriminator", "nullable")
_LOOKAROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
# How the patterns begin with which zod restates the formats email, duration and hostname. They look ahead.
_RESTATED_FORMATS = (r"^(?!\.)(?!.*\.\.)", r"^P(?:(\d+W)|(?!.*W)", r"^(?=.{1,253}\.?$)")
_NOTHING: Schema = {"enum": []}  # allows no value, as `false` does
_MAX_REFERENCED_CHARACTERS = 2**22

# llguidance has formats only for values, so keys need patterns, and so do strings without quotes.
_DATE = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
FORMAT_PATTERNS = {
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
}
_ON_STRINGS = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum", "pattern", "minLength", "maxLength"}


def make_enforceable(root: Schema) -> None:
    """Rewrite a schema in place."""
    schemas = list(reachable(root, _children))
    references = _References(root)
    for schema in schemas:
        if branches := list_at(schema, "oneOf"):
            _untie_tagged_union(schema, [references.resolve(branch) for branch in branches])
        _drop_annotations(schema)
        _drop_branches_with_lookarounds(schema)
        if schema.get("not") is True or schema.get("not") == {}:  # zod's `undefined` and `never`
            del schema["not"]
            schema |= _NOTHING
    for schema in schemas:
        if "propertyNames" in schema:
            _limit_keys(schema, references.resolve(schema["propertyNames"]))


class _References:
    """Follows references, within a budget: many of them can point to one large schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._characters = 0

    def resolve(self, schema: Any) -> Any:
        """The target of a schema that is only a reference, or else the schema."""
        if not isinstance(schema, dict) or _ON_STRINGS & schema.keys() != {"$ref"}:
            return schema
        target = resolve_pointer(self._root, schema["$ref"])
        self._characters += len(json.dumps(target))
        if self._characters > _MAX_REFERENCED_CHARACTERS:
            raise UserError(
                f"the references in the schema's oneOf and propertyNames lead to over {_MAX_REFERENCED_CHARACTERS} "
                "characters in all"
            )
        return target


def _children(schema: Schema) -> list[Any]:
    return [*subschemas(schema), schema.get("propertyNames")]


def _drop_annotations(schema: Schema) -> None:
    for key in _ANNOTATIONS:
        schema.pop(key, None)
    if "$ref" in schema:
        for key in [key for key in schema if key.startswith("x-")]:
            del schema[key]
    if schema.get("format") not in ENFORCED_FORMATS:
        schema.pop("format", None)
    elif str(schema.get("pattern")).startswith(_RESTATED_FORMATS):
        del schema["pattern"]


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


def _untie_tagged_union(schema: Schema, branches: list[Any]) -> None:
    """Turn `oneOf` into `anyOf` if a tag tells its objects apart, and a type its other branches.

    llguidance cannot see that through a reference. `branches` have theirs resolved. A tag that has a default is
    optional, so it is made required.
    """
    if "anyOf" in schema or not all(isinstance(branch, dict) for branch in branches):
        return
    objects = [branch for branch in branches if isinstance(branch.get("properties"), dict)]
    match schema:
        case {"discriminator": {"propertyName": str(name)}}:
            tag: str | None = name
        case _:
            tag = _find_tag(objects)
            others = [branch for branch in branches if not isinstance(branch.get("properties"), dict)]
            if tag is None or not _have_distinct_types(objects, others):
                return
    schema["anyOf"] = schema.pop("oneOf")
    for branch in objects:
        if tag and tag not in list_at(branch, "required"):
            branch["required"] = [*list_at(branch, "required"), tag]


def _find_tag(objects: list[Schema]) -> str | None:
    """A property that has other values in each of these. It is empty if there are too few to need one."""
    if len(objects) < 2:
        return ""
    for name in objects[0]["properties"]:
        if all(_names(each["properties"].get(name)) for each in objects):
            values = [value for each in objects for value in _names(each["properties"][name])]
            if len(set(values)) == len(values):
                return name
    return None


def _have_distinct_types(objects: list[Schema], others: list[Schema]) -> bool:
    if any(each.get("type") != "object" for each in objects):
        return False
    types = [str(each.get("type")).replace("integer", "number") for each in others]
    return len(set(types)) == len(types) and set(types) <= {"null", "boolean", "number", "string", "array"}


def _limit_keys(schema: Schema, keys: Any) -> None:
    """Replace `propertyNames`, which comes to `keys`, by a further part that allows only such keys."""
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
    """The values that a schema lists, as text, or none if it is not just a list."""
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
        return FORMAT_PATTERNS.get(keys["format"])
    if limits <= {"minLength", "maxLength"} and "format" not in keys:
        return rf"^[\s\S]{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return None
