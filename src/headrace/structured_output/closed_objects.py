"""Closes the objects of a JSON schema, so that a model cannot invent keys until it is cut off.

An object is closed if it lists properties and is silent on others. Where several schemas describe one
object (`allOf`, or a `$ref` or `anyOf` beside properties), closing each would forbid the others' keys.
Those parts stay open, and the whole is closed over all their names.
"""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from headrace.structured_output.json_schema import (
    ALTERNATIVES,
    COMBINERS,
    DEFINITIONS,
    NAMED_CHILDREN,
    OTHER_CHILDREN,
    Schema,
    list_at,
    resolve_pointer,
)

_ON_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
_ON_THE_WHOLE = {"const", "enum"}
_ON_KEYS = {"properties", "required", "minProperties", *_ON_OTHER_KEYS, *_ON_THE_WHOLE}
_ON_KEYS_AT_ANY_DEPTH = {"$ref", *COMBINERS, *OTHER_CHILDREN, *(_ON_KEYS - _ON_THE_WHOLE)}
# Many references to one large part would otherwise take time and room in the square of the schema's size.
_MAX_COPIED_CHARACTERS = 2**21


class _CannotClose(Exception):
    """Closing might forbid what the schema needs, so it is used as it is written."""


class _Child(NamedTuple):
    """The schema of a member or an element."""

    schema: Any
    place: str | int | None  # its name or index, or None if it describes many
    group: object  # Children of one group never describe the same value.


def close_objects(schema: Schema, close_empty: bool = False) -> Schema:
    """A schema that allows the same values, less those with keys that it does not name.

    With `close_empty`, an object whose `properties` is empty is closed too.
    """
    try:
        return _Closer(schema, close_empty).run()
    except _CannotClose:
        return schema


class _Closer:
    """Copies a schema. Each target of a reference gets a closed copy, an open one, or both, in a new `$defs`."""

    def __init__(self, root: Schema, close_empty: bool) -> None:
        self._root = root
        self._close_empty = close_empty
        self._names: dict[tuple[int, bool], str] = {}
        self._to_copy: list[tuple[str, Any, bool]] = []
        self._targets: dict[str, Any] = {}
        self._copied_characters = 0

    def run(self) -> Schema:
        result = self._copy(self._root, close=True)
        definitions = {}
        while self._to_copy:  # A chain of references can be far longer than Python's stack.
            name, target, close = self._to_copy.pop()
            definitions[name] = self._copy(target, close)
            self._charge_for(definitions[name])
        if definitions:
            result["$defs"] = definitions
        return result

    def _copy(self, schema: Any, close: bool) -> Any:
        if not isinstance(schema, dict):
            return schema
        if "$id" in schema and schema is not self._root:  # It changes what references mean.
            raise _CannotClose
        is_combined = _count_descriptions(schema) > 1
        close_parts = close and not is_combined
        copy = {key: value for key, value in schema.items() if key not in (*DEFINITIONS, "$id")}
        for key, value in copy.items():
            if key == "$ref":
                copy[key] = self._reference_to_copy(value, close_parts)
            elif key in COMBINERS:
                copy[key] = _each(value, lambda part: self._copy(part, close_parts))
            elif key in OTHER_CHILDREN:
                copy[key] = _each(value, lambda child: self._copy(child, close=True))
            elif key in NAMED_CHILDREN and isinstance(value, dict):
                copy[key] = {name: self._copy(child, close=True) for name, child in value.items()}
        if close:
            parts = list(self._parts(schema)) if is_combined else [schema]
            _check_children_agree(_members(parts))
            _check_children_agree(_elements(parts))
            if any(map(self._lists_properties, parts)):
                _close(copy, parts)
        return copy

    def _lists_properties(self, part: Schema) -> bool:
        return bool(_properties(part)) or (self._close_empty and "properties" in part)

    def _reference_to_copy(self, reference: Any, close: bool) -> str:
        target = self._target(reference)
        key = (id(target), close)
        if key not in self._names:
            self._names[key] = str(len(self._names))
            self._to_copy.append((self._names[key], target, close))
        return f"#/$defs/{self._names[key]}"

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str):
            raise _CannotClose
        if reference not in self._targets:
            self._targets[reference] = resolve_pointer(self._root, reference)
        if self._targets[reference] is None:
            raise _CannotClose
        return self._targets[reference]

    def _parts(self, schema: Schema) -> Iterator[Schema]:
        """Every schema that describes the same value as this one, itself included."""
        seen = set()
        stack: list[Any] = [schema]
        while stack:
            part = stack.pop()
            if not isinstance(part, dict) or id(part) in seen:
                self._charge_for(None)
                continue
            self._charge_for([part[key] for key in ("required", *NAMED_CHILDREN, *OTHER_CHILDREN) if key in part])
            seen.add(id(part))
            yield part
            for key in COMBINERS:
                stack += reversed(list_at(part, key))
            if "$ref" in part:
                stack.append(self._target(part["$ref"]))

    def _charge_for(self, value: Any) -> None:
        self._copied_characters += len(json.dumps(value))
        if self._copied_characters > _MAX_COPIED_CHARACTERS:
            raise _CannotClose


