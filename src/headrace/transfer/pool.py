"""One rank's loads from the pool and saves to it, and the format of what is stored."""

import math
import struct
import threading
from concurrent.futures import Future
from contextlib import suppress
from hashlib import sha256
from typing import Protocol

import numpy as np
from xxhash import xxh3_128_digest

from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import ShardMap, Unit
from headrace.transfer.copy_queue import CopyQueue, Gate
from headrace.transfer.fingerprint import FORMAT_VERSION
from headrace.transfer.jobs import JobResult, LoadPages, SavePages

# Follows a unit's bytes: a mark, the version, their length, their checksum, and the key.
TRAILER = struct.Struct("<4sIQ16s32s")
_REST_S = 1.0  # between probes of a pool that has failed
_SAVE_PATIENCE = 10  # Nobody waits for a save, so it gets this many of a load's timeouts.


class Store(Protocol):
    """A pool's back end. Any call may block, or raise an OSError."""

    def register(self, staging: np.ndarray) -> None:
        """Its rows will be passed to `get` and `put`."""

    def holds(self, keys: list[str]) -> list[bool]:
        """Also marks them as used, the first most recently."""

    def get(self, keys: list[str], rows: np.ndarray) -> list[int | None]:
        """Each value's size, or None if it is missing."""

    def put(self, keys: list[str], rows: np.ndarray) -> None: ...

    def discard(self, key: str) -> None: ...


def _key(job: LoadPages | SavePages, unit: Unit) -> str:
    return sha256(job.fingerprint + job.hashes[unit.logical_page] + unit.head.to_bytes(4, "little")).hexdigest()


def _trailer(key: str, payload: np.ndarray) -> bytes:
    return TRAILER.pack(b"HRKV", FORMAT_VERSION, len(payload), xxh3_128_digest(payload.data), bytes.fromhex(key))


class Pool:
    def __init__(self, store: Store, cache: CacheBytes, shard_map: ShardMap, timeout: float) -> None:
        self._store, self._shard_map, self._timeout, self._size = store, shard_map, timeout, cache.unit_bytes
        self._loads, self._saves = (CopyQueue(cache, self._size + TRAILER.size, store.register) for _ in range(2))
        self._resting: set[CopyQueue] = set()
        self._closed = threading.Event()

    def submit(self, job: LoadPages | SavePages) -> Future[JobResult]:
        lane = self._loads if isinstance(job, LoadPages) else self._saves
        return lane.jobs.submit(self._guarded, lane, job)

    def close(self) -> None:
        self._closed.set()
        self._loads.close()
        self._saves.close()

    def _guarded(self, lane: CopyQueue, job: LoadPages | SavePages) -> JobResult:
        """After a failure, jobs end at once until the pool answers again: only one request waits out a timeout."""
        if lane in self._resting:
            return JobResult()
        try:
            return self._load(job) if isinstance(job, LoadPages) else self._save(job)
        except OSError as error:
            self._rest(lane)
            return JobResult(failure=str(error))

    def _rest(self, lane: CopyQueue) -> None:
        def probe() -> None:
            while lane in self._resting and not self._closed.wait(_REST_S):
                with suppress(OSError):
                    self._store.holds(["probe"])
                    self._resting.discard(lane)

        self._resting.add(lane)
        threading.Thread(target=probe, name="kv probe", daemon=True).start()

    def _load(self, job: LoadPages) -> JobResult:
        units = self._shard_map.units(job.pages, job.first)
        keys, damaged = [_key(job, unit) for unit in units], []
        held = [*self._loads.call(lambda: self._store.holds(keys), self._timeout), False].index(False)

        def fetch(batch: slice, rows: np.ndarray, gate: Gate) -> int:
            sound = []
            for key, row, size in zip(keys[batch], rows, self._store.get(keys[batch], rows)):
                sound.append(size == len(row) and row[self._size :].tobytes() == _trailer(key, row[: self._size]))
                if size is not None and not sound[-1]:
                    damaged.append(key)
                    self._store.discard(key)  # or else no save would replace it
            good = [*sound, False].index(False)
            gate.write(units[batch][:good], rows)
            return good

        per_unit = job.seconds_per_page * self._shard_map.config.context_size / len(self._shard_map.heads)
        done, failure = self._loads.move(held, fetch, self._timeout, per_unit)
        if failure:
            self._rest(self._loads)
        end = units[done].logical_page if done < len(units) else len(job.pages)
        return JobResult(end, done * self._size, failure or (f"the value {damaged[0]} is damaged" if damaged else None))

    def _save(self, job: SavePages) -> JobResult:
        units, timeout = (
            list(filter(self._shard_map.has_turn, self._shard_map.units(job.pages))),
            _SAVE_PATIENCE * self._timeout,
        )
        all_keys = [_key(job, unit) for unit in units]
        held = self._saves.call(lambda: self._store.holds(all_keys), timeout)
        units = [unit for unit, there in zip(units, held) if not there]
        keys = [key for key, there in zip(all_keys, held) if not there]

        def put(batch: slice, rows: np.ndarray, gate: Gate) -> int:
            gate.read(units[batch], rows)
            for key, row in zip(keys[batch], rows):
                row[self._size :] = np.frombuffer(_trailer(key, row[: self._size]), np.uint8)
            self._store.put(keys[batch], rows)
            return len(rows)

        done, failure = self._saves.move(len(units), put, timeout, math.inf)
        if failure:
            self._rest(self._saves)
        elif done:  # A prefix is useless without its start, so that should be evicted last.
            self._saves.call(lambda: self._store.holds(all_keys), timeout)
        return JobResult(moved_bytes=done * self._size, failure=failure)
