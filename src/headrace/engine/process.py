"""An engine in a process of its own, and the messages that it exchanges with the server."""

import gc
import logging
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine.core import Engine
from headrace.engine.grammars import vocabulary_of
from headrace.messages import Request, SchedulerStats, Source, Update
from headrace.wire import Channel

logger = logging.getLogger(__name__)


class Start(Struct, tag=True):
    options: EngineConfig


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
    load: SchedulerStats


class Failure(Struct, tag=True):
    cause: str


Command = Add | Abort | Decline | Ping
Event = Ready | Report | Failure


def run_engine(connection: socket.socket, make_engine: Callable[[Checkpoint], Engine] = Engine) -> None:
    """Wait for `Start`, load the model, and serve until the connection closes."""
    channel = Channel(connection, Start | Command)
    try:
        (start,) = channel.receive(wait=True)
        checkpoint = Checkpoint(start.options)
        engine = make_engine(checkpoint)
        with suppress(ValueError):  # A request that needs it is refused with the same error.
            vocabulary_of(checkpoint)  # It holds the GIL, so it would stall other requests later.
        gc.freeze()  # Otherwise each full collection walks all of PyTorch, between two steps.
        with suppress(ConnectionError):
            channel.send(Ready(engine.max_model_len, engine.num_pages, engine.describe(), engine.handoff_address))
            _serve(engine, channel, connection)
        engine.close()
    except Exception as error:
        is_users = isinstance(error, ValueError)
        if not is_users:
            logger.exception("The engine failed")
        channel.send(Failure(str(error) if is_users else f"{type(error).__name__}: {error}"))
        sys.exit(1)


def _serve(engine: Engine, channel: Channel, connection: socket.socket) -> None:
    while True:
        channel.send(Report(engine.step(), engine.stats))
        if not engine.has_work:
            engine.idle(connection)
        for command in channel.receive(wait=False):
            if isinstance(command, Add):
                engine.add(command.request)
            elif isinstance(command, Decline) and engine.transfers:
                engine.transfers.decline(command.source)
            elif isinstance(command, Abort):
                for request_id in command.ids:
                    engine.abort(request_id)
