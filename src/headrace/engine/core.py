"""The overlapped loop: launch step n+1, then read step n."""

import logging
import socket
import time
from collections import deque
from contextlib import ExitStack, closing
from functools import partial

from headrace.checkpoint import Checkpoint
from headrace.engine.grammars import Grammars
from headrace.engine.rank_group import RankGroup
from headrace.engine.ranks import LocalRank, Ranks, Wait
from headrace.engine.wakeup import Wakeup
from headrace.errors import UserError
from headrace.messages import Plan, Request, SchedulerStats, Update
from headrace.parallel_config import ParallelConfig
from headrace.scheduler import Replicas, Scheduler
from headrace.transfer.coordinator import Coordinator
from headrace.transfer.fingerprint import Fingerprint

logger = logging.getLogger(__name__)

_WAIT_S = 0.01  # With nothing else to run, a step waits up to this long for a grammar or a copy.
_TIMED_TOKENS = 256  # A step this large shows what computing a prompt costs.


class Engine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, options = checkpoint, checkpoint.options
        self.layout = ParallelConfig.of(options)
        self.layout.check(checkpoint.config, options.nnodes)
        if self.layout.world_size > 1 and options.load_format != "dummy":
            checkpoint.weight_files()  # One download, before the ranks each look for the files.
        fingerprint = Fingerprint(checkpoint) if options.kv_pool or options.kv_role else None
        with ExitStack() as resources:
            self._wakeup = resources.enter_context(closing(Wakeup()))
            alone = self.layout.world_size == 1
            self.ranks: Ranks = LocalRank(checkpoint) if alone else RankGroup(options, self._wakeup.set)
            resources.callback(self.ranks.close)
            capacity = self.ranks.capacity
            self.num_pages = capacity.num_pages * self.layout.context_size  # in each replica
            self.max_model_len = self._context_limit()
            self.transfers = None
            if fingerprint:
                identity = fingerprint.finish(capacity.page_format)
                self.transfers = Coordinator(options, identity, self.ranks.run_job, self._wakeup.set)
                resources.callback(self.transfers.close)
            self._resources = resources.pop_all()
        # A CPU has finished a step when its launch returns, so running ahead would only delay the result.
        self.max_in_flight = capacity.steps_in_flight
        self._in_flight: deque[tuple[Wait, int, float]] = deque()  # with its tokens, and when it was launched
        self._completed_at = 0.0
        self.replicas = self._new_replicas()
        self._grammars = Grammars(checkpoint)

    @property
    def handoff_address(self) -> tuple[str, int] | None:
        return self.transfers.address if self.transfers else None

    @property
    def has_work(self) -> bool:
        return self.replicas.has_work or bool(self._grammars.compiling)

    @property
    def stats(self) -> SchedulerStats:
        load = self.replicas.stats
        load.waiting += len(self._grammars.compiling)
        if self.transfers:
            load.transfers = dict(self.transfers.counters)
        return load

    def describe(self) -> str:
        ranks = f" ({self.layout})" if self.layout.world_size > 1 else ""
        tokens = self.num_pages * self.checkpoint.options.block_size * self.layout.dp
        sizes = f"a cache of {tokens:,} tokens, a context of {self.max_model_len:,}"
        options, parts = self.checkpoint.options, [self.ranks.capacity.description + ranks, sizes]
        if options.kv_pool:
            parts.append(f"a KV pool at {options.kv_pool}")
        if options.kv_role:
            parts.append(f"{options.kv_role} over {options.kv_transport}")
        return ", ".join(parts)

    def add(self, request: Request) -> None:
        if self.transfers:
            self.transfers.expect(request)
        if request.grammar:
            self._grammars.compile(request, request.grammar)  # It joins the queue once that is done.
        else:
            self.replicas.add(request)

    def abort(self, request_id: int) -> None:
        """Stop a sequence. It yields no further update; an unknown or finished id is ignored."""
        self.replicas.abort(request_id)
        self._grammars.forget(request_id)
        if self.transfers:
            self.transfers.forget(request_id)
            self._exchange_orders()

    def step(self) -> list[Update]:
        self.ranks.check()
        if self._grammars.compiling:
            for request in self._grammars.take_compiled(0 if self.replicas.has_work else _WAIT_S):
                self.replicas.add(request)
        updates: list[Update] = []
        while not updates and len(self._in_flight) < self.max_in_flight and (plans := self._plan()):
            launched_at, launch_sampling = time.monotonic(), self.ranks.launch_forward(plans)
            masked = {replica: plan.masked for replica, plan in plans.items() if plan.masked}
            # A mask depends on the token before it, so the host reads that while the forward pass runs.
            while masked and self._in_flight:
                updates += self._complete()
            masks = {replica: bits for replica, rows in masked.items() if (bits := self._grammars.masks(rows))}
            self._in_flight.append(
                (launch_sampling(masks), max(plan.num_tokens for plan in plans.values()), launched_at)
            )
        if not self._in_flight and self.replicas.has_work:
            self._wakeup.wait(_WAIT_S)
        return self._complete() if self._in_flight and not updates else updates

    def idle(self, connection: socket.socket) -> None:
        """Sleep until there is something to read, or until another thread has news for `step`."""
        self._wakeup.wait(None, connection)

    def reset(self) -> None:
        """Forget every sequence and cached prefix: the way back from a step that was cut short."""
        self._in_flight.clear()
        if self.transfers:  # The new schedulers would hand out pages that a copy is still using.
            self.transfers.wait_for_jobs()
        self.replicas, self._grammars = self._new_replicas(), Grammars(self.checkpoint)

    def close(self) -> None:
        """Finish the saves to the pool, and free the device."""
        with self._resources:
            self._exchange_orders()

    def _context_limit(self) -> int:
        options, wanted = self.checkpoint.options, self.ranks.capacity.max_len
        if (tokens := self.num_pages * options.block_size) < wanted:
            problem = (
                f"the cache holds {tokens} tokens, fewer than the context of {wanted}; "
                "gpu_memory_utilization and num_gpu_blocks_override set its size"
            )
            if options.max_model_len:
                raise UserError(f"max_model_len is too large: {problem}")
            logger.warning("The context limit is %d: %s", tokens, problem)
        return min(tokens, wanted)

    def _new_replicas(self) -> Replicas:
        options, capacity = self.checkpoint.options, self.ranks.capacity
        new_scheduler = partial(
            Scheduler,
            num_pages=capacity.num_pages,
            page_size=options.block_size,
            max_seqs=capacity.max_seqs,
            max_tokens=capacity.max_tokens,
            prefix_caching=options.enable_prefix_caching,
            context_ranks=self.layout.context_size,
            pooled=bool(options.kv_pool),
            speculation=options.speculative_config,
        )
        return Replicas([new_scheduler() for _ in range(self.layout.dp)])

    def _plan(self) -> dict[int, Plan]:
        self._exchange_orders()
        plans = self.replicas.plan()
        self._exchange_orders()  # Copies start now, and run beside this step.
        return plans

    def _complete(self) -> list[Update]:
        wait, tokens, launched_at = self._in_flight.popleft()
        updates = self.replicas.complete(wait())
        self._grammars.follow(updates)
        if self.transfers:
            began_at, self._completed_at = max(launched_at, self._completed_at), time.monotonic()
            if tokens >= _TIMED_TOKENS:
                self.transfers.seconds_per_token = (self._completed_at - began_at) / tokens
            self._exchange_orders()  # A lease must exist before the response that names it.
        return updates

    def _exchange_orders(self) -> None:
        if self.transfers:
            self.transfers.poll(self.replicas.schedulers)
