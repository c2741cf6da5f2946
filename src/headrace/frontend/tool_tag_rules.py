"""Grammar rules for arguments that are written in tags, where a string has no quotes and no escapes."""

import copy
import json
import re
from typing import Any

from llguidance import regex_to_lark

from headrace.frontend.tool_formats import ToolFormat
from headrace.frontend.tool_rules import ANY_TEXT, Rules, is_token, without
from headrace.frontend.tool_schemas import NO_TYPES, ParameterTypes, Types, parameter_types
from headrace.frontend.tool_shapes import (
    CONSTRAINTS,
    ON_ANY_VALUE,
    ON_KEYS,
    ON_OTHER_VALUES,
    NeedsJson,
    Shape,
    allows_anything,
)
from headrace.structured_output.enforceable import ENFORCED_FORMATS, FORMAT_PATTERNS, make_enforceable
from headrace.structured_output.grammars import json_rule, literal
from headrace.structured_output.json_schema import Schema, list_at, resolve_pointer

_BEYOND_SHAPES = {"oneOf", "not", "if", "enum", "const", "propertyNames", *ON_KEYS}

# Text that is read as a value of another type, where the parameter may have that type.
_SPELLINGS = {
    "object": r"\{(?s:.*)",
    "array": r"\[(?s:.*)",
    "null": r"\s*(null|None)\s*",
    "boolean": r"\s*(true|false|True|False)\s*",
    "integer": r"\s*-?(0|[1-9][0-9]*)\s*",
    "number": r"\s*-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?\s*",
}

_KEY = r'[^<>"\s]([^<>"\n]*[^<>"\s])?'
_INNER_ANCHOR = re.compile(r"(?<![\[\\])\^|(?<!\\)\$")
_HOST = r"[A-Za-z0-9]+([.-][A-Za-z0-9]+)*"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMATS = {
    **{name: pattern.strip("^$") for name, pattern in FORMAT_PATTERNS.items()},
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})*",
}
_FORMATS_IN_JSON_ONLY = [name for name in ENFORCED_FORMATS if name not in _FORMATS]
_MAX_DEPTH = 16  # of references and unions at the top of a parameter's schema
_ROOT = "#/$defs/root"


