"""A worker's end of the protocol, in its own process."""

import logging
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from msgspec import Struct

from headrace.wire import Channel, ChannelClosed
from headrace.workers.protocol import HEARTBEAT_S, Failure, Heartbeat, Start

logger = logging.getLogger(__name__)


class Worker(Channel):
    """The connection to the supervisor. It keeps up the heartbeat, and any thread may send on it."""

    def __init__(self, connection: socket.socket, commands: Any) -> None:
        super().__init__(connection, Start | commands)
        self._sending = threading.Lock()
        self._awake = threading.Event()
        self._awake.set()
        threading.Thread(target=self._beat, name="heartbeat", daemon=True).start()

    def send(self, message: Struct) -> None:
        with self._sending:
            super().send(message)

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """Pause the heartbeat, so that an idle process never wakes."""
        self._awake.clear()
        try:
            yield
        finally:
            self._awake.set()

    @contextmanager
    def reporting_failure(self, exit: Callable[[int], NoReturn] = sys.exit) -> Iterator[None]:
        """On an exception, tell the supervisor the cause and end the process."""
        try:
            yield
        except ChannelClosed:
            exit(0)
        except Exception as error:
            failure = Failure.of(error)
            if not failure.is_user_error:  # The log comes first: the supervisor may kill at once.
                logger.exception("A worker process failed")
            with suppress(ChannelClosed):
                self.send(failure)
            exit(1)

    def _beat(self) -> None:
        with suppress(ChannelClosed):
            while self._awake.wait():
                self.send(Heartbeat())
                time.sleep(HEARTBEAT_S)
