"""An engine in a process of its own, and the messages that it exchanges with the server."""

import gc
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from headrace.checkpoint import Checkpoint
from headrace.engine.core import Engine
from headrace.logs import withholding_quotes
from headrace.messages import Request, SchedulerStats, Source, Update
from headrace.wire import ChannelClosed
from headrace.workers import Worker

# Between two steps, commands are taken in for as long as the first step took, within these limits.
_MIN_COMMANDS_S = 0.02
_MAX_COMMANDS_S = 0.1


class Add(Struct, tag=True):
    request: Request


class Abort(Struct, tag=True):
    ids: list[int]


class Decline(Struct, tag=True):
    """A request for these pages was refused, so the prefill instance can free them."""

    source: Source


class Ping(Struct, tag=True):
    """Asks an idle engine for a report."""


class Ready(Struct, tag=True):
    max_model_len: int
    num_pages: int
    description: str
    handoff_address: tuple[str, int] | None


class Report(Struct, tag=True):
    """Follows `Ready`, every step, and every batch of commands."""

    updates: list[Update]
    stats: SchedulerStats


Command = Add | Abort | Decline | Ping
Reply = Ready | Report


def run_engine(connection: socket.socket, make_engine: Callable[[Checkpoint], Engine] = Engine) -> None:
    """Wait for `Start`, load the model, and serve until the connection closes."""
    worker = Worker(connection, Command)
    with worker.reporting_failure():
        checkpoint = Checkpoint(worker.receive().options)
        engine = make_engine(checkpoint)
        gc.freeze()  # Otherwise each full collection walks all of PyTorch, between two steps.
        with suppress(ChannelClosed), withholding_quotes():
            _serve(engine, worker)
        engine.close()


def _serve(engine: Engine, worker: Worker) -> None:
    ready = Ready(
        max_model_len=engine.max_model_len,
        num_pages=engine.num_pages,
        description=engine.describe(),
        handoff_address=engine.handoff_address,
    )
    worker.send(ready)
    while True:
        started_at = time.monotonic()
        updates = engine.step()
        step_seconds = time.monotonic() - started_at
        worker.send(Report(updates, engine.stats))
        if not engine.has_work and not worker.poll():
            with worker.asleep():
                engine.idle(worker.connection)
        _take_commands(engine, worker, min(max(step_seconds, _MIN_COMMANDS_S), _MAX_COMMANDS_S))


def _take_commands(engine: Engine, worker: Worker, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while worker.poll(deadline):
        _obey(engine, worker.receive())
        if time.monotonic() > deadline:
            return


def _obey(engine: Engine, command: Command) -> None:
    match command:
        case Add(request):
            engine.add(request)
        case Abort(ids):
            for request_id in ids:
                engine.abort(request_id)
        case Decline(source):
            engine.decline(source)
        case Ping():
            pass
        case _:
            raise TypeError(f"a running engine was sent {type(command).__name__}")
