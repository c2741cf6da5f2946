"""Runs a job's copies on a few threads, and ends the job on time whatever those threads do.

Slow calls touch only a thread's own staging buffer. The cache is touched inside a gate that closes when
the job ends, so a call that returns late can harm no page.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import Unit

T = TypeVar("T")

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

    def read(self, units: Sequence[Unit], staging: np.ndarray) -> None:
        with self._entered():
            self._cache.read(units, staging)

    def write(self, units: Sequence[Unit], staging: np.ndarray) -> None:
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
MoveBatch = Callable[[slice, np.ndarray, Gate], int]


class CopyQueue:
    """Jobs run one at a time, on `jobs`. Each spreads its batches over the other threads."""

    def __init__(self, cache: CacheBytes, row_bytes: int, register: Callable[[np.ndarray], None]) -> None:
        self.jobs = ThreadPoolExecutor(1, "kv job")
        self._cache = cache
        self._row_bytes = row_bytes
        self._register = register
        self._batch_units = min(max(_BATCH_BYTES // row_bytes, 1), _BATCH_UNITS)
        self._max_pending = 2 if cache.gpu is None else 8
        # Spare threads take over from any that a dead peer has blocked.
        self._threads = ThreadPoolExecutor(4 * self._max_pending, "kv copy")
        self._local = threading.local()
        # Never freed: a transport that was given up on may yet write one.
        self._buffers: list[np.ndarray] = []

    def call(self, function: Callable[[], T], timeout: float) -> T:
        """Call a function that may block, and give up on it after `timeout`."""
        future = self._threads.submit(function)
        try:
            return future.result(timeout)
        except TimeoutError:
            future.cancel()
            raise TimeoutError("there was no answer in time") from None

    def move(self, count: int, move_batch: MoveBatch, *, timeout: float, pace: Pace = ANY_PACE) -> Moved:
        """Move `count` units, until a batch is short, stalls for `timeout`, or falls behind `pace`."""
        gate = Gate(self._cache)
        size = self._batch_units
        batches = (slice(first, min(first + size, count)) for first in range(0, count, size))
        pending: deque[Future[int]] = deque()
        done = 0
        try:
            while done < count:
                for batch in islice(batches, self._max_pending - len(pending)):
                    pending.append(self._threads.submit(self._run, move_batch, batch, gate))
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

    def _run(self, move_batch: MoveBatch, batch: slice, gate: Gate) -> int:
        if getattr(self._local, "staging", None) is None:
            staging = self._cache.new_staging(self._batch_units, self._row_bytes)
            self._register(staging)
            self._buffers.append(staging)
            self._local.staging = staging
        try:
            return move_batch(batch, self._local.staging[: batch.stop - batch.start], gate)
        except StillWriting:
            self._local.staging = None
            raise
