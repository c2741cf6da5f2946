"""Enforces `uniqueItems`, which llguidance refuses.

An array that draws on a few listed values is rewritten as all the orders of those values, so the model cannot repeat
one. No grammar can forbid other repeats. For those, llguidance captures each JSON value as it ends, and an output whose
value has a repeat fails before it can finish.
"""

import itertools
import json
import re
from collections.abc import Hashable, Iterator
from decimal import Decimal
from typing import Any

import msgspec

from headrace.errors import UserError
from headrace.messages import Grammar
from headrace.structured_output.json_schema import COMBINERS, Schema, list_at, reachable, resolve_pointer, subschemas

_MAX_LISTED_VALUES = 5  # They have 326 orders, and six have 1,957.
_MAX_ORDERS = 700  # in one grammar, which must stay quick to compile
_JSON_RULE = re.compile(r'^(\w+): %json (.*"uniqueItems".*)$', re.MULTILINE)


class UniqueItems:
    """`grammar` is the given one in a form that llguidance compiles, and `check` does the rest."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self.schemas: dict[str, Schema] = {}  # of the rules whose values are captured, by name
        self._num_orders = 0
        if grammar.is_json:
            definition = _JSON_RULE.sub(self._rewrite_rule, grammar.definition)
            self.grammar = msgspec.structs.replace(grammar, definition=definition)

    def check(self, rule: str, text: bytes) -> None:
        """Raise UserError if the JSON that a rule has captured repeats an item where it must not."""
        try:
            value = json.loads(text, parse_int=Decimal, strict=False)  # Python limits the digits of an int.
            has_repeat = _has_repeat(value, self.schemas[rule])
        except RecursionError:
            raise UserError("the output is nested too deeply to check its uniqueItems") from None
        if has_repeat:
            raise UserError(
                "the model repeated an item in an array that has uniqueItems; "
                "sample again, or leave uniqueItems out and drop the repeats in the client"
            )

    def _rewrite_rule(self, rule: re.Match[str]) -> str:
        name, text = rule.groups()
        root = json.loads(text)
        schemas = list(reachable(root, subschemas))
        if not all(_can_follow(schema, root) for schema in schemas):
            return rule[0]  # llguidance then refuses the keyword by name.
        for schema in schemas:
            if schema.pop("uniqueItems", False):
                self._list_orders(schema, root)
        self.schemas[name] = json.loads(text)
        return f"{name}[capture]: %json {json.dumps(root)}"

    def _list_orders(self, array: Schema, root: Schema) -> None:
        """Allow an array only the orders of its values, if there are few enough."""
        values = _listed_values(array, root)
        if not 0 < len(values) <= _MAX_LISTED_VALUES or "enum" in array:
            return
        orders = [order for length in range(len(values) + 1) for order in itertools.permutations(values, length)]
        if self._num_orders + len(orders) <= _MAX_ORDERS:
            self._num_orders += len(orders)
            array["enum"] = orders


def _can_follow(schema: Schema, root: Schema) -> bool:
    if "$id" in schema and schema is not root:  # It changes what references mean.
        return False
    return "$ref" not in schema or resolve_pointer(root, schema["$ref"]) is not None


def _listed_values(array: Schema, root: Schema) -> list[Any]:
    """The distinct values that an array's items may have, or none if its schema does not list them."""
    items = array.get("items")
    if isinstance(items, dict) and "$ref" in items:
        items = resolve_pointer(root, items["$ref"])
    if array.get("type") != "array" or "prefixItems" in array or not isinstance(items, dict):
        return []
    if items.get("type") == "boolean":
        return [True, False]
    return list({_identity(value): value for value in list_at(items, "enum")}.values())


def _has_repeat(whole: Any, root: Schema) -> bool:
    """Whether any schema that may describe an array within this value forbids a repeat that the array has."""
    seen = set()
    stack = [(whole, root)]
    while stack:
        value, schema = stack.pop()
        if not isinstance(value, list | dict) or not isinstance(schema, dict) or (id(value), id(schema)) in seen:
            continue
        seen.add((id(value), id(schema)))
        if isinstance(value, dict) and _is_other_branch(value, schema):
            continue
        if isinstance(value, list) and schema.get("uniqueItems") and len(set(map(_identity, value))) < len(value):
            return True
        parts = [part for keyword in COMBINERS for part in list_at(schema, keyword)]
        parts.append(resolve_pointer(root, schema.get("$ref")))
        stack += [(value, part) for part in parts]
        stack += _elements(value, schema) if isinstance(value, list) else _members(value, schema)
    return False


def _is_other_branch(value: dict[str, Any], schema: Schema) -> bool:
    """Whether an object's keys or its tag show that it follows another branch of a union."""
    if any(name not in value for name in list_at(schema, "required")):
        return True
    for name, member in schema.get("properties", {}).items():
        tag = value.get(name)
        if not isinstance(tag, str) or not isinstance(member, dict):
            continue
        if tag != member.get("const", tag) or tag not in member.get("enum", [tag]):
            return True
    return False


def _elements(array: list[Any], schema: Schema) -> Iterator[tuple[Any, Any]]:
    """Each element with its schema."""
    first = list_at(schema, "prefixItems")
    others = schema.get("items")
    if isinstance(others, list):  # as older drafts write it
        first = others
        others = schema.get("additionalItems")
    return zip(array, itertools.chain(first, itertools.repeat(others)))


def _members(value: dict[str, Any], schema: Schema) -> Iterator[tuple[Any, Any]]:
    """Each member with every schema that may describe it."""
    properties = schema.get("properties", {})
    for name, member in value.items():
        yield member, properties.get(name, schema.get("additionalProperties"))
        for by_pattern in schema.get("patternProperties", {}).values():
            yield member, by_pattern


def _identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema takes as equal: 1 is 1.0 and is not true, and keys have no order."""
    if isinstance(value, list):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return frozenset((name, _identity(member)) for name, member in value.items())
    if isinstance(value, bool):
        return str(value).encode()
    return value
