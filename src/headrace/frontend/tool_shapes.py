"""The shapes that a tool's arguments may take, for formats that write them one by one in tags."""

import json
from typing import Any, NamedTuple

from headrace.structured_output.json_schema import Schema, list_at

# Keywords that restrict a value. All others annotate it, or apply to other types.
ON_ANY_VALUE = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "type"}
_ON_STRINGS = {"minLength", "maxLength", "pattern", "format"}
ON_KEYS = {"patternProperties", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
ON_OTHER_VALUES = {
    *("properties", "required", "additionalProperties", "items", "prefixItems", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
}
CONSTRAINTS = ON_ANY_VALUE | _ON_STRINGS | ON_KEYS | ON_OTHER_VALUES


class NeedsJson(Exception):
    """Tags cannot express the schema."""


class Shape(NamedTuple):
    """An object's schema without references or unions."""

    properties: Schema
    required: dict[str, None]  # a set, in order
    others: Any  # `additionalProperties`, or None where the schema is silent
    lists_properties: bool
    size: int  # about the number of characters that it would take to write

    @classmethod
    def of(cls, schema: Schema) -> "Shape":
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise NeedsJson
        if not all(isinstance(name, str) for name in required):
            raise NeedsJson
        return cls(
            properties=properties,
            required=dict.fromkeys(required),
            others=schema.get("additionalProperties"),
            lists_properties="properties" in schema,
            size=len(json.dumps([properties, required, schema.get("additionalProperties")])),
        )

    @property
    def takes_other_keys(self) -> bool:
        if self.others is None:
            return not self.lists_properties
        return self.others is not False

    @property
    def other_member(self) -> Any:
        return True if self.others is None else self.others

    def member(self, name: str) -> Any:
        return self.properties.get(name, self.other_member)

    def joined(self, other: "Shape") -> "Shape":
        """The shape of the objects that fit both."""
        others = None
        if self.others is not None or other.others is not None:
            others = _both(self.other_member, other.other_member)
        names = self.properties | other.properties
        # Each name that a shape lacks gets that shape's schema for other keys.
        copied_size = sum(len(json.dumps(each.others)) * (len(names) - len(each.properties)) for each in (self, other))
        return Shape(
            properties={name: _both(self.member(name), other.member(name)) for name in names},
            required=self.required | other.required,
            others=others,
            lists_properties=self.lists_properties or other.lists_properties,
            size=self.size + other.size + copied_size,
        )


def _both(first: Any, second: Any) -> Any:
    """The schema of the values that fit both."""
    if first is False or second is False:
        return False
    if allows_anything(first):
        return second
    if allows_anything(second):
        return first
    return {"allOf": [*_factors(first), *_factors(second)]}


def _factors(schema: Any) -> list[Any]:
    if isinstance(schema, dict) and schema.keys() == {"allOf"}:
        return list_at(schema, "allOf")
    return [schema]


def allows_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and CONSTRAINTS.isdisjoint(schema))
