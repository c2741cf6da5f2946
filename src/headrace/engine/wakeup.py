"""Lets other threads wake an engine that is waiting, whether for them or for a socket."""

import selectors
import socket
from contextlib import suppress


class Wakeup:
    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def set(self) -> None:
        with suppress(OSError):  # It is set already, or closed.
            self._writer.send(b"!")

    def wait(self, timeout: float | None, *connections: socket.socket) -> None:
        """Return once it is set, which clears it, or once one of the connections can be read."""
        with selectors.PollSelector() as selector:
            for connection in (self._reader, *connections):
                selector.register(connection, selectors.EVENT_READ)
            if any(key.fileobj is self._reader for key, _ in selector.select(timeout)):
                self._reader.recv(2**16)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
