"""Talks to worker processes on an event loop, and names the first thing that goes wrong with them."""

import asyncio
import logging
import math
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from headrace.wire import ProtocolError, Unpacker
from headrace.workers.process import WorkerProcess
from headrace.workers.protocol import Failure, Heartbeat

logger = logging.getLogger(__name__)

_TICK_S = 0.5
_GRACE_S = 0.5  # One worker's death makes the others fail too, and their reports may arrive first.


@dataclass(eq=False)
class _Link(asyncio.Protocol):
    """The connection to one worker."""

    supervisor: "Supervisor"
    index: int
    name: str
    process: WorkerProcess | None  # None on another machine
    unpacker: Unpacker
    silent_for: float = 0.0
    has_failed: bool = False  # It has said why, so its exit is no news.
    is_backed_up: bool = False

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self.supervisor._receive(self, data)

    def pause_writing(self) -> None:
        self.is_backed_up = True

    def resume_writing(self) -> None:
        self.is_backed_up = False
        asyncio.get_running_loop().call_soon(self.supervisor._on_drain)

    def connection_lost(self, error: Exception | None) -> None:
        self.supervisor._lose(self)


class Supervisor:
    """Watches workers for a failure that they report, a death, a freeze and a reply that never comes.

    Time is counted in ticks of the supervisor's own loop. So a pause of the whole program, as by Ctrl-Z,
    counts against no worker. There are no ticks while there is nothing to time.
    """

    def __init__(
        self,
        *,
        replies: Any,
        on_reply: Callable[[int, Any], None],
        on_failure: Callable[[Failure], None],
        reply_timeout: float,
        stuck_cause: str,
        heartbeat_timeout: float = math.inf,
        on_drain: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_reply` is given a worker's index and its message. `on_failure` is called at most once.

        `on_drain` is called when a connection stops being backed up.
        """
        self.heartbeat_timeout = heartbeat_timeout
        self._incoming = replies | Heartbeat | Failure
        self._on_reply = on_reply
        self._on_failure = on_failure
        self._on_drain = on_drain
        self._reply_timeout = reply_timeout
        self._stuck_cause = stuck_cause
        self._loop = asyncio.get_running_loop()
        self._links: list[_Link] = []
        self._waited_for: float | None = None  # since the last reply, while another is owed
        self._is_ticking = False
        self._has_ended = False

    async def add(self, name: str, connection: socket.socket, process: WorkerProcess | None) -> None:
        """Watch one more worker. Workers are indexed in the order in which they were added."""
        link = _Link(
            supervisor=self,
            index=len(self._links),
            name=name,
            process=process,
            unpacker=Unpacker(self._incoming),
        )
        await self._loop.connect_accepted_socket(lambda: link, connection)
        self._links.append(link)
        self._keep_ticking()

    def send(self, index: int, packed: bytes) -> None:
        """Queue messages for a worker. This never waits, even for one that is frozen."""
        transport = self._links[index].transport
        if not transport.is_closing():
            transport.write(packed)

    def is_backed_up(self, index: int) -> bool:
        """Whether more is queued for a worker than its socket takes, so that a message sent now would wait."""
        return self._links[index].is_backed_up

    @property
    def expects_reply(self) -> bool:
        """While this is set, `reply_timeout` seconds without a reply are a failure."""
        return self._waited_for is not None

    @expects_reply.setter
    def expects_reply(self, expected: bool) -> None:
        if not expected:
            self._waited_for = None
        elif self._waited_for is None:
            self._waited_for = 0.0
            self._keep_ticking()

    @property
    def silent_for(self) -> float:
        """The longest that a worker has owed a heartbeat, in seconds."""
        return max(link.silent_for for link in self._links)

    def close(self) -> None:
        """Hang up, which is the workers' cue to exit."""
        self._has_ended = True
        for link in self._links:
            link.transport.abort()

    def _receive(self, link: _Link, data: bytes) -> None:
        link.silent_for = 0.0
        try:
            for message in link.unpacker.feed(data):
                if isinstance(message, Failure):
                    self._take_failure(link, message)
                elif not isinstance(message, Heartbeat) and not self._has_ended:
                    if self.expects_reply:
                        self._waited_for = 0.0
                    self._on_reply(link.index, message)
        except ProtocolError as error:
            self._fail(Failure(f"{link.name} broke the protocol: {error}"))
        except Exception as error:
            logger.exception("A reply from %s could not be handled", link.name)
            self._fail(Failure.of(error))

    def _take_failure(self, link: _Link, failure: Failure) -> None:
        link.has_failed = True
        if len(self._links) == 1:
            self._fail(failure)
            return
        if not failure.is_user_error:
            failure = Failure(f"{link.name}: {failure.cause}")
        self._loop.call_later(_GRACE_S, self._fail, failure)

    def _lose(self, link: _Link) -> None:
        if link.has_failed or self._has_ended:
            return
        if link.process:
            self._fail(Failure(f"{link.name} {link.process.cause_of_exit()}"))
        else:
            self._fail(Failure(f"{link.name} has gone, or its machine has"))

    @property
    def _has_deadline(self) -> bool:
        return self.expects_reply or self.heartbeat_timeout < math.inf

    def _keep_ticking(self) -> None:
        if self._has_deadline and not self._is_ticking and not self._has_ended:
            self._is_ticking = True
            self._loop.call_later(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        if self._has_deadline:
            for link in self._links:
                link.silent_for += _TICK_S
                if link.silent_for > self.heartbeat_timeout:
                    silence = f"it has been silent for {self.heartbeat_timeout:g} s"
                    self._fail(Failure(f"{link.name} is frozen or cut off: {silence}"))
        if self._waited_for is not None:
            self._waited_for += _TICK_S
            if self._waited_for > self._reply_timeout:
                self._fail(Failure(self._stuck_cause))
        self._keep_ticking()

    def _fail(self, failure: Failure) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._on_failure(failure)
