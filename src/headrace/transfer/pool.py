"""One rank's loads from the pool and saves to it."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import takewhile
from operator import attrgetter
from typing import Protocol, TypeVar

import numpy as np
from msgspec import Struct

from headrace.cache_groups import Group
from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import Unit
from headrace.transfer.copy_queue import CopyQueue, Gate, Pace, buffer_bytes
from headrace.transfer.groups import GroupShard, any_cache, spans_of
from headrace.transfer.jobs import FindResumePoint, JobResult, LoadPages, SavePages
from headrace.transfer.resume_points import latest_resume_point
from headrace.transfer.stored_format import TRAILER, is_sound, key_of, seal

T = TypeVar("T")

_REST_S = 1.0  # between probes of a pool that has failed
_PROBE_KEY = "0" * 64
_SAVE_PATIENCE = 10  # Nobody waits for a save, so it gets this many of a load's timeouts.
_LEAST_BYTES_PER_S = 2**25  # A load must keep this pace until that of computing has been measured.


class Store(Protocol):
    """A pool's back end. Any call may block, or raise an OSError."""

    def register(self, staging: np.ndarray) -> None:
        """Announce a buffer of which rows will be passed to `get` and `put`."""

    def holds(self, keys: list[str]) -> list[bool]:
        """Look keys up, and mark them as used, the first most recently."""

    def get(self, keys: list[str], rows: np.ndarray) -> list[int | None]:
        """Read a value into each row. Returns each one's size, or None if it is missing."""

    def put(self, keys: list[str], rows: np.ndarray) -> int:
        """Store the rows. Returns how many leading ones there was room for."""

    def discard(self, key: str) -> None: ...


def count_leading(flags: Iterable[bool]) -> int:
    return len(list(takewhile(bool, flags)))


class _Value(Struct, gc=False):
    """A unit of a group, and its key in the pool. A long prompt has tens of thousands, so they are cheap to make."""

    group: Group
    unit: Unit
    key: str


