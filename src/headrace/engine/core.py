"""The overlapped loop: launch step n+1, then read step n."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from headrace.checkpoint import Checkpoint
from headrace.engine.grammars import Grammars
from headrace.messages import Load, Request, StepResult, Update
from headrace.scheduler import Scheduler

logger = logging.getLogger(__name__)

_COMPILE_WAIT_S = 0.01  # With nothing else to run, a step waits this long for a grammar.


class Engine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from headrace.runner import Runner  # Importing PyTorch takes a second; `--help` should not wait.

        self.checkpoint, options = checkpoint, checkpoint.options
        self.runner = Runner(checkpoint)
        self.num_pages = num_pages = self.runner.start()
        self._new_scheduler = partial(
            Scheduler,
            num_pages=num_pages,
            page_size=options.block_size,
            max_seqs=self.runner.max_seqs,
            max_tokens=self.runner.max_tokens,
            prefix_caching=options.enable_prefix_caching,
        )
        self.scheduler = self._new_scheduler()
        self.max_model_len = min(self.runner.max_len, num_pages * options.block_size)
        if self.max_model_len < self.runner.max_len:
            problem = (
                f"the cache holds {self.max_model_len} tokens, fewer than the context of {self.runner.max_len}; "
                "gpu_memory_utilization and num_gpu_blocks_override set its size"
            )
            if options.max_model_len:
                raise ValueError(f"max_model_len is too large: {problem}")
            logger.warning("The context limit is %d: %s", self.max_model_len, problem)
        # A CPU has finished a step when its launch returns, so running ahead would only delay the result.
        self.max_in_flight = 1 if self.runner.device.type == "cpu" else 2
        self._in_flight: deque[Callable[[], StepResult]] = deque()
        self._grammars = Grammars(checkpoint)

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work or bool(self._grammars.compiling)

    @property
    def load(self) -> Load:
        load = self.scheduler.load
        load.waiting += len(self._grammars.compiling)
        return load

    def describe(self) -> str:
        runner, tokens = self.runner, self.num_pages * self.checkpoint.options.block_size
        return (
            f"{str(runner.dtype).removeprefix('torch.')} on {runner.device} with "
            f"{'Triton kernels' if runner.use_kernels else 'PyTorch ops'}, "
            f"a cache of {tokens:,} tokens, a context of {self.max_model_len:,}"
        )

    def add(self, request: Request) -> None:
        if request.grammar:
            self._grammars.compile(request, request.grammar)  # It joins the queue once that is done.
        else:
            self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """Stop a sequence. It yields no further update; an unknown or finished id is ignored."""
        self.scheduler.abort(request_id)
        self._grammars.forget(request_id)

    def step(self) -> list[Update]:
        if self._grammars.compiling:
            for request in self._grammars.take_compiled(0 if self.scheduler.has_work else _COMPILE_WAIT_S):
                self.scheduler.add(request)
        updates: list[Update] = []
        while not updates and len(self._in_flight) < self.max_in_flight and (plan := self.scheduler.plan()):
            if plan.masked:
                # A mask depends on the token before it, so the host reads that while the forward pass runs.
                launch_sampling = self.runner.launch_forward(plan)
                while self._in_flight:
                    updates += self._complete()
                self._in_flight.append(launch_sampling(self._grammars.masks(plan.masked)))
            else:
                self._in_flight.append(self.runner.launch(plan))
        return self._complete() if self._in_flight and not updates else updates

    def reset(self) -> None:
        """Forget every sequence and cached prefix: the way back from a step that was cut short."""
        self._in_flight.clear()
        self.scheduler, self._grammars = self._new_scheduler(), Grammars(self.checkpoint)

    def _complete(self) -> list[Update]:
        updates = self.scheduler.complete(self._in_flight.popleft()())
        self._grammars.follow(updates)
        return updates
