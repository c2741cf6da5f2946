"""Typed msgpack messages on a byte stream, each after its length."""

import select
import socket
import time
from collections import deque
from typing import Any

import msgspec

MAX_MESSAGE_BYTES = 2**28
READ_BYTES = 2**16
_HEADER_BYTES = 4
_encode = msgspec.msgpack.Encoder().encode


class ChannelClosed(ConnectionError):
    """The other end has gone."""


class ProtocolError(ConnectionError):
    """The other end sent something that is no valid message. Nothing after it can be trusted."""


def pack(message: msgspec.Struct) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_HEADER_BYTES, "little") + body


class Unpacker:
    """Turns a stream's bytes back into messages of the type `incoming`."""

    def __init__(self, incoming: Any, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._decode = msgspec.msgpack.Decoder(incoming).decode
        self._buffer = bytearray()

    @property
    def is_within_message(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Any]:
        """Return the messages that these bytes complete, or raise ProtocolError."""
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= _HEADER_BYTES:
            size = int.from_bytes(buffer[:_HEADER_BYTES], "little")
            if size > self._limit:
                raise ProtocolError(f"a message claims {size} bytes, and the limit is {self._limit}")
            end = _HEADER_BYTES + size
            if len(buffer) < end:
                break
            try:
                messages.append(self._decode(buffer[_HEADER_BYTES:end]))
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise ProtocolError(f"a message is malformed: {error}") from error
            del buffer[:end]
        return messages


class Channel:
    """The blocking end of a connection. Its methods raise ChannelClosed once the other end has gone."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self.connection = connection
        self._unpacker = Unpacker(incoming)
        self._arrived: deque[Any] = deque()

    def send(self, message: msgspec.Struct) -> None:
        try:
            self.connection.sendall(pack(message))
        except OSError as error:
            raise ChannelClosed(str(error)) from error

    def receive(self) -> Any:
        """Wait for the next message."""
        while not self._arrived:
            self._read(flags=0)
        return self._arrived.popleft()

    def poll(self, deadline: float = 0.0) -> bool:
        """Whether a whole message has arrived, so that `receive` would not wait.

        One that has begun to arrive is waited for until `deadline`, by `time.monotonic`.
        """
        while not self._arrived:
            try:
                self._read(flags=socket.MSG_DONTWAIT)
            except BlockingIOError:
                seconds = deadline - time.monotonic()
                if seconds <= 0 or not self._unpacker.is_within_message:
                    return False
                readable = select.poll()
                readable.register(self.connection, select.POLLIN)
                readable.poll(1000 * seconds)
        return True

    def _read(self, flags: int) -> None:
        try:
            data = self.connection.recv(READ_BYTES, flags)
        except BlockingIOError:
            raise
        except OSError as error:
            raise ChannelClosed(str(error)) from error
        if not data:
            raise ChannelClosed("the other end has closed")
        self._arrived.extend(self._unpacker.feed(data))
