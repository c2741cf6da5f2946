"""Writes responses of any size, so that neither a long one nor a client that stops reading holds up the others."""

import asyncio
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from typing import Any, Self

import msgspec
from aiohttp import web

from headrace.server.errors import ApiError

Json = dict[str, Any]

JSON = "application/json"
EVENT_STREAM = "text/event-stream"
# X-Accel-Buffering tells nginx to pass each event on at once.
STREAM_HEADERS = {"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
DONE = b"data: [DONE]\n\n"
CLIENT_GONE = 499  # nginx's status for it, which only the log and the metrics see

_BATCH_BYTES = 2**16
_LOW_WATER_BYTES = 2**14  # A transport that holds less than this never makes its writer wait.

encode = msgspec.json.Encoder(enc_hook=list).encode  # An iterator becomes an array.


def encode_in_pieces(value: Any) -> Iterator[bytes]:
    """The same JSON as `encode` gives, with each iterator in a dict or a tuple read only as its pieces are taken."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, member) in enumerate(value.items()):
            yield b"%b%b:" % (_comma_before(index), encode(key))
            yield from encode_in_pieces(member)
        yield b"}"
    elif isinstance(value, tuple):
        yield b"["
        for index, item in enumerate(value):
            yield _comma_before(index)
            yield from encode_in_pieces(item)
        yield b"]"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield _comma_before(index) + encode(item)
        yield b"]"
    else:
        yield encode(value)


def _comma_before(index: int) -> bytes:
    return b"," if index else b""


def event(data: Any) -> bytes:
    """One server-sent event."""
    return b"data: %b\n\n" % encode(data)


def named_event(data: Json) -> bytes:
    """One server-sent event, named for its data's type."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))


def named_event_in_pieces(data: Json) -> Iterator[bytes]:
    yield b"event: %b\ndata: " % data["type"].encode()
    yield from encode_in_pieces(data)
    yield b"\n\n"


def json_response(data: Any, status: int = 200) -> web.Response:
    """For a short answer. One whose length a request decides goes through a `Sender`."""
    return web.Response(body=encode(data), status=status, content_type=JSON)


class Sender:
    """Opens the responses of one application."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.turn = asyncio.Lock()  # However many long responses there are, one makes a batch on each pass of the loop.

    def open(self, request: web.Request, headers: Mapping[str, str], status: int = 200) -> "ResponseWriter":
        return ResponseWriter(self, request, web.StreamResponse(status=status, headers=headers))

    async def send_json(self, request: web.Request, pieces: Iterator[bytes]) -> web.StreamResponse:
        """Send a whole response. Only one that is longer than a batch goes without a Content-Length."""
        batch = _next_batch(pieces)
        if len(batch) < _BATCH_BYTES:
            return web.Response(body=batch, content_type=JSON)
        async with self.open(request, {"Content-Type": JSON}) as writer:
            await writer.write(batch)
            await writer.write_pieces(pieces)
        return writer.response


class ResponseWriter:
    """One response in progress. Its methods raise `ApiError(CLIENT_GONE)` if the client has left."""

    def __init__(self, sender: Sender, request: web.Request, response: web.StreamResponse) -> None:
        self.response = response
        self._sender = sender
        self._request = request

    async def __aenter__(self) -> Self:
        await self._with_deadline(self.response.prepare(self._request), size=0)
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            await self._with_deadline(self.response.write_eof(), size=0)
        else:
            self._cut_off()  # The status has gone out, so only a broken connection shows that the body is incomplete.

    async def write(self, data: bytes | bytearray) -> None:
        for start in range(0, len(data), _BATCH_BYTES):
            if start:
                await asyncio.sleep(0)
            part = data[start : start + _BATCH_BYTES]
            await self._with_deadline(self.response.write(part), size=len(part))

    async def write_pieces(self, pieces: Iterator[bytes]) -> None:
        """Make the pieces no faster than the client reads them, and let other requests run between batches."""
        batch = _next_batch(pieces)
        while len(batch) >= _BATCH_BYTES:
            await self.write(batch)
            async with self._sender.turn:
                await asyncio.sleep(0)
                batch = _next_batch(pieces)
        await self.write(batch)

    async def _with_deadline(self, writing: Awaitable[object], size: int) -> None:
        """Cut off a client that leaves the write waiting. Its handler is then cancelled, as if it had hung up."""
        transport = self._request.transport
        deadline = None
        if transport and transport.get_write_buffer_size() + size >= _LOW_WATER_BYTES:  # Most tokens need no timer.
            deadline = asyncio.get_running_loop().call_later(self._sender.timeout, self._cut_off)
        try:
            await writing
        except ConnectionError:
            raise ApiError(CLIENT_GONE, "the client has closed the connection") from None
        finally:
            if deadline:
                deadline.cancel()

    def _cut_off(self) -> None:
        if transport := self._request.transport:
            transport.abort()


def _next_batch(pieces: Iterable[bytes]) -> bytes:
    """Join pieces until they fill a batch. A shorter result means that they have ended."""
    taken = []
    size = 0
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= _BATCH_BYTES:
            break
    return b"".join(taken)
