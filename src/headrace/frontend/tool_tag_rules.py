"""Grammar rules for arguments that are written in tags, where a string has no quotes and no escapes."""

import copy
import json
import re
from typing import Any

from llguidance import regex_to_lark

from headrace.frontend.tool_formats import ToolFormat
from headrace.frontend.tool_rules import ANY_TEXT, Rules, is_token, without
from headrace.frontend.tool_schemas import Schema, Types, parameter_types
from headrace.structured_output.enforceable import ENFORCED_FORMATS, FORMAT_PATTERNS, make_enforceable
from headrace.structured_output.grammars import json_rule, literal
from headrace.structured_output.json_schema import resolve_pointer

# Keywords that restrict a value. All others annotate it, or apply to other types.
_ON_ANY_VALUE = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "type"}
_ON_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_ON_KEYS = {"patternProperties", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
_ON_OTHER_VALUES = {"properties", "required", "items", "minimum", "maximum"}
_CONSTRAINTS = _ON_ANY_VALUE | _ON_STRINGS | _ON_KEYS | _ON_OTHER_VALUES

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


class _NeedsJson(Exception):
    """Tags cannot express the schema."""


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
        try:
            return self._arguments(root, parameter_types(schema))
        except _NeedsJson:
            return None

    def _arguments(self, schema: Schema, types: dict[str, Types]) -> list[str]:
        schema = self._resolved(schema)
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        if not isinstance(properties, dict) or not isinstance(required, list):
            raise _NeedsJson
        if not schema.keys().isdisjoint({*_ON_ANY_VALUE, *_ON_KEYS, "propertyNames"} - {"type"}):
            raise _NeedsJson
        if not all(isinstance(name, str) and name in properties for name in required):
            raise _NeedsJson
        needed = set(required)
        terminals = []
        for name, member in properties.items():
            if not re.fullmatch(_KEY, name):
                raise _NeedsJson
            key = [*self._rules.terminals(self._tags.key_opener), literal(name)]
            argument = self._rules.define(*key, self._value(member, types.get(name, frozenset())))
            terminals.append(argument if name in needed else f"{argument}?")
        others = schema.get("additionalProperties", "properties" not in schema)
        if others is True or others == {}:
            terminals.append(self._any_argument(but=list(properties)) + "*")
        elif others:
            raise _NeedsJson
        return terminals

    def _any_argument(self, but: list[str]) -> str:
        key = f"/{regex_to_lark(_KEY)}/"
        if but:
            key += f" & ~( {' | '.join(map(literal, but))} )"
        opener = self._rules.terminals(self._tags.key_opener)
        return self._rules.define(*opener, self._rules.define_terminal(key), self._value(True, frozenset()))

    def _value(self, schema: Any, types: Types) -> str:
        """A rule for all of an argument that follows its key."""
        if schema is True or (isinstance(schema, dict) and _CONSTRAINTS.isdisjoint(schema)):
            choices = [self._text(ANY_TEXT, is_string) for is_string in (True, False)]
        elif "string" not in types:
            choices = [self._json(schema)]
        else:
            choices = []
            for part in self._alternatives(schema, depth=0):
                if part.get("type") == "string":
                    choices.append(self._text(self._string(part, types), is_string=True))
                else:
                    choices.append(self._json(part))
        if not choices:
            raise _NeedsJson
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
            raise _NeedsJson
        if '"$ref"' in json.dumps(schema):
            schema = schema | self._root
            self._rules.charge(len(json.dumps(schema)) // 8)  # The work of reading it again for each parameter.
        value = self._rules.define(json_rule(schema, close_empty=True))
        return " ".join([*self._rules.terminals(self._tags.before_value(is_string=False)), value, *self._closer])

    def _alternatives(self, schema: Any, depth: int) -> list[Schema]:
        """Schemas of one type each, which together allow what this one does."""
        self._rules.charge(64)  # Unions that refer to unions can multiply.
        if depth > _MAX_DEPTH:
            raise _NeedsJson
        schema = self._resolved(schema)
        keywords = schema.keys() & _CONSTRAINTS
        if keywords in ({"anyOf"}, {"oneOf"}):
            return [each for part in schema[keywords.pop()] for each in self._alternatives(part, depth + 1)]
        if keywords & _ON_ANY_VALUE - {"type", "enum", "const"}:
            raise _NeedsJson
        if "enum" in schema or "const" in schema:
            return _strings_apart(schema)
        names = schema.get("type")
        if not names:
            raise _NeedsJson
        return [schema | {"type": name} for name in (names if isinstance(names, list) else [names])]

    def _resolved(self, schema: Any) -> Schema:
        """What a schema refers to, if it is nothing but a reference."""
        for _ in range(_MAX_DEPTH):
            if not isinstance(schema, dict):
                break
            keywords = schema.keys() & _CONSTRAINTS
            if keywords == {"allOf"} and isinstance(schema["allOf"], list) and len(schema["allOf"]) == 1:
                schema = schema["allOf"][0]
            elif keywords == {"$ref"} or (keywords == {"$ref", "type"} and schema["type"] == "object"):
                schema = resolve_pointer(self._root, schema["$ref"])
            else:
                return schema
        raise _NeedsJson

    def _string(self, schema: Schema, types: Types) -> str:
        """The body of a terminal for the strings that fit this schema."""
        parts = [ANY_TEXT]
        if "enum" in schema:
            if any(end in value for value in schema["enum"] for end in self._ends_of_text):
                raise _NeedsJson
            parts.append(f"( {' | '.join(map(literal, schema['enum']))} )")
        elif types & {"object", "array"}:  # Such text would be read as one of those.
            parts.append(r"~/[{\[](?s:.*)/")
        if "minLength" in schema or "maxLength" in schema:
            bounds = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
            if not re.fullmatch("[0-9]+,[0-9]*", bounds):
                raise _NeedsJson
            parts.append(f"/(?s:.{{{bounds}}})/")
        if schema.get("format") in _FORMATS_IN_JSON_ONLY:
            raise _NeedsJson
        regexes = [_FORMATS.get(str(schema.get("format")))]
        if "pattern" in schema:
            regexes.append(_whole_text_regex(schema["pattern"]))
        parts += [f"/{regex_to_lark(regex, use_ascii='dw')}/" for regex in regexes if regex]
        return " & ".join(parts)


def _strings_apart(schema: Schema) -> list[Schema]:
    """Splits a schema that lists its values into one for the strings and one for the rest."""
    values = [schema["const"]] if "const" in schema else schema["enum"]
    common = {keyword: value for keyword, value in schema.items() if keyword != "const"}
    parts = []
    if strings := [value for value in values if isinstance(value, str)]:
        parts.append(common | {"type": "string", "enum": strings})
    if (others := [value for value in values if not isinstance(value, str)]) and schema.get("type") != "string":
        parts.append(common | {"enum": others})
    return parts


def _whole_text_regex(pattern: Any) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    if not isinstance(pattern, str):
        raise _NeedsJson
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith("\\$")
    core = pattern.removeprefix("^")
    if is_anchored_at_end:
        core = core[:-1]
    if _INNER_ANCHOR.search(core):
        raise _NeedsJson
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
