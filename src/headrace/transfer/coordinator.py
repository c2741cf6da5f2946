"""The engine's side of the pool and the handoff: turns the schedulers' orders into jobs, and reports back.

vLLM calls this the connector's scheduler side. The work runs on an event loop of its own, and schedulers
are touched only from the engine's thread, in `poll`.
"""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from headrace.cache_groups import pages_to_resume
from headrace.config import EngineConfig
from headrace.messages import Fetch, Hold, Request, Save, Source, Tail
from headrace.parallel_config import ParallelConfig
from headrace.scheduler import Scheduler
from headrace.transfer.jobs import (
    Describe,
    Endpoint,
    FindResumePoint,
    Job,
    JobResult,
    LoadPages,
    Offer,
    PullPages,
    SavePages,
)
from headrace.transfer.leases import ClaimedLease, Consumer, Producer, Terms
from headrace.transfer.loop_thread import LoopThread
from headrace.transfer.peers import Peers

logger = logging.getLogger(__name__)

_QUIET_S = 10  # between two warnings of one kind


class _Counters(NamedTuple):
    """The names under which one kind of job is counted."""

    moved_bytes: str
    seconds: str
    failures: str


_LOADS = _Counters("pool_loaded_bytes", "pool_load_seconds", "pool_failures")
_SAVES = _Counters("pool_saved_bytes", "pool_save_seconds", "pool_failures")
_PULLS = _Counters("handoff_received_bytes", "handoff_seconds", "handoff_failures")


class _Found(NamedTuple):
    """What the ranks agree that the pool holds, in logical pages."""

    end: int  # the latest point at which every group can resume
    shared_end: int = 0  # of the full pages, if that is known
    seconds_used: float = 0.0  # of the pool's timeout


