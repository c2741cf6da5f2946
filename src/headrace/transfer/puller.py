"""One decode rank's reads from the prefill ranks that hold its heads and pages, however they are sharded."""

import time
from collections import defaultdict
from concurrent.futures import Future
from typing import NamedTuple

from torch import Tensor

from headrace.backends.copies import gpu_index
from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import ShardMap
from headrace.transfer.copy_queue import CopyQueue, Gate, batches_at_once, units_in_a_batch
from headrace.transfer.jobs import JobResult, PullPages
from headrace.transfer.staging import PullStaging
from headrace.transfer.transports import Transport


class _Location(NamedTuple):
    """Where a prefill instance keeps a unit."""

    rank: int
    address: int


class Puller:
    def __init__(self, *, transport: Transport, cache: CacheBytes, shard_map: ShardMap, timeout: float) -> None:
        self._transport = transport
        self._shard_map = shard_map
        self._timeout = timeout
        self._unit_bytes = cache.unit_bytes
        batch_units = units_in_a_batch(cache.unit_bytes)
        staging = PullStaging(transport, cache, buffers=batches_at_once(cache), rows=batch_units)
        self._queue = CopyQueue(cache, batch_units=batch_units, new_buffer=staging.new_buffer)
        self._failed_peer = ""
        self._failed_at = 0.0

    def submit(self, job: PullPages) -> Future[JobResult]:
        return self._queue.jobs.submit(self._pull, job, queued_at=time.monotonic())

    def close(self) -> None:
        self._queue.close()

    def _pull(self, job: PullPages, queued_at: float) -> JobResult:
        endpoints = job.offer.endpoints
        peer = endpoints[0].name
        if peer == self._failed_peer and queued_at < self._failed_at:
            return JobResult(failure="the pull before this one, from the same peer, has just failed")
        units = self._shard_map.units(job.pages, job.first)
        locations = self._locate(job)

        def pull_batch(batch: slice, rows: Tensor, gate: Gate) -> int:
            local = defaultdict(list)  # addresses, by the rank to read from
            remote = defaultdict(list)
            for row, unit in enumerate(units[batch]):
                rank, address = locations[unit.logical_page, unit.head]
                local[rank].append(rows.data_ptr() + row * self._unit_bytes)
                remote[rank].append(address)
            gpu = gpu_index(rows.device)
            for rank in local:
                self._transport.read(endpoints[rank], local[rank], remote[rank], self._unit_bytes, gpu)
            gate.write(units[batch], rows)
            return len(rows)

        done, failure = self._queue.move(len(units), pull_batch, timeout=self._timeout)
        moved_bytes = done * self._unit_bytes
        if failure:
            self._failed_peer = peer
            self._failed_at = time.monotonic()
            return JobResult(moved_bytes=moved_bytes, failure=failure)
        return JobResult(end=len(job.pages), moved_bytes=moved_bytes)

    def _locate(self, job: PullPages) -> dict[tuple[int, int], _Location]:
        """Find each offered unit, by its logical page and head."""
        offer = job.offer
        locations = {}
        for rank, endpoint in enumerate(offer.endpoints):
            theirs = ShardMap(offer.parallel_config, self._shard_map.kv_heads, rank)
            for unit in filter(theirs.has_turn, theirs.units(offer.pages, job.first)):
                address = endpoint.address + unit.row * self._unit_bytes
                locations[unit.logical_page, unit.head] = _Location(rank, address)
        return locations
