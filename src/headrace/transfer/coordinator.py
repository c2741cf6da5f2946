"""The engine's side of the pool and the handoff: turns the schedulers' orders into jobs, and reports back.

The work runs on an event loop of its own. Schedulers are touched only from the engine's thread, in `poll`.
"""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from headrace.config import EngineConfig
from headrace.messages import Fetch, Hold, Request, Save, Source
from headrace.parallel_config import ParallelConfig
from headrace.scheduler import Scheduler
from headrace.transfer.jobs import Describe, Job, JobResult, LoadPages, Offer, PullPages, SavePages
from headrace.transfer.leases import Claim, Consumer, Peers, Producer, prompt_digest

logger = logging.getLogger(__name__)

_POOL_COUNTERS = "hit_tokens", "loaded_bytes", "saved_bytes", "load_seconds", "save_seconds", "failures"
_HANDOFF_COUNTERS = "received_tokens", "received_bytes", "seconds", "failures"
_QUIET_S = 10  # between two warnings of one kind


def _wait_for(jobs: set[Future]) -> None:
    wait(list(jobs))


class Coordinator:
    def __init__(
        self,
        options: EngineConfig,
        fingerprint: bytes,
        run_job: Callable[[int, Job], list[Future[JobResult]]],
        wake: Callable[[], None],
    ) -> None:
        self._options, self._layout, self._fingerprint = options, ParallelConfig.of(options), fingerprint
        self._run_job, self._wake = run_job, wake
        self.counters = dict.fromkeys([f"pool_{name}" for name in _POOL_COUNTERS if options.kv_pool], 0.0)
        self.counters |= {f"handoff_{name}": 0.0 for name in _HANDOFF_COUNTERS if options.kv_role == "kv_consumer"}
        self.seconds_per_token = math.inf  # what computing a prompt costs, once the engine has measured it
        self._finished: deque[Callable[[], None]] = deque()
        self._running: set[Future] = set()
        self._lessees: dict[int, Consumer] = {}
        self._warned: dict[str, float] = {}
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="kv coordinator", daemon=True).start()
        # A script that never closes its engine keeps its saves too. `atexit` runs after thread pools have stopped.
        threading._register_atexit(partial(_wait_for, self._running))  # type: ignore[attr-defined]
        self.address: tuple[str, int] | None = None
        if options.kv_role == "kv_producer":
            self._lessor = Producer(
                fingerprint, options.kv_transport, Peers(options.kv_peers), options.kv_lease_seconds
            )
            self.address = self._start(self._lessor.listen(options.kv_host)).result()
            described = [[job.result().endpoint for job in run_job(r, Describe())] for r in range(self._layout.dp)]
            self._endpoints = [[endpoint for endpoint in replica if endpoint] for replica in described]

    def expect(self, request: Request) -> None:
        """Claim the request's lease now, so that it is renewed while the request waits."""
        if source := request.source:
            self._loop.call_soon_threadsafe(self._claim, request.id, source, prompt_digest(request))

    def forget(self, request_id: int) -> None:
        if self._options.kv_role == "kv_consumer":
            self._loop.call_soon_threadsafe(self._hang_up, request_id)

    def decline(self, source: Source) -> None:
        """Free the pages of a request that will not run: a claim for no prompt is refused, and ends the lease."""
        self._loop.call_soon_threadsafe(lambda: self._lessee(source, b"").close())

    def poll(self, schedulers: list[Scheduler]) -> None:
        while self._finished:
            self._finished.popleft()()
        for replica, scheduler in enumerate(schedulers):
            for order in scheduler.take_orders():
                if isinstance(order, Fetch):
                    self._start(self._fetch(replica, scheduler, order))
                elif isinstance(order, Save):
                    self._start(self._save(replica, scheduler, order))
                else:
                    self._hold(replica, scheduler, order)

    def reset(self) -> None:
        self.wait_for_jobs()
        self._finished.clear()

    def wait_for_jobs(self) -> None:
        """Every job has a deadline, so this returns."""
        _wait_for(self._running)

    def close(self) -> None:
        async def stop() -> None:
            if self.address:
                self._lessor.close()
            for request_id in list(self._lessees):
                self._hang_up(request_id)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        self.wait_for_jobs()
        self._start(stop()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        return future

    def _report(self, to_scheduler: Callable[..., None], *arguments: object) -> None:
        self._finished.append(partial(to_scheduler, *arguments))
        self._wake()

    def _lessee(self, source: Source, prompt: bytes) -> Consumer:
        claim = Claim(source.lease, self._fingerprint, self._options.kv_transport, prompt)
        return Consumer(source, claim, self._options.kv_handoff_timeout)

    def _claim(self, request_id: int, source: Source, prompt: bytes) -> None:
        self._lessees[request_id] = self._lessee(source, prompt)

    def _hang_up(self, request_id: int) -> None:
        if lessee := self._lessees.pop(request_id, None):
            lessee.close()

    def _hold(self, replica: int, scheduler: Scheduler, order: Hold) -> None:
        offer = Offer(self._layout, self._endpoints[replica], order.pages)
        free = partial(self._report, scheduler.unpin, order)
        self._loop.call_soon_threadsafe(self._lessor.hold, order.request, offer, free)

    async def _fetch(self, replica: int, scheduler: Scheduler, order: Fetch) -> None:
        size, tokens, from_pool = self._options.block_size, 0, False
        try:
            if lessee := self._lessees.pop(order.request, None):
                tokens = await self._pull(replica, order, lessee)
            if not tokens and self._options.kv_pool and order.first < len(order.hashes):
                pages, pace = order.pages[: len(order.hashes)], self.seconds_per_token * size
                job = LoadPages(self._fingerprint, order.hashes, pages, order.first, pace)
                end = await self._run(replica, job, "pool_loaded_bytes", "pool_load_seconds", "pool_failures")
                tokens, from_pool = max(end, order.first) * size, True
                self.counters["pool_hit_tokens"] += tokens - order.first * size
        finally:
            self._report(scheduler.fetched, order.request, tokens, from_pool)

    async def _pull(self, replica: int, order: Fetch, lessee: Consumer) -> int:
        size = self._options.block_size
        try:
            if order.first * size >= order.tokens:
                return 0
            job = PullPages(await lessee.offer(), order.pages[: -(-order.tokens // size)], order.first)
            end = await self._run(replica, job, "handoff_received_bytes", "handoff_seconds", "handoff_failures")
            if end < len(job.pages):
                return 0
            await lessee.release()
        except OSError as error:
            self._fail("handoff_failures", str(error) or "the prefill instance did not answer in time")
            return 0
        finally:
            lessee.close()
        self.counters["handoff_received_tokens"] += order.tokens - order.first * size
        return order.tokens

    async def _save(self, replica: int, scheduler: Scheduler, order: Save) -> None:
        try:
            job = SavePages(self._fingerprint, order.hashes, order.pages)
            await self._run(replica, job, "pool_saved_bytes", "pool_save_seconds", "pool_failures")
        finally:
            self._report(scheduler.unpin, order)

    async def _run(self, replica: int, job: Job, moved_bytes: str, seconds: str, failures: str) -> int:
        """Count a job under these names. Returns the column up to which every rank has its part."""
        started = time.monotonic()
        outcomes = await asyncio.gather(*map(asyncio.wrap_future, self._run_job(replica, job)), return_exceptions=True)
        results = [JobResult(failure=repr(each)) if isinstance(each, BaseException) else each for each in outcomes]
        self.counters[seconds] += time.monotonic() - started
        self.counters[moved_bytes] += sum(result.moved_bytes for result in results)
        if causes := [result.failure for result in results if result.failure]:
            self._fail(failures, causes[0])
        return min(result.end for result in results)

    def _fail(self, counter: str, cause: str) -> None:
        self.counters[counter] += 1
        if time.monotonic() > self._warned.get(counter, -math.inf) + _QUIET_S:
            self._warned[counter] = time.monotonic()
            logger.warning("KV %s: %s. Any tokens that it lacks are computed.", counter.partition("_")[0], cause)