class Coordinator:
    def __init__(
        self,
        *,
        options: EngineConfig,
        fingerprint: bytes,
        window: int,
        run_job: Callable[[int, Job], list[Future[JobResult]]],
        wake: Callable[[], None],
    ) -> None:
        self.seconds_per_token: float | None = None  # of computing a prompt; the engine measures it
        self.address: tuple[str, int] | None = None  # of a prefill instance's side channel
        self.counters: dict[str, float] = {}
        self._options = options
        self._parallel_config = ParallelConfig.of(options)
        self.fingerprint = fingerprint  # The engine changes it with the weights, while no job runs.
        self._window = window
        self._run_job = run_job
        self._wake = wake
        self._for_schedulers: deque[Callable[[], None]] = deque()
        self._warned_at: dict[str, float] = {}
        self._loop = LoopThread("kv coordinator")
        self._producer: Producer | None = None
        self._consumer: Consumer | None = None
        terms = Terms(fingerprint, options.kv_transport)
        if options.kv_pool:
            self.counters |= dict.fromkeys(["pool_hit_tokens", *_LOADS, *_SAVES], 0.0)
        if options.is_kv_consumer:
            self.counters |= dict.fromkeys(["handoff_received_tokens", *_PULLS], 0.0)
            self._consumer = Consumer(terms, options.kv_handoff_timeout)
        if options.is_kv_producer:
            self._producer = Producer(terms, Peers(options.kv_peers), options.kv_lease_seconds)
            self.address = self._loop.run(self._producer.listen(options.kv_host))
            self._endpoints = [self._endpoints_of(replica) for replica in range(self._parallel_config.dp)]

    def expect(self, request: Request) -> None:
        """Claim the request's lease now, so that it is renewed while the request waits."""
        if self._consumer and request.source:
            self._loop.call(self._consumer.claim, request, request.source)

    def forget(self, request_id: int) -> None:
        """End an aborted request's lease, on either side."""
        for side in self._sides():
            self._loop.call(side.forget, request_id)

    def decline(self, source: Source) -> None:
        """Free a prefill instance's pages, for a request that will not run."""
        if self._consumer:
            self._loop.call(self._consumer.decline, source)

    def poll(self, schedulers: list[Scheduler]) -> None:
        """Tell the schedulers what has ended, and start what they have ordered."""
        while self._for_schedulers:
            self._for_schedulers.popleft()()
        for replica, scheduler in enumerate(schedulers):
            for order in scheduler.take_orders():
                match order:
                    case Fetch():
                        self._loop.start_task(self._fetch, replica, scheduler, order)
                    case Save():
                        self._loop.start_task(self._save, replica, scheduler, order)
                    case Hold():
                        self._hold(replica, scheduler, order)

    def wait_for_jobs(self) -> None:
        """Every job has a deadline, so this returns."""
        self._loop.wait_for_tasks()

    def reset(self) -> None:
        """Wait until no copy touches a page, and tell the old schedulers no more."""
        self.wait_for_jobs()
        self._for_schedulers.clear()

    def close(self) -> None:
        self.wait_for_jobs()
        for side in self._sides():
            self._loop.call(side.close)
        self._loop.close()

    def _sides(self) -> list[Producer | Consumer]:
        """The sides of a handoff that this instance takes, which may be both."""
        return [side for side in (self._producer, self._consumer) if side]

    def _endpoints_of(self, replica: int) -> list[Endpoint]:
        results = [future.result() for future in self._run_job(replica, Describe())]
        return [result.endpoint for result in results if result.endpoint]

    def _tell_scheduler(self, method: Callable[..., None], *arguments: object, **keywords: object) -> None:
        self._for_schedulers.append(partial(method, *arguments, **keywords))
        self._wake()

    def _hold(self, replica: int, scheduler: Scheduler, order: Hold) -> None:
        assert self._producer
        offer = Offer(self._parallel_config, self._endpoints[replica], order.pages, order.tails)
        free = partial(self._tell_scheduler, scheduler.unpin, order)
        self._loop.call(self._producer.hold, order.request, offer, free)

    async def _fetch(self, replica: int, scheduler: Scheduler, order: Fetch) -> None:
        tokens = 0
        shared_tokens = 0
        from_pool = False
        try:
            if self._consumer and (lease := self._consumer.take(order.request)):
                tokens = await self._pull(replica, order, lease)
            if not tokens and self._options.kv_pool and order.first < len(order.hashes):
                found = await self._find(replica, order)
                shared_tokens = found.shared_end * self._options.block_size
                tokens = await self._load(replica, order, found)
                from_pool = True
        finally:
            self._tell_scheduler(scheduler.fetched, order.request, tokens, from_pool, shared_tokens=shared_tokens)

    async def _pull(self, replica: int, order: Fetch, lease: ClaimedLease) -> int:
        """Fill pages from the prefill instance. Returns the tokens that they then hold, or 0."""
        page_size = self._options.block_size
        missing_tokens = order.tokens - order.first * page_size
        pages = order.pages[: math.ceil(order.tokens / page_size)]
        try:
            if missing_tokens <= 0:
                return 0
            job = PullPages(await lease.offer(), pages, order.first, self._tails_at(order.tokens, order))
            if _common_end(await self._run(replica, job, _PULLS)) < len(pages):
                return 0
            await lease.release()
        except OSError as error:
            self._count_failure(_PULLS, str(error) or "the prefill instance did not answer in time")
            return 0
        finally:
            lease.close()
        self.counters["handoff_received_tokens"] += missing_tokens
        return order.tokens

    async def _find(self, replica: int, order: Fetch) -> _Found:
        """Choose the point to load up to. Without tails any will do, so the load simply goes as far as it can."""
        end = len(order.hashes)
        if not order.tails:
            return _Found(end)
        shared_end = 0
        seconds_used = 0.0
        while True:
            job = FindResumePoint(
                fingerprint=self.fingerprint,
                hashes=order.hashes[:end],
                first=order.first,
                page_size=self._options.block_size,
                window=self._window,
                seconds_used=seconds_used,
            )
            results = await self._run(replica, job, _LOADS)
            end = _common_end(results)
            shared_end = max(shared_end, min(result.shared_end for result in results))
            seconds_used = max(result.seconds_used for result in results)
            # A rank that has named a later point may lack this one, and so is asked again.
            if end <= order.first or all(result.end == end for result in results):
                return _Found(end, shared_end, seconds_used)

    async def _load(self, replica: int, order: Fetch, found: _Found) -> int:
        """Fill pages from the pool. Returns the tokens that they then hold, or 0 if those are no more than before."""
        if found.end <= order.first:
            return 0
        page_size = self._options.block_size
        job = LoadPages(
            fingerprint=self.fingerprint,
            hashes=order.hashes[: found.end],
            pages=order.pages[: found.end],
            first=order.first,
            seconds_per_page=self.seconds_per_token and self.seconds_per_token * page_size,
            tails=self._tails_at(found.end * page_size, order),
            seconds_used=found.seconds_used,
        )
        end = _common_end(await self._run(replica, job, _LOADS))
        if end <= order.first:
            return 0
        self.counters["pool_hit_tokens"] += (end - order.first) * page_size
        return end * page_size

    def _tails_at(self, tokens: int, order: Fetch) -> list[Tail]:
        """What the order's blank pages must hold if it ends with this many tokens."""
        tails = []
        for group, pages in order.tails.items():
            needed = pages_to_resume(group, tokens, page_size=self._options.block_size, window=self._window)
            assert len(needed) <= len(pages), f"a fetch has too few pages of the {group} group"
            tails.append(Tail(group, needed.start, pages[: len(needed)]))
        return tails

    async def _save(self, replica: int, scheduler: Scheduler, order: Save) -> None:
        try:
            await self._run(replica, SavePages(self.fingerprint, order.hashes, order.pages, order.tails), _SAVES)
        finally:
            self._tell_scheduler(scheduler.unpin, order)

    async def _run(self, replica: int, job: Job, names: _Counters) -> list[JobResult]:
        """Run a job on a replica's ranks, and count what it has cost."""
        started_at = time.monotonic()
        results = await asyncio.gather(*map(asyncio.wrap_future, self._run_job(replica, job)))
        self.counters[names.seconds] += time.monotonic() - started_at
        self.counters[names.moved_bytes] += sum(result.moved_bytes for result in results)
        if causes := [result.failure for result in results if result.failure]:
            self._count_failure(names, causes[0])
        return results

    def _count_failure(self, names: _Counters, cause: str) -> None:
        counter = names.failures
        self.counters[counter] += 1
        now = time.monotonic()
        if now > self._warned_at.get(counter, -math.inf) + _QUIET_S:
            self._warned_at[counter] = now
            kind = counter.removesuffix("_failures")
            logger.warning("KV %s: %s. Any tokens that it lacks are computed.", kind, cause)


def _common_end(results: list[JobResult]) -> int:
    """The logical page up to which every rank has its part."""
    return min(result.end for result in results)