class Pool:
    def __init__(self, *, store: Store, groups: dict[Group, GroupShard], timeout: float) -> None:
        self._store = store
        self._groups = groups
        self._timeout = timeout
        cache = any_cache(groups)
        size = buffer_bytes(shard.cache.unit_bytes + TRAILER.size for shard in groups.values())

        def new_buffer() -> np.ndarray:
            buffer = cache.new_host_staging(1, size)[0].numpy()
            store.register(buffer)
            return buffer

        self._loads = CopyQueue(gpu=cache.gpu, new_buffer=new_buffer, trailer_bytes=TRAILER.size)
        self._saves = CopyQueue(gpu=cache.gpu, new_buffer=new_buffer, trailer_bytes=TRAILER.size)
        self._seconds_saved = 0.0  # of computing, by all loads so far
        self._resting: set[CopyQueue] = set()
        self._closed = threading.Event()

    def submit(self, job: FindResumePoint | LoadPages | SavePages) -> Future[JobResult]:
        if isinstance(job, SavePages):
            return self._submit(self._saves, partial(self._save, job))
        due_at = time.monotonic() + self._timeout - job.seconds_used
        saved_before = self._seconds_saved

        def serve() -> JobResult:
            # Time in the queue counts, but for the computing that the loads ahead have saved:
            # without a pool, this prompt would have waited for that.
            deadline = due_at + self._seconds_saved - saved_before
            if isinstance(job, LoadPages):
                return self._load(job, deadline)
            result = self._look_up(partial(self._find, job), deadline)
            result.seconds_used = self._timeout - (deadline - time.monotonic())
            return result

        return self._submit(self._loads, serve)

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

    def _look_up(self, ask: Callable[[], T], deadline: float) -> T:
        return self._loads.call(ask, min(self._timeout, deadline - time.monotonic()))

    def _find(self, job: FindResumePoint) -> JobResult:
        """Find how far the full pages reach without a gap, and then the latest point up to there that has its tails."""
        end = len(job.hashes)
        shared_end = 0
        if "full" in self._groups:
            held = set(self._held_pages(job, "full", range(job.first, end)))
            end = job.first + count_leading(page in held for page in range(job.first, end))
            if end > job.first:
                shared_end = end
        groups: list[Group] = [group for group in self._groups if group != "full"]
        look_up = partial(self._held_pages, job)
        point = latest_resume_point(job, groups, look_up, end=end)
        return JobResult(end=point, shared_end=shared_end)

    def _held_pages(self, job: FindResumePoint, group: Group, wanted: range) -> list[int]:
        """The logical pages of which the pool has all this rank's heads."""
        own_heads = self._groups[group].shard_map.heads
        pages = list(wanted)
        for heads in (own_heads[:1], own_heads[1:]):  # One head is enough to rule most absent pages out.
            if not heads:
                break
            keys = [key_of(job.fingerprint, job.hashes[page], head, group) for page in pages for head in heads]
            held = np.reshape(self._store.holds(keys), (len(pages), len(heads)))
            pages = [page for page, flags in zip(pages, held.tolist()) if all(flags)]
        return pages

    def _load(self, job: LoadPages, deadline: float) -> JobResult:
        """Load values for as long as they are there, are sound, and come faster than computing would make them."""
        values = self._values(job, job.first)
        if not values:
            return JobResult(end=len(job.pages))
        num_held = len(values)
        if not job.tails:  # With any, the values were looked up as their resume point was found.
            num_held = count_leading(self._look_up(partial(self._store.holds, _keys(values)), deadline))
        seconds_per_byte = self._seconds_per_byte(job, values)
        damaged: list[str] = []
        result = JobResult()
        num_loaded = 0
        for cache, part in self._by_cache(values[:num_held]):
            pace = Pace(
                deadline=deadline + result.moved_bytes * seconds_per_byte,
                seconds_per_unit=cache.unit_bytes * seconds_per_byte,
            )
            load_batch = partial(self._load_batch, part, damaged)
            moved = self._loads.move(cache, len(part), load_batch, timeout=self._timeout, pace=pace)
            num_loaded += moved.units
            result.moved_bytes += moved.units * cache.unit_bytes
            result.failure = moved.failure
            if moved.units < len(part):
                break
        self._seconds_saved += result.moved_bytes * seconds_per_byte
        if result.failure:
            self._rest(self._loads)
        elif damaged:
            result.failure = f"the value {damaged[0]} is damaged"
        if num_loaded == len(values):
            result.end = len(job.pages)
        elif not job.tails:
            result.end = values[num_loaded].unit.logical_page
        return result

    def _seconds_per_byte(self, job: LoadPages, values: list[_Value]) -> float:
        """The time that computing would take for each byte of these values."""
        if job.seconds_per_page is None:
            return 1 / _LEAST_BYTES_PER_S
        num_bytes = sum(self._groups[value.group].cache.unit_bytes for value in values)
        return job.seconds_per_page * (len(job.pages) - job.first) / num_bytes

    def _load_batch(self, values: list[_Value], damaged: list[str], batch: slice, rows: np.ndarray, gate: Gate) -> int:
        """Put a batch's leading sound values in the cache, and count them. Damaged keys are added to the list."""
        keys = _keys(values[batch])
        sound = []
        for key, row, size in zip(keys, rows, self._store.get(keys, rows)):
            sound.append(size == len(row) and is_sound(key, row))
            if size is not None and not sound[-1]:
                damaged.append(key)
                self._store.discard(key)  # or else no save would replace it
        count = count_leading(sound)
        gate.write(_units(values[batch])[:count], rows)
        return count

    def _save(self, job: SavePages) -> JobResult:
        """Store those values that the pool lacks and that no other rank will store."""
        timeout = _SAVE_PATIENCE * self._timeout
        own = [value for value in self._values(job) if self._groups[value.group].shard_map.has_turn(value.unit)]
        look_up = partial(self._store.holds, _keys(own))
        held = self._saves.call(look_up, timeout)
        missing = [value for value, is_held in zip(own, held) if not is_held]
        result = JobResult()
        for cache, part in self._by_cache(missing):
            moved = self._saves.move(cache, len(part), partial(self._save_batch, part), timeout=timeout)
            result.moved_bytes += moved.units * cache.unit_bytes
            result.failure = moved.failure
            if moved.units < len(part):  # The other groups' values would be of no use.
                break
        if result.failure:
            self._rest(self._saves)
        elif result.moved_bytes:  # A prefix is useless without its start, so that should be evicted last.
            self._saves.call(look_up, timeout)
        return result

    def _save_batch(self, values: list[_Value], batch: slice, rows: np.ndarray, gate: Gate) -> int:
        keys = _keys(values[batch])
        gate.read(_units(values[batch]), rows)
        for key, row in zip(keys, rows):
            seal(key, row)
        return self._store.put(keys, rows)

    def _values(self, job: LoadPages | SavePages, first: int = 0) -> list[_Value]:
        """This rank's values of a job, by logical page. So a tail is evicted just before the pages that lead to it."""
        values = {}  # by key, since the tails of nearby points overlap
        for span in spans_of(self._groups, job.pages, first=first, tails=job.tails):
            for unit in self._groups[span.group].shard_map.units(span.pages, span.first):
                key = key_of(job.fingerprint, job.hashes[unit.logical_page], unit.head, span.group)
                values[key] = _Value(span.group, unit, key)
        return sorted(values.values(), key=attrgetter("unit.logical_page"))

    def _by_cache(self, values: list[_Value]) -> Iterator[tuple[CacheBytes, list[_Value]]]:
        """Split values by group. The full group is first, so that a tail is stored after the pages that lead to it."""
        for group in sorted(self._groups, key=lambda group: group != "full"):
            yield self._groups[group].cache, [value for value in values if value.group == group]


def _keys(values: list[_Value]) -> list[str]:
    return [value.key for value in values]


def _units(values: list[_Value]) -> list[Unit]:
    return [value.unit for value in values]
