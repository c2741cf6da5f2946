"""Typed msgpack messages on a byte stream, each after its length."""

import logging
import socket
from typing import Any

import msgspec

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 2**28
_HEADER_BYTES = 4
_encode = msgspec.msgpack.Encoder().encode


def pack(message: msgspec.Struct) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_HEADER_BYTES, "little") + body


class Unpacker:
    def __init__(self, kind: Any, limit: int = MAX_MESSAGE_BYTES) -> None:
        self._limit = limit
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that these bytes complete. One of the wrong type is dropped."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _HEADER_BYTES:
            if (size := int.from_bytes(buffer[:_HEADER_BYTES], "little")) > self._limit:
                raise ConnectionError(f"a message claims {size} bytes, and the limit is {self._limit}")
            if len(buffer) < (end := _HEADER_BYTES + size):
                break
            try:
                messages.append(self._decode(buffer[_HEADER_BYTES:end]))
            except msgspec.DecodeError as error:
                logger.error("Dropped a malformed message: %s", error)
            del buffer[:end]
        return messages


class Channel:
    """The blocking end of a connection."""

    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        self._connection, self._unpacker = connection, Unpacker(incoming)

    def send(self, message: msgspec.Struct) -> None:
        self._connection.sendall(pack(message))

    def receive_one(self) -> Any:
        """For a connection that carries a single message."""
        while data := self._connection.recv(2**16):
            if messages := self._unpacker.feed(data):
                return messages[0]
        raise ConnectionError("the other end has closed")

    def receive(self, wait: bool) -> list[Any]:
        """Every message that has arrived, and with `wait` at least one. Raises ConnectionError at the end."""
        messages: list[Any] = []
        while True:
            try:
                data = self._connection.recv(2**16, 0 if wait and not messages else socket.MSG_DONTWAIT)
            except BlockingIOError:
                return messages
            if not data:
                if messages:  # Its last words come first; the next call finds the end again.
                    return messages
                raise ConnectionError("the other end has closed")
            messages += self._unpacker.feed(data)
