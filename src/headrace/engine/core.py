"""The overlapped loop: launch step n+1, then read step n."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial

from headrace.checkpoint import Checkpoint
from headrace.messages import Request, StepResult, Update
from headrace.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        from headrace.runner import Runner  # Importing PyTorch takes a second; `--help` should not wait.

        self.checkpoint, options = checkpoint, checkpoint.options
        self.runner = Runner(checkpoint)
        num_pages = self.runner.start()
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

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        """Stop a sequence. It yields no further update; an unknown or finished id is ignored."""
        self.scheduler.abort(request_id)

    def step(self) -> list[Update]:
        while len(self._in_flight) < self.max_in_flight and (plan := self.scheduler.plan()):
            self._in_flight.append(self.runner.launch(plan))
        return self.scheduler.complete(self._in_flight.popleft()()) if self._in_flight else []

    def reset(self) -> None:
        """Forget every sequence and cached prefix: the way back from a step that was cut short."""
        self._in_flight.clear()
        self.scheduler = self._new_scheduler()