def _count_descriptions(schema: Schema) -> int:
    """How many schemas, all at once, may have a say in this value's keys."""
    own = not _ON_KEYS.isdisjoint(schema)
    others = sum(key in schema for key in ("$ref", *ALTERNATIVES))
    return own + others + len(list_at(schema, "allOf"))


def _members(parts: list[Schema]) -> Iterator[_Child]:
    for index, part in enumerate(parts):
        for name, member in _properties(part).items():
            yield _Child(member, place=name, group=index)
        yield _Child(part.get("additionalProperties"), place=None, group=index)
        if isinstance(patterns := part.get("patternProperties"), dict):
            for pattern, member in patterns.items():  # A pattern can match a listed name too.
                yield _Child(member, place=None, group=(index, pattern))


def _elements(parts: list[Schema]) -> Iterator[_Child]:
    for index, part in enumerate(parts):
        for key in ("prefixItems", "items"):  # Older drafts give the prefix as a list under `items`.
            for position, element in enumerate(list_at(part, key)):
                yield _Child(element, place=position, group=index)
        for key in ("items", "additionalItems"):
            yield _Child(part.get(key), place=None, group=index)


def _check_children_agree(all_children: Iterator[_Child]) -> None:
    """Two schemas that both describe the keys of one member or element would each close it against the other."""
    children = [child for child in all_children if _describes_keys(child.schema)]
    places = {child.place for child in children}
    may_all_overlap = None in places and len({child.group for child in children}) > 1
    described: dict[str | int | None, Schema] = {}
    for child in children:
        place = None if may_all_overlap else child.place
        if described.setdefault(place, child.schema) != child.schema:
            raise _CannotClose


def _describes_keys(schema: Any) -> bool:
    """Whether a schema may have a say in the keys of its value, or of any object inside it."""
    if not isinstance(schema, dict):
        return False
    constants = [schema.get("const"), *list_at(schema, "enum")]
    has_container = any(isinstance(constant, dict | list) for constant in constants)
    return has_container or not _ON_KEYS_AT_ANY_DEPTH.isdisjoint(schema)


def _close(copy: Schema, parts: list[Schema]) -> None:
    if any(not (_ON_OTHER_KEYS | _ON_THE_WHOLE).isdisjoint(part) for part in parts):
        return
    names = [name for part in parts for name in _properties(part)]
    names += [name for part in parts for name in list_at(part, "required") if isinstance(name, str)]
    allowed = dict.fromkeys(names, True)
    minimums = [part.get("minProperties") for part in parts]
    if any(isinstance(minimum, int) and minimum > len(allowed) for minimum in minimums):
        return
    if isinstance(own := copy.get("properties", {}), dict):
        copy["properties"] = allowed | own
        copy["additionalProperties"] = False


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [change(item) for item in value]
    return change(value)


def _properties(schema: Schema) -> Schema:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}
