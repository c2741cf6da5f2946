"""A scheduler for each data-parallel replica, and the choice between them."""

from typing import Any

from headrace.messages import Plan, Request, SchedulerStats, StepResult, Update
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import Sequence

_SUMMED = [name for name in SchedulerStats.__struct_fields__ if name != "transfers"]
_TOKENS_PER_SEQUENCE = 64  # One more live sequence weighs as much as computing this many more prompt tokens.


class Replicas:
    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers

    @property
    def has_work(self) -> bool:
        return any(scheduler.has_work for scheduler in self.schedulers)

    @property
    def stats(self) -> SchedulerStats:
        loads = [scheduler.stats for scheduler in self.schedulers]
        sums: dict[str, Any] = {name: sum(getattr(load, name) for load in loads) for name in _SUMMED}
        total = SchedulerStats(**sums)
        total.cache_usage /= len(loads)
        return total

    def add(self, request: Request) -> None:
        """To the replica with the best mix of cached prefix and light load."""
        if len(self.schedulers) == 1:
            return self.schedulers[0].add(request)
        sequence = Sequence(request)

        def cost(scheduler: Scheduler) -> int:
            live = len(scheduler.running) + len(scheduler.waiting) + len(scheduler.fetching)
            return live * _TOKENS_PER_SEQUENCE - len(scheduler.find_prefix(sequence)[1]) * scheduler.page_size

        min(self.schedulers, key=cost).enqueue(sequence)  # It keeps the hashes that the choice needed.

    def abort(self, request_id: int) -> None:
        for scheduler in self.schedulers:
            scheduler.abort(request_id)

    def plan(self) -> dict[int, Plan]:
        return {replica: plan for replica, scheduler in enumerate(self.schedulers) if (plan := scheduler.plan())}

    def complete(self, results: dict[int, StepResult]) -> list[Update]:
        return [update for replica, result in results.items() for update in self.schedulers[replica].complete(result)]
