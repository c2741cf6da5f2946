"""Writes a call's arguments as JSON while the model is still writing them, in the types that the tool declares."""

import json
import math
from collections.abc import Callable
from json.encoder import encode_basestring
from typing import Any

from headrace.frontend.scanner import Sink
from headrace.frontend.tool_schemas import Types, type_of

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # Some templates show these.
CONTAINERS = {"{": "object", "[": "array"}
_LONGEST_SCALAR = 32  # Where a string may stand, longer text is not taken for a number.


class JsonWriter:
    """Gives out JSON in pieces. Punctuation waits for the next value, so nothing is out before the first one."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._held: list[str] = []

    def hold(self, punctuation: str) -> None:
        self._held.append(punctuation)

    def key(self, name: str, is_first: bool) -> None:
        if not is_first:
            self.hold(", ")
        self.hold(encode_basestring(name) + ": ")

    def write(self, json_text: str) -> None:
        if self._held:
            json_text = "".join(self._held) + json_text
            self._held.clear()
        self._sink(json_text)

    def write_in_string(self, text: str) -> None:
        self.write(encode_basestring(text)[1:-1])


class TextValue:
    """An argument that is written as text. Only the tool's schema says whether 007 is a string or a number.

    It is held back for as long as it could be something other than a string.
    """

    def __init__(self, writer: JsonWriter, types: Types, *, is_quoted: bool, first_character: str) -> None:
        self._writer = writer
        self._types = types
        self._held: list[str] | None = []  # None once it is known to be a string
        self._room = _most_to_hold(types, is_quoted=is_quoted, first_character=first_character)

    def add(self, text: str) -> None:
        if self._held is None:
            self._writer.write_in_string(text)
            return
        self._held.append(text)
        self._room -= len(text)
        if self._room < 0:
            self._writer.hold('"')
            self._writer.write_in_string("".join(self._held))
            self._held = None

    def close(self) -> None:
        if self._held is None:
            self._writer.hold('"')
        else:
            self._writer.write(_as_declared("".join(self._held), self._types))


load_json: Callable[[str], Any] = json.JSONDecoder(strict=False).decode  # Models put line breaks inside strings.


def _most_to_hold(types: Types, *, is_quoted: bool, first_character: str) -> float:
    """The number of characters after which a value can only be the text itself."""
    if types and "string" not in types:
        return math.inf
    if is_quoted or types == {"string"}:
        return 0
    if CONTAINERS.get(first_character) in types or (not types and first_character in (*CONTAINERS, '"')):
        return math.inf
    return _LONGEST_SCALAR


def _as_declared(text: str, types: Types) -> str:
    """The JSON of the value that this text spells, if that has a declared type, or else of the text itself."""
    try:
        value = load_json(PYTHON_CONSTANTS.get(text.strip(), text))
        json_text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        json_text.encode()  # This rejects half of a surrogate pair, which a model can write as an escape.
    except (ValueError, RecursionError):
        return encode_basestring(text)
    kind = type_of(value)
    is_declared = kind in types or (kind == "integer" and "number" in types)
    if not types or (is_declared and kind != "string"):
        return json_text
    return encode_basestring(text)
