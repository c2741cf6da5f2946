"""Walks a JSON schema: its parts, its members and its references."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

DEFINITIONS = ("$defs", "definitions")
ALTERNATIVES = ("anyOf", "oneOf")
COMBINERS = ("allOf", *ALTERNATIVES)
# Keywords whose schemas describe a member or an element.
NAMED_CHILDREN = ("properties", "patternProperties")
OTHER_CHILDREN = ("additionalProperties", "items", "prefixItems", "additionalItems")


def reachable(root: Schema, children: Callable[[Schema], Iterable[Any]]) -> Iterator[Schema]:
    """Each schema once: the root, and all that its `children` and references lead to."""
    seen = set()
    stack: list[Any] = [root]
    while stack:
        schema = stack.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            stack += [*children(schema), resolve_pointer(root, schema.get("$ref"))]


def resolve_pointer(root: Schema, reference: Any) -> Any:
    """What a `$ref` such as "#/$defs/name" points to, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        if isinstance(target, dict):
            target = target.get(key)
        elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", key) and int(key) < len(target):
            target = target[int(key)]
        else:
            return None
    return target


def subschemas(schema: Schema) -> Iterator[Any]:
    """The schemas that stand directly within this one: its definitions, parts, members and elements."""
    for key in (*DEFINITIONS, *NAMED_CHILDREN):
        if isinstance(named := schema.get(key), dict):
            yield from named.values()
    for key in (*COMBINERS, *OTHER_CHILDREN):
        yield from list_at(schema, key) or [schema.get(key)]


def list_at(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []
