"""The front process's end of the engine: sends it work, hands out its updates, and notices its failure."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from headrace.engine.children import Child
from headrace.engine.process import Abort, Decline, Event, Failure, Ping, Ready, Report
from headrace.messages import Source
from headrace.server.errors import ApiError
from headrace.server.generation import Generation, Sequence
from headrace.server.metrics import Metrics
from headrace.wire import Unpacker, pack

SHUTTING_DOWN = "the server is shutting down"
_PROBE_S = 0.5


class EngineClient(asyncio.Protocol):
    def __init__(self, child: Child, metrics: Metrics, timeout: float) -> None:
        self._child, self._metrics, self._timeout = child, metrics, timeout
        self._loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = self._loop.create_future()
        self.failure: asyncio.Future[str] = self._loop.create_future()  # the first cause
        self.live: dict[int, Sequence] = {}
        self._unpacker, self._heard = Unpacker(Event), asyncio.Event()
        self._owed_since: float | None = None  # when the engine last spoke, if it owes a report
        self._watchdog: asyncio.TimerHandle | None = None

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """Whatever is unfinished on leaving is aborted."""
        self.check_alive()
        for index, (choice, prompt_length) in enumerate(generation.choices):
            self.live[choice.request.id] = Sequence(generation, index, choice, prompt_length)
        self._send(generation.commands)
        generation.commands = bytearray()
        try:
            yield
        finally:
            if left := [choice.request.id for choice, _ in generation.choices if choice.request.id in self.live]:
                for request_id in left:
                    self._metrics.finished(self.live.pop(request_id), "abort", time.monotonic())
                self._send(pack(Abort(left)))

    def decline(self, source: Source) -> None:
        self._send(pack(Decline(source)))

    async def probe(self) -> None:
        """Make an idle engine show that it is alive. One that does not is found stuck when the timeout has passed."""
        if self._owed_since is None:
            self._heard.clear()
            self._send(pack(Ping()))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._heard.wait(), _PROBE_S)

    def check_alive(self) -> None:
        if self.failure.done():
            raise ApiError(503, self.failure.result())

    def close(self) -> None:
        """End the requests that are left. The engine takes the closed connection as its cue to exit."""
        self._fail(SHUTTING_DOWN, 503)
        self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if not self.failure.done():
            self._fail(f"the engine's process {self._child.cause_of_exit()}")

    def data_received(self, data: bytes) -> None:
        self._heard.set()
        for event in self._unpacker.feed(data):
            if isinstance(event, Report):
                self._take(event)
            elif isinstance(event, Failure):
                self._fail(event.cause)
            else:
                self.ready.set_result(event)

    def _take(self, report: Report) -> None:
        now, metrics, stopped = time.monotonic(), self._metrics, []
        for update in report.updates:
            if (sequence := self.live.get(update.id)) is None:
                continue
            choice = sequence.choice
            before, text = len(choice.token_ids), choice.absorb(update)
            if update.tokens or choice.finish_reason:
                metrics.advanced(sequence, update, len(choice.token_ids) - before, now)
                sequence.generation.advance(sequence.index, choice, text)
            if choice.finish_reason:
                metrics.finished(self.live.pop(update.id), choice.finish_reason, now)
                if not update.finish_reason:
                    stopped.append(update.id)
        metrics.stepped(report.load)
        self._owed_since = now if self.live else None
        if stopped:
            self._send(pack(Abort(stopped)))

    def _send(self, data: bytes | bytearray) -> None:
        if self.failure.done():
            return
        self._transport.write(data)
        if self._owed_since is None:
            self._owed_since = time.monotonic()
        if self._watchdog is None:
            self._watchdog = self._loop.call_later(self._timeout, self._check)

    def _check(self) -> None:
        """One timer, set again only while a report is owed, so that an idle server never wakes."""
        self._watchdog = None
        if self._owed_since is not None:
            if (left := self._owed_since + self._timeout - time.monotonic()) > 0:
                self._watchdog = self._loop.call_later(left, self._check)
            else:
                self._fail(f"the engine is stuck: it has been silent for {self._timeout:g} s (--engine-timeout)")

    def _fail(self, cause: str, status: int = 500) -> None:
        if not self.failure.done():
            self.failure.set_result(cause)
            for sequence in self.live.values():
                sequence.generation.fail(ApiError(status, cause))
