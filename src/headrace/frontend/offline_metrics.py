"""What `LLM.get_metrics` returns, under vLLM's names."""

import collections
from dataclasses import dataclass

from headrace.frontend.output_processor import Choice
from headrace.messages import SchedulerStats

_SCHEDULER_COUNTERS = {
    "vllm:num_preemptions": "preemptions",
    "vllm:spec_decode_num_drafts": "drafts",
    "vllm:spec_decode_num_draft_tokens": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens": "accepted_tokens",
}


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


# Scripts sort metrics by these three kinds too, though `LLM` has only counters.
@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]


class Totals:
    """Sums over an `LLM`'s calls. The scheduler's own start again whenever the prefix cache is emptied."""

    def __init__(self, model_name: str) -> None:
        self._labels = {"engine": "0", "model_name": model_name}
        self._values: collections.Counter[str] = collections.Counter()
        self.add([], SchedulerStats(), SchedulerStats())  # Every counter is listed from the start.

    def add(self, choices: list[Choice], before: SchedulerStats, after: SchedulerStats) -> None:
        prompt_tokens = sum(choice.prompt_length for choice in choices)
        self._values["vllm:prompt_tokens"] += prompt_tokens
        self._values["vllm:generation_tokens"] += sum(len(choice.token_ids) for choice in choices)
        self._values["vllm:prefix_cache_queries"] += prompt_tokens
        self._values["vllm:prefix_cache_hits"] += sum(choice.num_cached_tokens for choice in choices)
        for name, field in _SCHEDULER_COUNTERS.items():
            self._values[name] += getattr(after, field) - getattr(before, field)

    def snapshot(self) -> list[Metric]:
        return [Counter(name, dict(self._labels), value) for name, value in self._values.items()]
