"""Runs a job's copies on a few threads, and ends the job on time whatever those threads do.

Slow calls touch only a batch's own staging buffer. The cache is touched inside a gate that closes when
the job ends, so a call that returns late can harm no page.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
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


class CopyQueue(Generic[Rows]):
    """Jobs run one at a time, on `jobs`. Each spreads its batches over the other threads."""

    def __init__(self, *, gpu: int | None, new_buffer: Callable[[], Rows], trailer_bytes: int = 0) -> None:
        """`new_buffer` makes a flat staging buffer of `buffer_bytes`. A row is a unit and `trailer_bytes` more."""
        self.jobs = ThreadPoolExecutor(1, "kv job")
        self._trailer_bytes = trailer_bytes
        self._new_buffer: Callable[[], Rows] = new_buffer
        self._max_pending = batches_at_once(gpu)
        # Spare threads take over from any that a dead peer has blocked.
        self._threads = ThreadPoolExecutor(4 * self._max_pending, "kv copy", initializer=partial(bind_thread, gpu))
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
        size = _units_in_a_batch(row_bytes)
        run = partial(self._run, move_batch, gate=gate, row_bytes=row_bytes)
        batches = (slice(first, min(first + size, count)) for first in range(0, count, size))
        pending: deque[Future[int]] = deque()
        done = 0
        try:
            while done < count:
                for batch in islice(batches, self._max_pending - len(pending)):
                    pending.append(self._threads.submit(run, batch))
                end = min(done + size, count)
                due_at = pace.deadline + end * pace.seconds_per_unit
                done += pending[0].result(min(timeout, due_at - time.monotonic()))
                pending.popleft()
                if done < end:
                    break
        except TimeoutError:
            return Moved(done, "the copy stalled, or was slower than computing")
        except Exception as error:  # Each library has exceptions of its own.
            return Moved(done, f"{type(error).__name__}: {error}")
        finally:
            for future in pending:
                future.cancel()
            gate.close()
        return Moved(done)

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
