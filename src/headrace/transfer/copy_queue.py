"""Runs a job's copies on a few threads, and ends the job on time whatever those threads do.

Slow calls touch only a batch's own staging buffer. The cache is touched inside a gate that closes when
the job ends, so a call that returns late can harm no page.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from headrace.backends.copies import bind_thread
from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import Unit

T = TypeVar("T")
Rows = TypeVar("Rows", np.ndarray, Tensor)  # a staging buffer, which a batch views as a row for each unit

_BATCH_BYTES = 2**22  # It stays in the CPU's cache between the read, the checksum and the copy.
_BATCH_UNITS = 1024  # Mooncake fails larger batches.


class StillWriting(OSError):
    """A transfer has failed, and may yet touch its buffer, which must then never be used again."""


class Moved(NamedTuple):
    units: int  # leading ones
    failure: str | None = None


class Pace(NamedTuple):
    """A job must have moved n units by `deadline + n * seconds_per_unit`, in `time.monotonic`."""

    deadline: float
    seconds_per_unit: float


ANY_PACE = Pace(math.inf, 0.0)


class Gate:
    """A job's only way to the cache."""

    def __init__(self, cache: CacheBytes) -> None:
        self._cache = cache
        self._changed = threading.Condition()
        self._threads_inside = 0
        self._is_open = True

    def read(self, units: Sequence[Unit], staging: np.ndarray | Tensor) -> None:
        with self._entered():
            self._cache.read(units, staging)

    def write(self, units: Sequence[Unit], staging: np.ndarray | Tensor) -> None:
        with self._entered():
            self._cache.write(units, staging)

    def close(self) -> None:
        """Return once no thread touches the cache, and none can again."""
        with self._changed:
            self._is_open = False
            self._changed.wait_for(lambda: not self._threads_inside)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self._changed:
            if not self._is_open:
                raise TimeoutError("the job has ended")
            self._threads_inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._threads_inside -= 1
                self._changed.notify_all()


# Moves a batch of a job's units through a staging row each, and returns how many it has moved.
MoveBatch = Callable[[slice, Rows, Gate], int]


def buffer_bytes(row_sizes: Iterable[int]) -> int:
    """The size of a staging buffer that holds a batch of rows of any of these sizes."""
    return max(_units_in_a_batch(row_bytes) * row_bytes for row_bytes in row_sizes)


def batches_at_once(gpu: int | None) -> int:
    return 2 if gpu is None else 8


def _units_in_a_batch(row_bytes: int) -> int:
    return min(max(_BATCH_BYTES // row_bytes, 1), _BATCH_UNITS)


class _Progress:
    """Deals a job's batches to its threads, and counts the leading units that they have moved.

    Waking a thread takes a good part of a batch's time. So the threads take batches for themselves,
    and the one that waits for the job wakes only at its end, or to check a deadline.
    """

    def __init__(self, count: int, batch_size: int) -> None:
        self._batch_size = batch_size
        self._changed = threading.Condition()
        self._dealt = 0
        self._done = 0
        self._end = count  # or the first unit that could not be moved
        self._failure: str | None = None
        self._moved: dict[int, int] = {}  # by each batch that ended before an earlier one, under its first unit
        self._advanced_at = time.monotonic()

    def next_batch(self) -> slice | None:
        with self._changed:
            if self._dealt >= self._end:
                return None
            first = self._dealt
            self._dealt = min(first + self._batch_size, self._end)
            return slice(first, self._dealt)

    def report(self, batch: slice, moved: Moved) -> None:
        with self._changed:
            reached = batch.start + moved.units
            if reached < min(batch.stop, self._end):
                self._end = reached
                self._failure = moved.failure
            self._moved[batch.start] = moved.units
            while self._done in self._moved:
                self._done += self._moved.pop(self._done)
                self._advanced_at = time.monotonic()
            if self._done >= self._end:
                self._changed.notify()

    def wait(self, timeout: float, pace: Pace) -> Moved:
        """Wait until the job ends, stalls or falls behind. No batch is dealt after that."""
        with self._changed:
            while self._done < self._end:
                batch_end = min(self._done + self._batch_size, self._end)
                due_at = min(self._advanced_at + timeout, pace.deadline + batch_end * pace.seconds_per_unit)
                if time.monotonic() < due_at:
                    self._changed.wait(due_at - time.monotonic())
                else:
                    self._end = self._done
                    self._failure = "the copy stalled, or was slower than computing"
            return Moved(self._end, self._failure)


class CopyQueue(Generic[Rows]):
    """Jobs run one at a time, on `jobs`. Each spreads its batches over the other threads."""

    def __init__(self, *, gpu: int | None, new_buffer: Callable[[], Rows], trailer_bytes: int = 0) -> None:
        """`new_buffer` makes a flat staging buffer of `buffer_bytes`. A row is a unit and `trailer_bytes` more."""
        self.jobs = ThreadPoolExecutor(1, "kv job")
        self._trailer_bytes = trailer_bytes
        self._new_buffer: Callable[[], Rows] = new_buffer
        self._batches_at_once = batches_at_once(gpu)
        # Spare threads take over from any that a dead peer has blocked.
        self._threads = ThreadPoolExecutor(4 * self._batches_at_once, "kv copy", initializer=partial(bind_thread, gpu))
        self._buffers: list[Rows] = []  # Never freed: a transport that was given up on may yet write one.
        self._free_buffers: list[Rows] = []

    def call(self, function: Callable[[], T], timeout: float) -> T:
        """Call a function that may block, and give up on it after `timeout`."""
        future = self._threads.submit(function)
        try:
            return future.result(timeout)
        except TimeoutError:
            future.cancel()
            raise TimeoutError("there was no answer in time") from None

    def move(
        self, cache: CacheBytes, count: int, move_batch: MoveBatch[Rows], *, timeout: float, pace: Pace = ANY_PACE
    ) -> Moved:
        """Move `count` units of one cache, until a batch is short, stalls for `timeout`, or falls behind `pace`."""
        gate = Gate(cache)
        row_bytes = cache.unit_bytes + self._trailer_bytes
        batch_size = _units_in_a_batch(row_bytes)
        progress = _Progress(count, batch_size)

        def work() -> None:
            while batch := progress.next_batch():
                try:
                    moved = Moved(self._run(move_batch, batch, gate=gate, row_bytes=row_bytes))
                except Exception as error:  # Each library has exceptions of its own.
                    moved = Moved(0, f"{type(error).__name__}: {error}")
                progress.report(batch, moved)

        num_threads = min(self._batches_at_once, math.ceil(count / batch_size))
        workers = [self._threads.submit(work) for _ in range(num_threads)]
        try:
            return progress.wait(timeout, pace)
        finally:
            for worker in workers:
                worker.cancel()
            gate.close()

    def close(self) -> None:
        self.jobs.shutdown()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, move_batch: MoveBatch[Rows], batch: slice, *, gate: Gate, row_bytes: int) -> int:
        buffer = self._take_buffer()
        count = batch.stop - batch.start
        is_reusable = True
        try:
            return move_batch(batch, buffer[: count * row_bytes].reshape(count, row_bytes), gate)
        except StillWriting:
            is_reusable = False
            raise
        finally:
            if is_reusable:
                self._free_buffers.append(buffer)

    def _take_buffer(self) -> Rows:
        try:
            return self._free_buffers.pop()
        except IndexError:
            buffer = self._new_buffer()
            self._buffers.append(buffer)
            return buffer
