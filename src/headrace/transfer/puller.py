"""One decode rank's reads from the prefill ranks that hold its heads and pages, however they are sharded."""

import time
from collections import defaultdict
from concurrent.futures import Future
from itertools import product
from typing import NamedTuple

from torch import Tensor

from headrace.backends.copies import gpu_index
from headrace.cache_groups import Group
from headrace.kv_cache.shard_map import ShardMap
from headrace.messages import Tail
from headrace.transfer.copy_queue import CopyQueue, Gate, Moved, batches_at_once, buffer_bytes
from headrace.transfer.groups import GroupShard, any_cache, spans_of
from headrace.transfer.jobs import JobResult, Offer, PullPages
from headrace.transfer.staging import PullStaging
from headrace.transfer.transports import Transport


class _Location(NamedTuple):
    """Where a prefill instance keeps a unit."""

    rank: int
    address: int


class Puller:
    def __init__(self, *, transport: Transport, groups: dict[Group, GroupShard], timeout: float) -> None:
        self._transport = transport
        self._groups = groups
        self._timeout = timeout
        cache = any_cache(groups)
        size = buffer_bytes(shard.cache.unit_bytes for shard in groups.values())
        staging = PullStaging(transport, cache, buffers=batches_at_once(cache.gpu), size=size)
        self._queue = CopyQueue(gpu=cache.gpu, new_buffer=staging.new_buffer)
        self._failed_peer = ""
        self._failed_at = 0.0

    def submit(self, job: PullPages) -> Future[JobResult]:
        return self._queue.jobs.submit(self._pull, job, queued_at=time.monotonic())

    def close(self) -> None:
        self._queue.close()

    def _pull(self, job: PullPages, queued_at: float) -> JobResult:
        peer = job.offer.endpoints[0].name
        if peer == self._failed_peer and queued_at < self._failed_at:
            return JobResult(failure="the pull before this one, from the same peer, has just failed")
        moved_bytes = 0
        for span in spans_of(self._groups, job.pages, first=job.first, tails=job.tails):
            moved = self._pull_span(span, job.offer)
            moved_bytes += moved.units * self._groups[span.group].cache.unit_bytes
            if moved.failure:
                self._failed_peer = peer
                self._failed_at = time.monotonic()
                return JobResult(moved_bytes=moved_bytes, failure=moved.failure)
        return JobResult(end=len(job.pages), moved_bytes=moved_bytes)

    def _pull_span(self, span: Tail, offer: Offer) -> Moved:
        cache, shard_map = self._groups[span.group]
        units = shard_map.units(span.pages, span.first)
        locations = self._locate(span, offer)
        if any((unit.logical_page, unit.head) not in locations for unit in units):
            return Moved(0, f"the prefill instance lacks pages of the {span.group} group")

        def pull_batch(batch: slice, rows: Tensor, gate: Gate) -> int:
            local = defaultdict(list)  # addresses, by the rank to read from
            remote = defaultdict(list)
            for row, unit in enumerate(units[batch]):
                rank, address = locations[unit.logical_page, unit.head]
                local[rank].append(rows.data_ptr() + row * cache.unit_bytes)
                remote[rank].append(address)
            gpu = gpu_index(rows.device)
            for rank in local:
                self._transport.read(offer.endpoints[rank], local[rank], remote[rank], cache.unit_bytes, gpu)
            gate.write(units[batch], rows)
            return len(rows)

        return self._queue.move(cache, len(units), pull_batch, timeout=self._timeout)

    def _locate(self, wanted: Tail, offer: Offer) -> dict[tuple[int, int], _Location]:
        """Find the offered units of the wanted pages' group, by their logical page and head."""
        group = wanted.group
        cache, shard_map = self._groups[group]
        offered = spans_of([group], offer.pages, first=wanted.first, tails=offer.tails)
        locations = {}
        for (rank, endpoint), span in product(enumerate(offer.endpoints), offered):
            theirs = ShardMap(offer.parallel_config, shard_map.kv_heads, rank)
            for unit in filter(theirs.has_turn, theirs.units(span.pages, span.first)):
                address = endpoint.address_of(group) + unit.row * cache.unit_bytes
                locations[unit.logical_page, unit.head] = _Location(rank, address)
        return locations
