"""Lets other threads rouse an engine that is waiting, whether for them or for a socket."""

import selectors
import socket
from contextlib import suppress


class Wakeup:
    def __init__(self) -> None:
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)

    def set(self) -> None:
        with suppress(OSError):  # It is ringing already, or closed.
            self._ringer.send(b"!")

    def wait(self, timeout: float | None, *others: socket.socket) -> None:
        with selectors.PollSelector() as selector:
            for connection in (self._bell, *others):
                selector.register(connection, selectors.EVENT_READ)
            if any(key.fileobj is self._bell for key, _ in selector.select(timeout)):
                self._bell.recv(2**16)

    def close(self) -> None:
        self._bell.close()
        self._ringer.close()
