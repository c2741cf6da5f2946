"""One rank's loads from the pool and saves to it."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Protocol

import numpy as np

from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import ShardMap, Unit
from headrace.transfer.copy_queue import CopyQueue, Gate, Pace, units_in_a_batch
from headrace.transfer.jobs import JobResult, LoadPages, SavePages
from headrace.transfer.stored_format import TRAILER, is_sound, key_of, seal

_REST_S = 1.0  # between probes of a pool that has failed
_PROBE_KEY = "0" * 64
_SAVE_PATIENCE = 10  # Nobody waits for a save, so it gets this many of a load's timeouts.
_LEAST_BYTES_PER_S = 2**25  # A load must keep this pace until that of computing has been measured.


class Store(Protocol):
    """A pool's back end. Any call may block, or raise an OSError."""

    def register(self, staging: np.ndarray) -> None:
        """Announce a buffer whose rows will be passed to `get` and `put`."""

    def holds(self, keys: list[str]) -> list[bool]:
        """Look keys up, and mark them as used, the first most recently."""

    def get(self, keys: list[str], rows: np.ndarray) -> list[int | None]:
        """Read a value into each row. Returns each one's size, or None if it is missing."""

    def put(self, keys: list[str], rows: np.ndarray) -> int:
        """Store the rows. Returns how many leading ones there was room for."""

    def discard(self, key: str) -> None: ...


def count_leading(flags: Iterable[bool]) -> int:
    return len(list(takewhile(bool, flags)))


class Pool:
    def __init__(self, *, store: Store, cache: CacheBytes, shard_map: ShardMap, timeout: float) -> None:
        self._store = store
        self._shard_map = shard_map
        self._timeout = timeout
        self._unit_bytes = cache.unit_bytes
        row_bytes = cache.unit_bytes + TRAILER.size
        batch_units = units_in_a_batch(row_bytes)

        def new_buffer() -> np.ndarray:
            buffer = cache.new_host_staging(batch_units, row_bytes).numpy()
            store.register(buffer)
            return buffer

        self._loads = CopyQueue(cache, batch_units=batch_units, new_buffer=new_buffer)
        self._saves = CopyQueue(cache, batch_units=batch_units, new_buffer=new_buffer)
        self._seconds_saved = 0.0  # of computing, by all loads so far
        self._resting: set[CopyQueue] = set()
        self._closed = threading.Event()

    def submit(self, job: LoadPages | SavePages) -> Future[JobResult]:
        if isinstance(job, SavePages):
            return self._submit(self._saves, partial(self._save, job))
        load = partial(self._load, job, queued_at=time.monotonic(), saved_before=self._seconds_saved)
        return self._submit(self._loads, load)

    def close(self) -> None:
        self._closed.set()
        self._loads.close()
        self._saves.close()

    def _submit(self, queue: CopyQueue, work: Callable[[], JobResult]) -> Future[JobResult]:
        def run() -> JobResult:
            if queue in self._resting:
                return JobResult()
            try:
                return work()
            except OSError as error:
                self._rest(queue)
                return JobResult(failure=str(error))

        return queue.jobs.submit(run)

    def _rest(self, queue: CopyQueue) -> None:
        """End the queue's jobs at once until the pool answers again, so that only one waits out a timeout."""

        def probe() -> None:
            while not self._closed.wait(_REST_S):
                with suppress(OSError):
                    self._store.holds([_PROBE_KEY])
                    self._resting.discard(queue)
                    return

        self._resting.add(queue)
        threading.Thread(target=probe, name="kv probe", daemon=True).start()

    def _load(self, job: LoadPages, queued_at: float, saved_before: float) -> JobResult:
        units = self._shard_map.units(job.pages, job.first)
        if not units:
            return JobResult(end=len(job.pages))
        keys = _keys(job, units)
        # Time in the queue counts, but for the computing that the loads ahead have saved:
        # without a pool, this prompt would have waited for that.
        deadline = queued_at + self._timeout + self._seconds_saved - saved_before
        lookup_timeout = min(self._timeout, deadline - time.monotonic())
        held = self._loads.call(partial(self._store.holds, keys), lookup_timeout)
        damaged: list[str] = []

        def load_batch(batch: slice, rows: np.ndarray, gate: Gate) -> int:
            count = self._read(keys[batch], rows, damaged)
            gate.write(units[batch][:count], rows)
            return count

        pace = Pace(deadline, self._seconds_per_unit(job, len(units)))
        done, failure = self._loads.move(count_leading(held), load_batch, timeout=self._timeout, pace=pace)
        self._seconds_saved += done * pace.seconds_per_unit
        if failure:
            self._rest(self._loads)
        elif damaged:
            failure = f"the value {damaged[0]} is damaged"
        end = units[done].logical_page if done < len(units) else len(job.pages)
        return JobResult(end=end, moved_bytes=done * self._unit_bytes, failure=failure)

    def _seconds_per_unit(self, job: LoadPages, num_units: int) -> float:
        if job.seconds_per_page is None:
            return self._unit_bytes / _LEAST_BYTES_PER_S
        return job.seconds_per_page * (len(job.pages) - job.first) / num_units

    def _read(self, keys: list[str], rows: np.ndarray, damaged: list[str]) -> int:
        """Read values, and return how many leading ones are sound. Damaged keys are added to the list."""
        sound = []
        for key, row, size in zip(keys, rows, self._store.get(keys, rows)):
            sound.append(size == len(row) and is_sound(key, row))
            if size is not None and not sound[-1]:
                damaged.append(key)
                self._store.discard(key)  # or else no save would replace it
        return count_leading(sound)

    def _save(self, job: SavePages) -> JobResult:
        timeout = _SAVE_PATIENCE * self._timeout
        own_units = list(filter(self._shard_map.has_turn, self._shard_map.units(job.pages)))
        look_up = partial(self._store.holds, _keys(job, own_units))
        held = self._saves.call(look_up, timeout)
        units = [unit for unit, is_held in zip(own_units, held) if not is_held]
        keys = _keys(job, units)

        def save_batch(batch: slice, rows: np.ndarray, gate: Gate) -> int:
            gate.read(units[batch], rows)
            for key, row in zip(keys[batch], rows):
                seal(key, row)
            return self._store.put(keys[batch], rows)

        done, failure = self._saves.move(len(units), save_batch, timeout=timeout)
        if failure:
            self._rest(self._saves)
        elif done:  # A prefix is useless without its start, so that should be evicted last.
            self._saves.call(look_up, timeout)
        return JobResult(moved_bytes=done * self._unit_bytes, failure=failure)


def _keys(job: LoadPages | SavePages, units: list[Unit]) -> list[str]:
    return [key_of(job.fingerprint, job.hashes[unit.logical_page], unit.head) for unit in units]
