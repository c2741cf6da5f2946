"""The overlapped loop: launch step n+1, then read step n."""

import logging
import socket
import time
from collections import deque
from contextlib import ExitStack, closing
from typing import NamedTuple

from headrace.cache_groups import describe_sizes
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine.wakeup import Wakeup
from headrace.errors import UserError
from headrace.messages import Masks, Plan, Request, SchedulerStats, Source, Update
from headrace.parallel_config import ParallelConfig
from headrace.scheduler import Replicas, Scheduler
from headrace.structured_output.manager import StructuredOutputManager
from headrace.transfer.coordinator import Coordinator
from headrace.transfer.fingerprint import Fingerprint
from headrace.workers.rank_group import RankGroup
from headrace.workers.ranks import LocalRank, Ranks, RankStep

logger = logging.getLogger(__name__)

_WAIT_S = 0.01  # With nothing else to run, a step waits up to this long for a grammar or a copy.
_TIMED_TOKENS = 256  # A step this large shows what computing a prompt costs.


class _InFlight(NamedTuple):
    step: RankStep
    num_tokens: int  # of its largest plan
    launched_at: float


def context_limit(options: EngineConfig, *, wanted: int, cache_tokens: int) -> int:
    """The context that a replica's cache allows. A default one is lowered to fit, and a given one is refused."""
    if cache_tokens < wanted:
        problem = (
            f"the cache holds {cache_tokens} tokens, fewer than the context of {wanted}; "
            "gpu_memory_utilization and num_gpu_blocks_override set its size"
        )
        if options.max_model_len:
            raise UserError(f"max_model_len is too large: {problem}")
        logger.warning("The context limit is %d: %s", cache_tokens, problem)
    return min(cache_tokens, wanted)


