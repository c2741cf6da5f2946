"""The front process's end of the engine: sends it work, hands out its updates, and passes on its failure."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from headrace.engine.process import Abort, Decline, Ping, Ready, Reply, Report
from headrace.logs import withholding_quotes
from headrace.messages import Source, Update
from headrace.server.errors import SHUTTING_DOWN, ApiError
from headrace.server.generation import Generation, Sequence
from headrace.server.metrics import Metrics
from headrace.wire import pack
from headrace.workers import Supervisor, WorkerProcess
from headrace.workers.protocol import HEARTBEAT_S

_ENGINE = 0  # its index among the supervisor's workers
_PROBE_S = 0.2
_UNRESPONSIVE_S = 3 * HEARTBEAT_S


class EngineClient:
    def __init__(self, process: WorkerProcess, metrics: Metrics, timeout: float) -> None:
        loop = asyncio.get_running_loop()
        self.ready: asyncio.Future[Ready] = loop.create_future()
        self.failure: asyncio.Future[str] = loop.create_future()  # the first cause
        self.live: dict[int, Sequence] = {}
        self._process = process
        self._metrics = metrics
        self._reported = asyncio.Event()
        self._sending: deque[Generation] = deque()  # those with sequences that the engine has yet to get
        self._supervisor = Supervisor(
            replies=Reply,
            on_reply=self._take_reply,
            on_failure=lambda failure: self._fail(failure.cause, status=500),
            on_drain=self._send_sequences,
            reply_timeout=timeout,
            stuck_cause=f"the engine is stuck: it has not finished a step in {timeout:g} s (--engine-timeout)",
        )

    async def connect(self) -> None:
        await self._supervisor.add("the engine's process", self._process.connection, self._process)

    @contextmanager
    def running(self, generation: Generation) -> Iterator[None]:
        """Run a generation's sequences. Those that are unfinished on leaving are aborted."""
        self.check_alive()
        for index, choice in enumerate(generation.choices):
            self.live[choice.request.id] = Sequence(generation, index, choice)
        if generation.unsent:
            self._sending.append(generation)
            self._send_sequences()
        try:
            yield
        finally:
            self._abort(generation)

    def decline(self, source: Source) -> None:
        """Free the prefill instance's pages of a request that is refused."""
        self._send(pack(Decline(source)))

    async def probe(self) -> None:
        """Raise a 503 while the engine's process is frozen. One in a long step still has a heartbeat."""
        if not self._supervisor.expects_reply:  # It is asleep, and must be woken to show that it lives.
            self._reported.clear()
            self._send(pack(Ping()))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._reported.wait(), _PROBE_S)
        self.check_alive()
        if (silence := self._supervisor.silent_for) > _UNRESPONSIVE_S:
            raise ApiError(503, f"the engine is not responding: it has been silent for {silence:g} s")

    def check_alive(self) -> None:
        if self.failure.done():
            raise ApiError(503, self.failure.result())

    def close(self) -> None:
        """End the requests that are left. The engine takes the closed connection as its cue to exit."""
        self._fail(SHUTTING_DOWN, status=503)
        self._supervisor.close()

    def _take_reply(self, _: int, reply: Reply) -> None:
        if isinstance(reply, Ready):
            self.ready.set_result(reply)
        else:
            with withholding_quotes():  # The cause of a failure also goes to every other client.
                self._take_report(reply)

    def _take_report(self, report: Report) -> None:
        now = time.monotonic()
        stopped = []  # by a stop string, which the engine knows nothing of
        for update in report.updates:
            if sequence := self.live.get(update.id):
                self._advance(sequence, update, now)
                if sequence.choice.finish_reason and not update.finish_reason:
                    stopped.append(update.id)
        self._metrics.stepped(report.stats)
        self._supervisor.expects_reply = bool(self.live)
        self._reported.set()
        if stopped:
            self._send(pack(Abort(stopped)))

    def _advance(self, sequence: Sequence, update: Update, now: float) -> None:
        choice = sequence.choice
        tokens_before = len(choice.token_ids)
        text = choice.process_update(update)
        if update.tokens or choice.finish_reason:
            self._metrics.advanced(sequence, update, len(choice.token_ids) - tokens_before, now)
            sequence.generation.advance(sequence.index, choice, text)
        if choice.finish_reason:
            del self.live[update.id]
            self._metrics.finished(sequence, choice.finish_reason, now)

    def _abort(self, generation: Generation) -> None:
        running = []
        for choice in generation.choices:
            request = choice.request
            if sequence := self.live.pop(request.id, None):
                self._metrics.finished(sequence, "abort", time.monotonic())
                if generation.unsent.pop(request.id, None) is None:
                    running.append(request.id)
                elif request.source:
                    self.decline(request.source)
        if generation in self._sending:
            self._sending.remove(generation)
        if running:
            self._send(pack(Abort(running)))

    def _send_sequences(self) -> None:
        """Send one of each request in turn, only as fast as the engine reads, so that none waits for a large one."""
        while self._sending and not self._supervisor.is_backed_up(_ENGINE):
            generation = self._sending.popleft()
            _, command = generation.unsent.popitem(last=False)
            self._send(command)
            if generation.unsent:
                self._sending.append(generation)

    def _send(self, command: bytes) -> None:
        if not self.failure.done():
            self._supervisor.send(_ENGINE, command)
            self._supervisor.expects_reply = True

    def _fail(self, cause: str, status: int) -> None:
        if not self.failure.done():
            self.failure.set_result(cause)
            for sequence in self.live.values():
                sequence.generation.fail(ApiError(status, cause))
