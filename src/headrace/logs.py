"""The log of a server or a router. Its lines have dates and levels, and a slow reader of stderr holds up nobody."""

import logging
import math
import os
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from headrace.errors import UserError

logger = logging.getLogger(__name__)

MAX_WAITING_LINES = 10_000

_STDERR = 2
_FLUSH_S = 2.0
_DEFAULT_STATS_INTERVAL_S = 10.0


def start_logging() -> None:
    """Log to stderr, at the level in $VLLM_LOGGING_LEVEL."""
    name = os.environ.get("VLLM_LOGGING_LEVEL") or "INFO"
    level = logging.getLevelNamesMapping().get(name.upper())
    if level is None:
        raise UserError(f"VLLM_LOGGING_LEVEL is {name!r}; use DEBUG, INFO, WARNING, ERROR or CRITICAL")
    stats_interval()  # A bad value is reported before the model loads.
    _install(BackgroundHandler(_STDERR), max(level, logging.DEBUG))


def level_for_children() -> int:
    """What to pass to `start_child_logging`. It is zero in a program that arranges its own logging."""
    if any(isinstance(handler, BackgroundHandler) for handler in logging.root.handlers):
        return logging.getLogger("headrace").level
    return logging.NOTSET


def start_child_logging(level: int) -> None:
    """Log as the parent does. A child may be killed as soon as it has reported an error, so it flushes those."""
    if level:
        _install(BackgroundHandler(_STDERR, flushes_errors=True), level)


def flush_logs() -> None:
    for handler in logging.root.handlers:
        handler.flush()


def stats_interval() -> float:
    """Seconds between the lines of load."""
    given = os.environ.get("VLLM_LOG_STATS_INTERVAL") or _DEFAULT_STATS_INTERVAL_S
    with suppress(ValueError):
        if 0 < float(given) < math.inf:
            return float(given)
    raise UserError(f"VLLM_LOG_STATS_INTERVAL is {given!r}; use a number of seconds above 0")


def stack_without_messages(error: BaseException) -> str:
    """The types and stacks of an exception and its causes. Their messages may quote a request, and are left out."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    stacks = []
    for each in chain:
        frames = "".join(traceback.format_tb(each.__traceback__))
        stacks.append(f"{type(each).__name__}\nTraceback (most recent call last):\n{frames}")
    return "which followed ".join(stacks).rstrip()


@contextmanager
def withholding_quotes() -> Iterator[None]:
    """Replace an exception that may quote a request, such as a KeyError, with one that has only its type.

    The faults of a device, of a connection or of memory keep their messages, which the operator needs.
    """
    try:
        yield
    except (RuntimeError, OSError, MemoryError, UserError):
        raise
    except Exception as error:
        logger.error("Serving failed with %s", stack_without_messages(error))
        raise RuntimeError(f"internal error ({type(error).__name__})") from None


class BackgroundHandler(logging.Handler):
    """Writes lines on a thread. Once too many are waiting, new ones are dropped and counted.

    It writes to the descriptor, since a thread that was stuck in `sys.stderr` would hold its lock at exit.
    """

    def __init__(self, descriptor: int, *, flushes_errors: bool = False) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._descriptor = descriptor
        self._flushes_errors = flushes_errors
        self._queue: SimpleQueue[str | threading.Event] = SimpleQueue()  # An event is set when it is reached.
        self._writer = threading.Thread()
        self._num_dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if not self._writer.is_alive():  # This is the first line, or the first in a fork.
            self._queue = SimpleQueue()
            self._writer = threading.Thread(target=self._write_for_ever, name="log", daemon=True)
            self._writer.start()
        num_waiting = self._queue.qsize()
        if num_waiting >= MAX_WAITING_LINES:
            self._num_dropped += 1
            return
        if self._num_dropped:
            message = f"{self._num_dropped} log lines were dropped, since stderr was not being read"
            self._enqueue(logging.makeLogRecord({"msg": message, "levelname": "WARNING"}))
            self._num_dropped = 0
        self._enqueue(record)
        if self._flushes_errors and record.levelno >= logging.ERROR and not num_waiting:
            self.flush()

    def flush(self) -> None:
        """Wait for the lines so far, but only briefly."""
        if self._writer.is_alive():
            written = threading.Event()
            self._queue.put(written)
            written.wait(_FLUSH_S)

    def _enqueue(self, record: logging.LogRecord) -> None:
        try:
            # Further lines are indented, so that no part of a message can pass for a record.
            self._queue.put("\n    ".join(self.format(record).splitlines()) + "\n")
        except Exception:
            self.handleError(record)

    def _write_for_ever(self) -> None:
        while True:
            items = [self._queue.get()]
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            data = "".join(item for item in items if isinstance(item, str)).encode(errors="backslashreplace")
            with suppress(OSError):  # Serving goes on when the log's reader has gone, or its disk is full.
                while data:
                    data = data[os.write(self._descriptor, data) :]
            for item in items:
                if isinstance(item, threading.Event):
                    item.set()


def _install(handler: BackgroundHandler, level: int) -> None:
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING))
    logging.getLogger("headrace").setLevel(level)