class Engine:
    """Runs requests, one call of `step` at a time. It joins the schedulers to the ranks."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        options = checkpoint.options
        self.checkpoint = checkpoint
        self.parallel_config = ParallelConfig.of(options)
        self.parallel_config.check(checkpoint.config, options.nnodes, max_len=checkpoint.max_len)
        if options.quantization or checkpoint.config.quantization_config:
            from headrace.quantization import choose_format  # It imports PyTorch, which a server's front must not.

            choose_format(checkpoint)  # refuses an unknown one before anything downloads the weights
        fingerprint = None
        if options.kv_pool or options.kv_role:
            fingerprint = Fingerprint(checkpoint)
        with ExitStack() as resources:
            self._wakeup = resources.enter_context(closing(Wakeup()))
            self.ranks = resources.enter_context(closing(self._start_ranks()))
            capacity = self.ranks.capacity
            cache_tokens = capacity.num_pages * self.parallel_config.context_size * options.block_size
            self.max_model_len = context_limit(options, wanted=capacity.max_len, cache_tokens=cache_tokens)
            self.transfers: Coordinator | None = None
            if fingerprint:
                self.transfers = Coordinator(
                    options=options,
                    fingerprint=fingerprint.finish(capacity.page_format),
                    window=capacity.groups.window,
                    run_job=self.ranks.run_job,
                    wake=self._wakeup.set,
                )
                resources.callback(self.transfers.close)
            self._resources = resources.pop_all()
        self.max_in_flight = capacity.steps_in_flight
        self.replicas = self._new_replicas()
        self.grammars = self._resources.enter_context(closing(StructuredOutputManager(checkpoint)))
        self._in_flight: deque[_InFlight] = deque()
        self._completed_at = 0.0

    @property
    def num_pages(self) -> int:
        """A replica's pages in the first group that has memory, which `num_gpu_blocks_override` sets."""
        num_pages, *_ = self.ranks.capacity.group_sizes.values()
        return num_pages * self.parallel_config.context_size

    @property
    def handoff_address(self) -> tuple[str, int] | None:
        """Where a prefill instance's leases are claimed."""
        return self.transfers.address if self.transfers else None

    @property
    def has_work(self) -> bool:
        return self.replicas.has_work or self.grammars.is_awaited

    @property
    def stats(self) -> SchedulerStats:
        stats = self.replicas.stats
        stats.waiting += self.grammars.num_waiting
        if self.transfers:
            stats.transfers = dict(self.transfers.counters)
        return stats

    def describe(self) -> str:
        """One line for the start-up log."""
        options = self.checkpoint.options
        device = self.ranks.capacity.description
        if self.parallel_config.world_size > 1:
            device += f" ({self.parallel_config})"
        cache = describe_sizes(
            self.ranks.capacity.group_sizes,
            page_size=options.block_size,
            ranks=self.parallel_config.context_size * self.parallel_config.dp,
        )
        parts = [device, f"a cache of {cache}", f"a context of {self.max_model_len:,}"]
        if options.kv_pool:
            parts.append(f"a KV pool at {options.kv_pool}")
        if options.kv_role:
            parts.append(f"{options.kv_role} over {options.kv_transport}")
        return ", ".join(parts)

    def add(self, request: Request) -> None:
        if self.transfers:
            self.transfers.expect(request)
        if request.sampling.masked:
            self.grammars.add(request)  # It joins the queue once its first mask is ready.
        else:
            self.replicas.add_request(request)

    def abort(self, request_id: int) -> None:
        """Stop a sequence. It yields no further update; an unknown or finished id is ignored."""
        self.replicas.abort_request(request_id)
        self.grammars.forget(request_id)
        if self.transfers:
            self.transfers.forget(request_id)
            self._poll_transfers()

    def decline(self, source: Source) -> None:
        """Free a prefill instance's pages, for a request that will never be added."""
        if self.transfers:
            self.transfers.decline(source)

    def step(self) -> list[Update]:
        """Launch steps until enough are in flight, and return what the oldest has made."""
        self.ranks.check()
        if refused := self._poll_grammars():
            return refused
        updates: list[Update] = []
        while not updates and len(self._in_flight) < self.max_in_flight and (plans := self._plan()):
            updates = self._launch(plans)
        if self._in_flight:
            return updates or self._complete()
        if self.grammars.is_awaited:
            self.grammars.wait(_WAIT_S)
        elif self.replicas.has_work:
            self._wakeup.wait(_WAIT_S)
        return updates

    def idle(self, connection: socket.socket) -> None:
        """Sleep until there is something to read, or until another thread has news for `step`."""
        self._wakeup.wait(None, connection)

    def reset(self) -> None:
        """Forget every sequence and cached prefix: the way back from a step that was cut short."""
        self.ranks.reset()
        self._in_flight.clear()
        if self.transfers:  # The new schedulers would hand out pages that a copy is still using.
            self.transfers.reset()
        self.replicas = self._new_replicas()
        self.grammars.reset()

    def forget_prefixes(self) -> None:
        """Empty the prefix cache, once every step and copy has ended. No sequence may be unfinished."""
        assert not self.stats.running, "a sequence is running"
        while self._in_flight:  # A sequence can end with its next step already launched.
            self._complete()
        self._poll_transfers()
        self.ranks.reset()
        if self.transfers:
            self.transfers.reset()
        self.replicas = self._new_replicas()

    def close(self) -> None:
        """Finish the saves to the pool, and free the device."""
        with self._resources:
            self._poll_transfers()

    def _start_ranks(self) -> Ranks:
        if self.parallel_config.world_size == 1:
            return LocalRank(self.checkpoint)
        if self.checkpoint.options.load_format != "dummy":
            self.checkpoint.weight_files()  # One download, before each rank looks for the files.
        return RankGroup(self.checkpoint.options, on_end=self._wakeup.set)

    def _new_replicas(self) -> Replicas:
        options = self.checkpoint.options
        capacity = self.ranks.capacity
        schedulers = [
            Scheduler(
                num_pages=capacity.num_pages,
                page_size=options.block_size,
                max_num_seqs=capacity.max_seqs,
                max_num_batched_tokens=capacity.max_tokens,
                prefix_caching=options.enable_prefix_caching,
                context_ranks=self.parallel_config.context_size,
                pooled=bool(options.kv_pool),
                speculation=options.speculative_config,
                groups=capacity.groups,
            )
            for _ in range(self.parallel_config.dp)
        ]
        return Replicas(schedulers)

    def _poll_grammars(self) -> list[Update]:
        """Let the sequences whose masks have come go on. Returns the updates of those that were refused."""
        events = self.grammars.poll()
        for request in events.ready:
            self.replicas.add_request(request)
        for request_id in events.resumed:
            self.replicas.resume(request_id)
        for update in events.failed:
            self.abort(update.id)
        return events.failed

    def _plan(self) -> dict[int, Plan]:
        self._poll_transfers()
        plans = self.replicas.schedule()
        self._poll_transfers()  # Copies start now, and run beside this step.
        return plans

    def _launch(self, plans: dict[int, Plan]) -> list[Update]:
        """Launch a step. Returns the updates of any earlier steps that it had to wait for."""
        launched_at = time.monotonic()
        step = self.ranks.execute(plans)
        updates = []
        masks: dict[int, Masks] = {}
        if any(plan.masked for plan in plans.values()):
            # A mask depends on the token before it, so the host reads that during the forward pass.
            while self._in_flight:
                updates += self._complete()
            masks, late = self.grammars.masks(plans)
            for request_id in late:
                self.replicas.defer(request_id)
        step.sample(masks)
        num_tokens = max(plan.num_tokens for plan in plans.values())
        self._in_flight.append(_InFlight(step, num_tokens, launched_at))
        return updates

    def _complete(self) -> list[Update]:
        step, num_tokens, launched_at = self._in_flight.popleft()
        updates = self.replicas.update_from_output(step.result())
        self.grammars.follow(updates)
        if self.transfers:
            began_at = max(launched_at, self._completed_at)
            self._completed_at = time.monotonic()
            if num_tokens >= _TIMED_TOKENS:
                self.transfers.seconds_per_token = (self._completed_at - began_at) / num_tokens
            self._poll_transfers()  # A lease must exist before the response that names it.
        return updates

    def _poll_transfers(self) -> None:
        if self.transfers:
            self.transfers.poll(self.replicas.schedulers)
