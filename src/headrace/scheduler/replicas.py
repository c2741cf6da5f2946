"""A scheduler for each data-parallel replica, and the choice between them."""

from headrace.messages import Plan, Request, SchedulerStats, StepResult, Update
from headrace.scheduler.scheduler import Scheduler
from headrace.scheduler.sequence import Sequence

_TOKENS_PER_SEQUENCE = 64  # One more live sequence weighs as much as computing this many more prompt tokens.


class Replicas:
    def __init__(self, schedulers: list[Scheduler]) -> None:
        self.schedulers = schedulers

    @property
    def has_work(self) -> bool:
        return any(scheduler.has_work for scheduler in self.schedulers)

    @property
    def stats(self) -> SchedulerStats:
        total = SchedulerStats()
        for scheduler in self.schedulers:
            stats = scheduler.stats
            total.running += stats.running
            total.waiting += stats.waiting
            total.cache_usage += stats.cache_usage / len(self.schedulers)
            total.preemptions += stats.preemptions
            total.drafts += stats.drafts
            total.draft_tokens += stats.draft_tokens
            total.accepted_tokens += stats.accepted_tokens
        return total

    def add_request(self, request: Request) -> None:
        """Queue a request on the replica with the best mix of cached prefix and light load."""
        if len(self.schedulers) == 1:
            self.schedulers[0].add_request(request)
            return
        # One sequence is shown to every replica, so that its prompt is hashed once.
        sequence = Sequence(request, self.schedulers[0].page_size)

        def cost(scheduler: Scheduler) -> int:
            num_live = len(scheduler.running) + len(scheduler.waiting) + len(scheduler.fetching)
            return num_live * _TOKENS_PER_SEQUENCE + scheduler.kv_cache.num_uncached_tokens(sequence)

        min(self.schedulers, key=cost).add_sequence(sequence)

    def abort_request(self, request_id: int) -> None:
        for scheduler in self.schedulers:
            scheduler.abort_request(request_id)

    def defer(self, request_id: int) -> None:
        for scheduler in self.schedulers:
            scheduler.defer(request_id)

    def resume(self, request_id: int) -> None:
        for scheduler in self.schedulers:
            scheduler.resume(request_id)

    def schedule(self) -> dict[int, Plan]:
        """The next step of each replica that has one."""
        if any(scheduler.awaits_drafts for scheduler in self.schedulers):
            return {}  # Otherwise replicas would fall into taking turns, each idle in the others' steps.
        plans = {}
        for replica, scheduler in enumerate(self.schedulers):
            if plan := scheduler.schedule():
                plans[replica] = plan
        return plans

    def update_from_output(self, results: dict[int, StepResult]) -> list[Update]:
        updates = []
        for replica, result in results.items():
            updates += self.schedulers[replica].update_from_output(result)
        return updates