class TaggedArguments:
    def __init__(self, rules: Rules, tool_format: ToolFormat) -> None:
        assert tool_format.tags
        self._rules = rules
        self._tags = tags = tool_format.tags
        self._ends_of_text = (tags.value_closer, tags.key_opener, tool_format.opener)
        self._closer = rules.terminals(tags.padding + tags.value_closer + tags.gap)
        self._root: Schema = {}

    def terminals(self, schema: Schema) -> list[str] | None:
        """All the arguments of one tool, in the schema's order, or None if only a JSON object can be held to it."""
        root = copy.deepcopy(schema)
        make_enforceable(root)
        root = _moved_under_root(root)
        root.pop("$id", None)  # Below the top, it would change what references mean.
        self._root = {"$defs": {"root": root}}
        types = parameter_types(schema)
        try:
            choices = [self._arguments(shape, types) for shape in self._shapes(root, depth=0)]
            return [self._any_of(choices)]
        except NeedsJson:
            return None

    def _shapes(self, schema: Any, depth: int) -> list[Shape]:
        """The sets of arguments that a schema allows, with its references, unions and intersections multiplied out."""
        self._rules.charge(64)
        if depth > _MAX_DEPTH or not isinstance(schema, dict) or not _BEYOND_SHAPES.isdisjoint(schema):
            raise NeedsJson
        if schema.get("type", "object") != "object":
            return []
        parts = list_at(schema, "allOf")
        if "$ref" in schema:
            parts = [*parts, resolve_pointer(self._root, schema["$ref"])]
        factors = [self._shapes(part, depth + 1) for part in parts]
        if branches := list_at(schema, "anyOf"):
            factors.append([shape for branch in branches for shape in self._shapes(branch, depth + 1)])
        shapes = [self._charged(Shape.of(schema))]
        for factor in factors:
            shapes = [self._charged(first.joined(second)) for first in shapes for second in factor]
        return shapes

    def _charged(self, shape: Shape) -> Shape:
        self._rules.charge(64 + shape.size // 4)
        return shape

    def _arguments(self, shape: Shape, types: ParameterTypes) -> str:
        """The body of a rule for the arguments of one shape."""
        unlisted = {name: shape.member(name) for name in shape.required if name not in shape.properties}
        members = shape.properties | unlisted
        terminals = []
        for name, member in members.items():
            if member is False and name not in shape.required:
                continue
            if not re.fullmatch(_KEY, name):
                raise NeedsJson
            argument = self._argument(literal(name), member, types.of(name))
            terminals.append(argument if name in shape.required else f"{argument}?")
        if shape.takes_other_keys:
            key = f"/{regex_to_lark(_KEY)}/"
            if listed := {**members, **types.named}:
                key += f" & ~( {' | '.join(map(literal, listed))} )"
            terminals.append(self._argument(self._rules.define_terminal(key), shape.other_member, types.others) + "*")
        return " ".join(terminals) or literal("")

    def _argument(self, key: str, schema: Any, types: Types) -> str:
        return self._rules.define(*self._rules.terminals(self._tags.key_opener), key, self._value(schema, types))

    def _value(self, schema: Any, types: Types) -> str:
        """A rule for all of an argument that follows its key. `types` are those that it will be read in."""
        if allows_anything(schema):
            return self._any_of([self._text(ANY_TEXT, is_string) for is_string in (True, False)])
        if "string" not in types:
            return self._any_of([self._json(schema)])
        parts = self._alternatives(schema, depth=0)
        misread = self._misread_as(types, parts)
        choices = []
        for part in parts:
            if part.get("type") == "string":
                choices.append(self._text(self._string(part, misread), is_string=True))
            else:
                choices.append(self._json(part))
        return self._any_of(choices)

    def _misread_as(self, types: Types, parts: list[Schema]) -> Types:
        """The types that a string must not spell, since it would be read as such a value, which might not fit."""
        if self._tags.marks_strings:
            return NO_TYPES
        unlimited = {"string"}
        for part in parts:
            if None in list_at(part, "enum"):
                unlimited.add("null")
            elif "enum" not in part and ON_OTHER_VALUES.isdisjoint(part):
                unlimited.add(str(part["type"]))
        if "number" in unlimited:
            unlimited.add("integer")
        return types - (unlimited - {"object", "array"})

    def _any_of(self, choices: list[str]) -> str:
        if not choices:
            raise NeedsJson
        return self._rules.define(" | ".join(dict.fromkeys(choices)))

    def _text(self, pattern: str, is_string: bool) -> str:
        text = self._rules.define_terminal(pattern, without(self._ends_of_text))
        closer = self._closer
        if not is_token(closer[0]):  # Text runs on greedily, so the text that ends it belongs to the same terminal.
            text = self._rules.define_terminal(text, closer[0])
            closer = closer[1:]
        return " ".join([*self._rules.terminals(self._tags.before_value(is_string)), text, *closer])

    def _json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            raise NeedsJson
        if '"$ref"' in json.dumps(schema):
            schema = schema | self._root
            self._rules.charge(len(json.dumps(schema)) // 8)  # The work of reading it again for each parameter.
        value = self._rules.define(json_rule(schema, close_empty=True))
        return " ".join([*self._rules.terminals(self._tags.before_value(is_string=False)), value, *self._closer])

    def _alternatives(self, schema: Any, depth: int) -> list[Schema]:
        """Schemas of one type each, which together allow what this one does."""
        self._rules.charge(64)  # Unions that refer to unions can multiply.
        if depth > _MAX_DEPTH:
            raise NeedsJson
        schema = self._resolved(schema)
        keywords = schema.keys() & CONSTRAINTS
        if keywords in ({"anyOf"}, {"oneOf"}):
            return [each for part in schema[keywords.pop()] for each in self._alternatives(part, depth + 1)]
        if keywords == {"allOf"}:
            return self._alternatives(self._merged(list_at(schema, "allOf")), depth + 1)
        if keywords & ON_ANY_VALUE - {"type", "enum", "const"}:
            raise NeedsJson
        if "enum" in schema or "const" in schema:
            self._rules.charge(len(list_at(schema, "enum")))
            return _strings_apart(schema)
        names = schema.get("type")
        if not names:
            raise NeedsJson
        return [schema | {"type": name} for name in (names if isinstance(names, list) else [names])]

    def _merged(self, parts: list[Any]) -> Schema:
        """One schema with the limits of all these, unless two set the same limit differently."""
        merged: Schema = {}
        for part in map(self._resolved, parts):
            self._rules.charge(64)
            for keyword in part.keys() & CONSTRAINTS:
                if keyword in ON_OTHER_VALUES or merged.setdefault(keyword, part[keyword]) != part[keyword]:
                    raise NeedsJson
        return merged

    def _resolved(self, schema: Any) -> Schema:
        """What a schema refers to, if it is nothing but a reference."""
        for _ in range(_MAX_DEPTH):
            if not isinstance(schema, dict):
                break
            keywords = schema.keys() & CONSTRAINTS
            if keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
                schema = schema["allOf"][0]
            elif keywords == {"$ref"} or (keywords == {"$ref", "type"} and schema["type"] == "object"):
                schema = resolve_pointer(self._root, schema["$ref"])
            else:
                return schema
        raise NeedsJson

    def _string(self, schema: Schema, misread: Types) -> str:
        """The body of a terminal for the strings that fit this schema, and spell no value of the types `misread`."""
        parts = [ANY_TEXT]
        spellings = "|".join(_SPELLINGS[name] for name in sorted(misread))
        if "enum" in schema:
            for value in schema["enum"]:
                if any(end in value for end in self._ends_of_text) or (spellings and re.fullmatch(spellings, value)):
                    raise NeedsJson
            parts.append(f"( {' | '.join(map(literal, schema['enum']))} )")
        elif misread - {"object", "array"}:  # llguidance reads text greedily, so such a value could not be written.
            raise NeedsJson
        elif spellings:
            parts.append(f"~/{spellings}/")
        if "minLength" in schema or "maxLength" in schema:
            bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            if not re.fullmatch("[0-9]+,[0-9]*", bounds):
                raise NeedsJson
            parts.append(f"/(?s:.{{{bounds}}})/")
        if schema.get("format") in _FORMATS_IN_JSON_ONLY:
            raise NeedsJson
        regexes = [_FORMATS.get(str(schema.get("format")))]
        if "pattern" in schema:
            regexes.append(_whole_text_regex(schema["pattern"]))
        parts += [f"/{regex_to_lark(regex, use_ascii='dw')}/" for regex in regexes if regex]
        return " & ".join(parts)


def _strings_apart(schema: Schema) -> list[Schema]:
    """Splits a schema that lists its values into one for the strings and one for the rest."""
    values = list_at(schema, "enum")
    if "const" in schema:
        values = [schema["const"]] if "enum" not in schema or schema["const"] in values else []
    common = {keyword: value for keyword, value in schema.items() if keyword != "const"}
    parts = []
    strings = [value for value in values if isinstance(value, str)]
    others = [value for value in values if not isinstance(value, str)]
    if strings:
        parts.append(common | {"type": "string", "enum": strings})
    if others and schema.get("type") != "string":
        parts.append(common | {"enum": others})
    return parts


def _whole_text_regex(pattern: Any) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    if not isinstance(pattern, str):
        raise NeedsJson
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith("\\$")
    core = pattern.removeprefix("^")
    if is_anchored_at_end:
        core = core[:-1]
    if _INNER_ANCHOR.search(core):
        raise NeedsJson
    before = "" if pattern.startswith("^") else "(?s:.*)"
    after = "" if is_anchored_at_end else "(?s:.*)"
    return f"{before}({core}){after}"


def _moved_under_root(value: Any) -> Any:
    """A copy whose references hold once it is placed at `_ROOT`, where each parameter's own schema can carry it."""
    if isinstance(value, list):
        return [_moved_under_root(item) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved_under_root(item) for key, item in value.items()}
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = _ROOT + reference[1:]
    return moved
