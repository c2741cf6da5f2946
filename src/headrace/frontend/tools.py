"""A request's tools: the grammar that holds a model to them, and the types of their arguments."""

import json
import re
from typing import Any, NamedTuple

from headrace.errors import UserError
from headrace.frontend.structured import lark, literal, schema_text
from headrace.frontend.tool_formats import ToolFormat, Untyped, load_json
from headrace.messages import Grammar

MAX_TOOLS = 1024
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_TYPES = (*_TYPE_NAMES.values(), "null")


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Tools:
    def __init__(self, tools: list[dict[str, Any]], tool_format: ToolFormat) -> None:
        if len(tools) > MAX_TOOLS:
            raise UserError(f"there are {len(tools)} tools; the limit is {MAX_TOOLS}")
        self.format, self.any_strict = tool_format, False
        self.schemas: dict[str, dict[str, Any]] = {}
        self._types: dict[str, dict[str, set[str]]] = {}
        for index, tool in enumerate(tools):
            try:
                self._add(tool)
            except ValueError as error:
                raise UserError(f"tools[{index}]: {error}") from None

    def read(self, body: str) -> list[ToolCall]:
        """The calls in the text between a format's markers; none if it is not well formed."""
        try:
            calls = self.format.read(body)
            if not self.format.opener and not all(name in self.schemas for name, _ in calls):
                return []  # With no marker, only a tool's name tells a call from an answer in JSON.
            return [ToolCall(name, self._typed_json(name, arguments)) for name, arguments in calls]
        except (ValueError, RecursionError):
            return []

    def grammar(
        self, added_tokens: dict[str, int], *, only: str | None, required: bool, parallel: bool, answer: Any = None
    ) -> Grammar:
        """Calls in the model's own markup. Unless one is required, it may give text, or JSON that fits `answer`."""
        markup, names = self.format, [only] if only else list(self.schemas)
        tokens = sorted((text for text in added_tokens if text.strip() and text in markup.markup), key=len)
        split = re.compile(f"({'|'.join(map(re.escape, reversed(tokens))) or '(?!)'})").split

        def spelled(text: str) -> list[str]:  # To llguidance, an added token is not the text that it stands for.
            return [f"<[{added_tokens[part]}]>" if part in tokens else literal(part) for part in split(text) if part]

        rules = [f"call: {' | '.join(f'call_{index}' for index in range(len(names)))}"]
        for index, name in enumerate(names):
            body = [*spelled(markup.lead % name), f"arguments_{index}", *spelled(markup.tail + markup.closer)]
            rules += [f"call_{index}: {' '.join(body)}", f"arguments_{index}: %json {schema_text(self.schemas[name])}"]
        before, after = map(spelled, markup.wrapper or ("", ""))
        opener, gap = spelled(markup.opener), '"\\n"?' if markup.opener else '"; "'
        more = [f"({gap} {' '.join(opener)} call)*"] if parallel and not only else []
        first = [*before, '"\\n"?', *opener] if before else opener
        rules += [f"rest: {' '.join(['call', *more, *([gap, *after] if after else [])])}", r"TEXT: /(?s:.*)/"]
        if required or answer is not None:
            start = [*first, "rest"] if required else [*first, "rest | answer"]
            rules += [] if required else [f"answer: %json {schema_text(answer)}"]
        elif not first:
            start = [r"rest | /\s*[^\s{\[](?s:.*)/"]
        elif (at := next((at for at, part in enumerate(first) if part.startswith("<[")), None)) is not None:
            start = ["TEXT (", *first[at:], "rest)?"]
        else:
            start = ["TEXT | preamble", *first[1:], "rest"]
            rules.append(f"preamble[lazy]: TEXT {first[0]}")
        return Grammar(lark(f"start: {' '.join(start)}", *rules), is_json=True)

    def _add(self, tool: dict[str, Any]) -> None:
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise UserError('a tool must be {"type": "function", "function": {...}}')
        name, schema = function.get("name"), function.get("parameters") or _NO_ARGUMENTS
        if not isinstance(name, str) or not re.fullmatch(r"[\w.:/-]{1,256}", name) or name in self.schemas:
            raise UserError("a function needs a name of its own, in letters, digits and _.:/-")
        properties = schema.get("properties", {}) if isinstance(schema, dict) else None
        if not isinstance(properties, dict) or schema.get("type", "object") != "object":
            raise UserError("parameters must be the JSON schema of an object")
        self.schemas[name] = schema | {"type": "object"}
        known: dict[str, set[str]] = {}
        self._types[name] = {key: _declared_types(value, schema, known) for key, value in properties.items()}
        self.any_strict |= bool(function.get("strict"))

    def _typed_json(self, name: str, arguments: dict[str, Any]) -> str:
        types = self._types.get(name, {})
        typed = {key: _as_declared(value, types.get(key, set())) for key, value in arguments.items()}
        # Encoding rejects half of a surrogate pair, which a model can write as an escape.
        return json.dumps(typed, ensure_ascii=False, allow_nan=False).encode().decode()


def _declared_types(schema: Any, root: dict[str, Any], known: dict[str, set[str]]) -> set[str]:
    """The JSON types that a schema names. `known` has those of each reference followed so far."""
    if isinstance(schema, bool):
        return set()
    if not isinstance(schema, dict):
        raise UserError(f"a schema must be an object, not {type(schema).__name__}")
    named, options = schema.get("type", []), [schema.get(key, []) for key in ("enum", "anyOf", "oneOf", "allOf")]
    named = named if isinstance(named, list) else [named]
    if unknown := [name for name in named if name not in _TYPES]:
        raise UserError(f"{unknown[0]!r} is not a JSON type")
    if not all(isinstance(each, list) for each in options):
        raise UserError("enum, anyOf, oneOf and allOf must be lists")
    types = {*named, *map(_type_of, options[0])}
    types.update(*(_declared_types(each, root, known) for group in options[1:] for each in group))
    if isinstance(reference := schema.get("$ref"), str):
        if reference not in known:
            known[reference], target = set(), root
            for key in reference.split("/")[1:]:
                target = target.get(key, {}) if isinstance(target, dict) else {}
            known[reference] = _declared_types(target, root, known)
        types |= known[reference]
    return types


def _type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def _as_declared(value: Any, types: set[str]) -> Any:
    if not isinstance(value, str):
        return json.dumps(value) if types == {"string"} and isinstance(value, int | float) else value
    if not isinstance(value, Untyped) and (not types or "string" in types):
        return value
    try:
        # Some templates show the model Python's constants.
        parsed = load_json({"True": "true", "False": "false", "None": "null"}.get(value, value))
        json.dumps(parsed, allow_nan=False)
    except ValueError:
        return value
    kind = _type_of(parsed)
    is_declared = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    return parsed if is_declared or not types else value
