"""One decode rank's reads from the prefill ranks that hold its heads and pages, whatever their layout."""

import math
import time
from collections import defaultdict
from concurrent.futures import Future

import numpy as np

from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import ShardMap
from headrace.transfer.copy_queue import CopyQueue, Gate
from headrace.transfer.jobs import JobResult, PullPages
from headrace.transfer.transports import Transport


class Puller:
    def __init__(self, transport: Transport, cache: CacheBytes, shard_map: ShardMap, timeout: float) -> None:
        self._transport, self._shard_map, self._timeout, self._size = transport, shard_map, timeout, cache.unit_bytes
        self._lane = CopyQueue(cache, self._size, lambda rows: transport.register(rows.ctypes.data, rows.nbytes, None))
        self._failed: tuple[str, float] = "", 0.0

    def submit(self, job: PullPages) -> Future[JobResult]:
        return self._lane.jobs.submit(self._pull, job, time.monotonic())

    def close(self) -> None:
        self._lane.close()

    def _pull(self, job: PullPages, queued_at: float) -> JobResult:
        offer, units = job.offer, self._shard_map.units(job.pages, job.first)
        if self._failed[0] == offer.endpoints[0].name and queued_at < self._failed[1]:
            return JobResult(failure="the pull before this one, from the same peer, has just failed")
        sources = {}  # (column, head) -> the prefill rank to read, and the address there
        for rank, endpoint in enumerate(offer.endpoints):
            theirs = ShardMap(offer.layout, self._shard_map.kv_heads, rank)
            for unit in filter(theirs.has_turn, theirs.units(offer.pages, job.first)):
                sources[unit.logical_page, unit.head] = rank, endpoint.address + unit.row * self._size

        def fetch(batch: slice, rows: np.ndarray, gate: Gate) -> int:
            reads = defaultdict(list)
            for unit, row in zip(units[batch], rows):
                rank, address = sources[unit.logical_page, unit.head]
                reads[rank].append((row.ctypes.data, address))
            for rank, pairs in reads.items():
                local, remote = map(list, zip(*pairs))
                self._transport.read(offer.endpoints[rank], local, remote, self._size)
            gate.write(units[batch], rows)
            return len(rows)

        done, failure = self._lane.move(len(units), fetch, self._timeout, math.inf)
        if failure:
            self._failed = offer.endpoints[0].name, time.monotonic()
        return JobResult(0 if failure else len(job.pages), done * self._size, failure)
