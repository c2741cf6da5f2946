"""Runs a job's copies on a few threads, and ends the job on time whatever those threads do.

Slow calls touch only a thread's own staging buffer. The cache is touched inside a gate that closes when the
job ends, so a call that returns late can harm no page.
"""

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

_BATCH_BYTES = 2**22  # Small enough to stay in the CPU's cache between the read, the checksum and the copy.
_BATCH_UNITS = 1024  # Mooncake fails larger batches.


class Moved(NamedTuple):
    units: int  # leading ones
    failure: str | None = None


class Gate:
    """A job's only way to the cache."""

    def __init__(self, cache: CacheBytes) -> None:
        self._cache, self._changed, self._inside, self._is_open = cache, threading.Condition(), 0, True

    def read(self, units: Sequence[Unit], staging: np.ndarray) -> None:
        with self._entered():
            self._cache.read(units, staging)

    def write(self, units: Sequence[Unit], staging: np.ndarray) -> None:
        with self._entered():
            self._cache.write(units, staging)

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.wait_for(lambda: not self._inside)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self._changed:
            if not self._is_open:
                raise TimeoutError("the job has ended")
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()


class CopyQueue:
    def __init__(self, cache: CacheBytes, row_bytes: int, register: Callable[[np.ndarray], None]) -> None:
        self.jobs = ThreadPoolExecutor(1, "kv job")
        self._cache, self._row_bytes, self._register = cache, row_bytes, register
        self._batch, self._window = min(max(_BATCH_BYTES // row_bytes, 1), _BATCH_UNITS), 2 if cache.gpu is None else 8
        # Spare threads take over from any that a dead peer has blocked.
        self._threads, self._local = ThreadPoolExecutor(4 * self._window, "kv copy"), threading.local()
        self._buffers: list[np.ndarray] = []  # Never freed: a transport that was given up on may yet write one.

    def call(self, function: Callable[[], T], timeout: float) -> T:
        future = self._threads.submit(function)
        try:
            return future.result(timeout)
        except TimeoutError:
            future.cancel()
            raise TimeoutError(f"no answer within {timeout:g} s") from None

    def move(
        self, count: int, work: Callable[[slice, np.ndarray, Gate], int], timeout: float, seconds_per_unit: float
    ) -> Moved:
        """`work` takes a batch of the `count` units, and returns how many it has moved. A short batch is the last."""
        gate, started, done = Gate(self._cache), time.monotonic(), 0
        batches = (slice(first, min(first + self._batch, count)) for first in range(0, count, self._batch))
        pending: deque[Future[int]] = deque()
        try:
            while done < count:
                for batch in islice(batches, self._window - len(pending)):
                    pending.append(self._threads.submit(self._run, work, batch, gate))
                size = min(self._batch, count - done)
                behind_at = started + timeout + (done + size) * seconds_per_unit
                moved = pending[0].result(min(timeout, behind_at - time.monotonic()))
                pending.popleft()
                done += moved
                if moved < size:
                    break
        except TimeoutError:
            return Moved(done, "the copy stalled, or was slower than computing")
        except Exception as error:  # Each back end has exceptions of its own.
            return Moved(done, f"{type(error).__name__}: {error}")
        finally:
            for future in pending:
                future.cancel()
            gate.close()
        return Moved(done)

    def close(self) -> None:
        self.jobs.shutdown()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, work: Callable[[slice, np.ndarray, Gate], int], batch: slice, gate: Gate) -> int:
        if getattr(self._local, "staging", None) is None:
            staging = self._cache.new_staging(self._batch, self._row_bytes)
            self._register(staging)
            self._buffers.append(staging)
            self._local.staging = staging
        try:
            return work(batch, self._local.staging[: batch.stop - batch.start], gate)
        except StillWriting:
            self._local.staging = None
            raise


class StillWriting(OSError):
    """A transfer has failed, and may yet touch its buffer, which must then never be used again."""
