"""The overlapped loop: launch step n+1, then read step n."""

import logging
from collections import deque
from functools import partial

from headrace.checkpoint import Checkpoint
from headrace.engine.grammars import Grammars
from headrace.engine.rank_group import RankGroup
from headrace.engine.ranks import LocalRank, Ranks, Wait
from headrace.layout import Layout
from headrace.messages import Load, Request, Update
from headrace.scheduler import Replicas, Scheduler

logger = logging.getLogger(__name__)

_COMPILE_WAIT_S = 0.01  # With nothing else to run, a step waits this long for a grammar.


class Engine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, options = checkpoint, checkpoint.options
        self.layout = Layout.of(options)
        self.layout.check(checkpoint.config, options.nnodes)
        if self.layout.world_size > 1 and options.load_format != "dummy":
            checkpoint.weight_files()  # One download, before the ranks each look for the files.
        self.ranks: Ranks = LocalRank(checkpoint) if self.layout.world_size == 1 else RankGroup(options)
        capacity = self.ranks.capacity
        self.num_pages = capacity.num_pages * self.layout.context_size  # in each replica
        self.max_model_len = min(capacity.max_len, self.num_pages * options.block_size)
        if self.max_model_len < capacity.max_len:
            problem = (
                f"the cache holds {self.max_model_len} tokens, fewer than the context of {capacity.max_len}; "
                "gpu_memory_utilization and num_gpu_blocks_override set its size"
            )
            if options.max_model_len:
                self.close()
                raise ValueError(f"max_model_len is too large: {problem}")
            logger.warning("The context limit is %d: %s", self.max_model_len, problem)
        # A CPU has finished a step when its launch returns, so running ahead would only delay the result.
        self.max_in_flight = 1 if capacity.on_cpu else 2
        self._in_flight: deque[Wait] = deque()
        self.replicas = self._new_replicas()
        self._grammars = Grammars(checkpoint)

    @property
    def has_work(self) -> bool:
        return self.replicas.has_work or bool(self._grammars.compiling)

    @property
    def load(self) -> Load:
        load = self.replicas.load
        load.waiting += len(self._grammars.compiling)
        return load

    def describe(self) -> str:
        ranks = f" ({self.layout})" if self.layout.world_size > 1 else ""
        tokens = self.num_pages * self.checkpoint.options.block_size * self.layout.dp
        sizes = f"a cache of {tokens:,} tokens, a context of {self.max_model_len:,}"
        return f"{self.ranks.capacity.description}{ranks}, {sizes}"

    def add(self, request: Request) -> None:
        if request.grammar:
            self._grammars.compile(request, request.grammar)  # It joins the queue once that is done.
        else:
            self.replicas.add(request)

    def abort(self, request_id: int) -> None:
        """Stop a sequence. It yields no further update; an unknown or finished id is ignored."""
        self.replicas.abort(request_id)
        self._grammars.forget(request_id)

    def step(self) -> list[Update]:
        self.ranks.check()
        if self._grammars.compiling:
            for request in self._grammars.take_compiled(0 if self.replicas.has_work else _COMPILE_WAIT_S):
                self.replicas.add(request)
        updates: list[Update] = []
        while not updates and len(self._in_flight) < self.max_in_flight and (plans := self.replicas.plan()):
            launch_sampling = self.ranks.launch_forward(plans)
            masked = {replica: plan.masked for replica, plan in plans.items() if plan.masked}
            # A mask depends on the token before it, so the host reads that while the forward pass runs.
            while masked and self._in_flight:
                updates += self._complete()
            masks = {replica: bits for replica, rows in masked.items() if (bits := self._grammars.masks(rows))}
            self._in_flight.append(launch_sampling(masks))
        return self._complete() if self._in_flight and not updates else updates

    def reset(self) -> None:
        """Forget every sequence and cached prefix: the way back from a step that was cut short."""
        self._in_flight.clear()
        self.replicas, self._grammars = self._new_replicas(), Grammars(self.checkpoint)

    def close(self) -> None:
        self.ranks.close()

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
        )
        return Replicas([new_scheduler() for _ in range(self.layout.dp)])

    def _complete(self) -> list[Update]:
        updates = self.replicas.complete(self._in_flight.popleft()())
        self._grammars.follow(updates)
        return updates
