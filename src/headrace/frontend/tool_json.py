"""Reads the JSON that a model writes, and passes it on in a standard form as it arrives.

Line breaks in strings, and Python's quotes and constants, are accepted. Anything else raises `Malformed`.
"""

import math
import re
from collections.abc import Callable

from headrace.frontend.scanner import Malformed, Parsing, Scanner, Sink
from headrace.frontend.tool_arguments import PYTHON_CONSTANTS, JsonWriter, TextValue, load_json
from headrace.frontend.tool_schemas import NO_TYPES, UNKNOWN_PARAMETERS, ParameterTypes, Types

MAX_DEPTH = 64
QUOTES = ('"', "'")
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t"))
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]")


def read_value(scanner: Scanner, writer: JsonWriter, types: Types = NO_TYPES, depth: int = 0) -> Parsing[None]:
    """Read any value. A string or a number is converted if `types` ask for another type."""
    if depth > MAX_DEPTH:
        raise Malformed
    start = yield from scanner.take_word(*QUOTES, "{", "[")
    if start in QUOTES:
        value = TextValue(writer, types, is_quoted=True, first_character=start)
        yield from _read_rest_of_string(scanner, start, value.add)
        value.close()
    elif start == "{":
        yield from read_members(scanner, writer, UNKNOWN_PARAMETERS, depth)
        writer.hold("}")
    elif start == "[":
        yield from _read_elements(scanner, writer, depth)
    else:
        writer.write(_scalar((yield from scanner.run(_WORD)), types))


def read_members(scanner: Scanner, writer: JsonWriter, types: ParameterTypes, depth: int = 0) -> Parsing[None]:
    """Read the rest of an object. The caller writes the closing brace, once it trusts the whole."""
    is_first = True

    def read_member(key: str) -> Parsing[None]:
        nonlocal is_first
        writer.key(key, is_first)
        is_first = False
        return read_value(scanner, writer, types.of(key), depth + 1)

    writer.hold("{")
    yield from for_each_member(scanner, read_member)


def for_each_member(scanner: Scanner, read_member: Callable[[str], Parsing[None]]) -> Parsing[None]:
    """Read the rest of an object. `read_member` is given each key, and reads its value."""
    while not (yield from scanner.take_word("}")):
        key = yield from read_string(scanner)
        yield from scanner.expect(":")
        yield from read_member(key)
        if (yield from scanner.expect(",", "}")) == "}":
            return


def read_string(scanner: Scanner) -> Parsing[str]:
    parts: list[str] = []
    quote = yield from scanner.expect(*QUOTES)
    yield from _read_rest_of_string(scanner, quote, parts.append)
    return "".join(parts)


def read_whole(scanner: Scanner) -> Parsing[str]:
    """Read any value, and return its JSON."""
    parts: list[str] = []
    writer = JsonWriter(parts.append)
    yield from read_value(scanner, writer)
    writer.write("")
    return "".join(parts)


def _read_elements(scanner: Scanner, writer: JsonWriter, depth: int) -> Parsing[None]:
    writer.hold("[")
    separator = ""
    while not (yield from scanner.take_word("]")):
        writer.hold(separator)
        separator = ", "
        yield from read_value(scanner, writer, depth=depth + 1)
        if (yield from scanner.expect(",", "]")) == "]":
            break
    writer.hold("]")


def _read_rest_of_string(scanner: Scanner, quote: str, sink: Sink) -> Parsing[None]:
    while (marker := (yield from scanner.until((quote, "\\"), sink))) != quote:
        if not marker:
            raise Malformed
        sink((yield from _read_escape(scanner)))


def _read_escape(scanner: Scanner) -> Parsing[str]:
    letter = yield from scanner.read(1)
    if letter in _ESCAPES:
        return _ESCAPES[letter]
    if letter != "u":
        raise Malformed
    escape = "\\u" + (yield from scanner.read(4))
    if _HIGH_SURROGATE.match(escape):
        escape += yield from scanner.read(6)
    try:
        character: str = load_json(f'"{escape}"')
        character.encode()  # This rejects half of a surrogate pair.
    except ValueError:
        raise Malformed from None
    return character


def _scalar(word: str, types: Types) -> str:
    word = PYTHON_CONSTANTS.get(word, word)
    if word not in PYTHON_CONSTANTS.values() and not _is_number(word):
        raise Malformed
    if types == {"string"} and word != "null":
        return f'"{word}"'
    return word


def _is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word)) and math.isfinite(float(word))
