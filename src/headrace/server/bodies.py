"""Reads and parses request bodies, within limits on memory and on how long a parse may hold the GIL."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web

from headrace.errors import UserError
from headrace.server.errors import ApiError

MAX_BODY_BYTES = 2**24
MAX_NESTING = 64
# `json` builds this many strings, arrays and objects, or writes this many values, without once releasing the GIL.
MAX_JSON_ITEMS = 2**18
MAX_INTEGER_DIGITS = 512  # The time to convert an integer grows with the square of its length.
MAX_HELD_BYTES = 2**30  # of all the bodies that are arriving, or waiting to be prepared
BODY_TIMEOUT_S = 120

_ALWAYS_READ_BYTES = 2**16  # A body this short is read even when the others have filled MAX_HELD_BYTES.
_SCAN_BYTES = 2**16
_TOKEN_FIELDS = ("prompt", "tokens")  # Their numbers reach no template or grammar, so only the body's size limits them.


class BodyReader:
    """Reads the bodies of one application's requests, and counts the bytes that they hold."""

    def __init__(self, max_held_bytes: int = MAX_HELD_BYTES) -> None:
        self._max_held_bytes = max_held_bytes
        self._held_bytes = 0

    @asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[bytes]:
        """Yield the body, which counts as held until the block ends."""
        _check_size(request.content_length or 0)
        parts: list[bytes] = []
        try:
            await self._receive(request, parts)
            parts[:] = [b"".join(parts)]
            yield parts[0]
        finally:
            self._held_bytes -= sum(map(len, parts))

    async def _receive(self, request: web.Request, parts: list[bytes]) -> None:
        size = 0
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for part in request.content.iter_any():
                    parts.append(part)
                    size += len(part)
                    self._held_bytes += len(part)
                    _check_size(size)
                    if size > _ALWAYS_READ_BYTES and self._held_bytes > self._max_held_bytes:
                        raise ApiError(429, "too many large bodies are waiting to be read; try again soon")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {BODY_TIMEOUT_S} s") from None
        except (web.RequestPayloadError, ConnectionError) as error:
            raise ApiError(400, f"the body could not be read: {error}") from None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")


def load_object(data: bytes) -> dict[str, Any]:
    """Parse a body as a JSON object. On a thread, it gives the event loop regular turns."""
    if len(data) > MAX_JSON_ITEMS:
        _check_item_count(data)
    try:
        # The parser holds the GIL except while it runs Python, which these hooks make it do for each number.
        fields = json.loads(data.decode("utf-8-sig"), parse_int=_parse_integer, parse_float=_parse_float)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UserError(f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(fields, dict):
        raise UserError("the body must be a JSON object")
    _check_shape(fields)
    try:
        msgspec.json.encode(fields)
    except UnicodeEncodeError as error:
        raise UserError(f"the body holds the lone surrogate {error.object[error.start]!a}") from None
    return fields


def check_embedded_json(name: str, texts: Iterable[str]) -> None:
    """Hold strings that will be parsed as JSON to the limit on values. A comma within their own strings counts too."""
    if sum(text.count(mark) for text in texts for mark in ",[{") > MAX_JSON_ITEMS:
        raise UserError(f"the {name} have more than {MAX_JSON_ITEMS:,} values in all")


def _check_item_count(data: bytes) -> None:
    """Count strings, arrays and objects without building any."""
    # With these two escapes gone, every quote opens or closes a string.
    plain = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes = 0
    opened = 0
    closed = 0
    for start in range(0, len(plain), _SCAN_BYTES):
        runs = plain[start : start + _SCAN_BYTES].split(b'"')
        outside_strings = b"".join(runs[quotes % 2 :: 2])
        quotes += len(runs) - 1
        opened += outside_strings.count(b"[") + outside_strings.count(b"{")
        closed += outside_strings.count(b"]") + outside_strings.count(b"}")
        if opened - closed > MAX_NESTING:
            raise _too_deep()
        if quotes // 2 + opened > MAX_JSON_ITEMS:
            raise UserError(f"the body has more than {MAX_JSON_ITEMS:,} strings, arrays and objects")


def _parse_integer(digits: str) -> int:
    if len(digits) > MAX_INTEGER_DIGITS:
        raise UserError(f"the body has a number of more than {MAX_INTEGER_DIGITS} digits")
    return int(digits)


def _parse_float(digits: str) -> float:
    return float(digits)


def _check_shape(fields: dict[str, Any]) -> None:
    token_values = [fields.get(name) for name in _TOKEN_FIELDS]
    other_values = [value for name, value in fields.items() if name not in _TOKEN_FIELDS]
    _count_values(token_values)
    if _count_values(other_values) > MAX_JSON_ITEMS:
        raise UserError(f"the body has more than {MAX_JSON_ITEMS:,} values, apart from token ids")


def _count_values(values: list[Any]) -> int:
    """How many values are in the list at any depth. It refuses one that is nested too deeply."""
    count = 0
    level = [values]
    for _ in range(MAX_NESTING):
        count += sum(map(len, level))
        level = [child for parent in level for child in _children(parent) if type(child) in (dict, list)]
        if not level:
            return count
    raise _too_deep()


def _children(container: dict[str, Any] | list[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def _too_deep() -> UserError:
    return UserError(f"the body is nested more than {MAX_NESTING} levels deep")
