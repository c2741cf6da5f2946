"""Prometheus metrics, under vLLM's names where it has one.

They are plain numbers until a scrape: the library's own histograms would cost a tenth of a token's time.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest

from headrace.messages import SchedulerStats, Update
from headrace.server import generation

_SECONDS = [round(digit * 10.0**power, 4) for power in range(-3, 4) for digit in (1, 1.5, 2.5, 4, 5, 7.5)]
_COUNTS = [digit * 10**power for power in range(7) for digit in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between one step's tokens and the next's.",
    "request_time_per_output_token_seconds": "Mean time per token after the first.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "From a request's arrival to the start of its prefill.",
    "request_prefill_time_seconds": "From the start of prefill to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From the start of prefill to the last token.",
    "request_prompt_tokens": "Length of a finished sequence's prompt.",
    "request_generation_tokens": "Length of a finished sequence's output.",
    "request_params_max_tokens": "Most tokens that a finished sequence was allowed.",
    "request_params_n": "Choices asked for.",
    "iteration_tokens_total": "Tokens that a step generated, plus those computed for the prompts that it ended.",
}


class _Sample(NamedTuple):
    value: float
    suffix: str = ""
    labels: Mapping[str, object] = {}


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value

    def samples(self) -> Iterator[_Sample]:
        bounds = [*map(float, self.bounds), "+Inf"]
        for bound, total in zip(bounds, accumulate(self.counts)):
            yield _Sample(total, suffix="_bucket", labels={"le": bound})
        yield _Sample(sum(self.counts), suffix="_count")
        yield _Sample(self.sum, suffix="_sum")


class Metrics:
    def __init__(self, model_name: str) -> None:
        self.cache_config: dict[str, object] = {}
        self.startup_seconds = 0.0
        self.responses: Counter[tuple[str, str, int]] = Counter()  # by route, method and status
        self._labels = {"engine": "0", "model_name": model_name}
        self._histograms = {name: _Histogram(_SECONDS if "seconds" in name else _COUNTS) for name in _HISTOGRAMS}
        self._inter_token = self._histograms["inter_token_latency_seconds"]
        self._finished = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self._stats = SchedulerStats()
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._output_tokens = 0
        self._tokens_before_step = 0
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def advanced(self, sequence: generation.Sequence, update: Update, new_tokens: int, now: float) -> None:
        self._output_tokens += new_tokens
        if sequence.first_token_at:
            self._inter_token.observe(now - sequence.last_token_at)
        elif update.started_at is not None:
            sequence.started_at = update.started_at
            sequence.first_token_at = now
            self._prompt_tokens += sequence.prompt_length
            self._cached_tokens += update.num_cached_tokens
            self._histograms["time_to_first_token_seconds"].observe(now - sequence.generation.arrived_at)
        sequence.last_token_at = now

    def finished(self, sequence: generation.Sequence, reason: str, now: float) -> None:
        self._finished[reason] += 1
        if reason in ("abort", "error"):
            return
        choice = sequence.choice
        arrived_at = sequence.generation.arrived_at
        decoding = now - sequence.first_token_at
        values = {
            "e2e_request_latency_seconds": now - arrived_at,
            "request_queue_time_seconds": sequence.started_at - arrived_at,
            "request_prefill_time_seconds": sequence.first_token_at - sequence.started_at,
            "request_decode_time_seconds": decoding,
            "request_inference_time_seconds": now - sequence.started_at,
            "request_prompt_tokens": sequence.prompt_length,
            "request_generation_tokens": len(choice.token_ids),
            "request_params_max_tokens": choice.request.max_tokens,
        }
        if len(choice.token_ids) > 1:
            values["request_time_per_output_token_seconds"] = decoding / (len(choice.token_ids) - 1)
        if sequence.index == 0:
            values["request_params_n"] = choice.params.n
        for name, value in values.items():
            self._histograms[name].observe(value)

    def stepped(self, stats: SchedulerStats) -> None:
        self._stats = stats
        computed = self._prompt_tokens - self._cached_tokens + self._output_tokens
        if computed > self._tokens_before_step:
            self._histograms["iteration_tokens_total"].observe(computed - self._tokens_before_step)
            self._tokens_before_step = computed

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Called by the registry, on each scrape."""
        yield from self._gauges()
        yield from self._counters()
        yield self._sequences_by_reason()
        yield self._responses_by_status()
        cache_config = _Sample(1, labels=self.cache_config)
        yield self._family("vllm:cache_config_info", "gauge", "The cache's settings.", samples=[cache_config])
        for name, histogram in self._histograms.items():
            yield self._family(f"vllm:{name}", "histogram", _HISTOGRAMS[name], samples=histogram.samples())

    def _gauges(self) -> Iterator[Metric]:
        stats = self._stats
        gauges = [
            ("vllm:num_requests_running", "Sequences in the batch.", stats.running),
            ("vllm:num_requests_waiting", "Sequences in the queue.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "Share of the cache that sequences hold, 0 to 1.", stats.cache_usage),
            ("headrace:startup_seconds", "Time taken to load the model.", self.startup_seconds),
        ]
        for name, text, value in gauges:
            yield self._family(name, "gauge", text, samples=[_Sample(value)])

    def _counters(self) -> Iterator[Metric]:
        stats = self._stats
        counters: list[tuple[str, str, float]] = [
            ("vllm:num_preemptions", "Sequences sent back to the queue.", stats.preemptions),
            ("vllm:prompt_tokens", "Prompt tokens, cached ones included.", self._prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", self._output_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up.", self._prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the cache.", self._cached_tokens),
            ("vllm:spec_decode_num_drafts", "Drafts verified.", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Tokens in those drafts.", stats.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", stats.accepted_tokens),
        ]
        for name, value in stats.transfers.items():
            counters.append((f"headrace:{name}", f"KV {name.replace('_', ' ')}.", value))
        for name, text, value in counters:
            yield self._family(name, "counter", text, samples=[_Sample(value, suffix="_total")])

    def _sequences_by_reason(self) -> Metric:
        samples = [
            _Sample(count, suffix="_total", labels={"finished_reason": reason})
            for reason, count in self._finished.items()
        ]
        return self._family("vllm:request_success", "counter", "Sequences ended, by reason.", samples=samples)

    def _responses_by_status(self) -> Metric:
        samples = []
        for (route, method, status), count in self.responses.items():
            labels = {"handler": route, "method": method, "status": f"{status // 100}xx", "code": status}
            samples.append(_Sample(count, suffix="_total", labels=labels))
        return self._family("http_requests", "counter", "HTTP responses.", samples=samples)

    def _family(self, name: str, kind: str, text: str, *, samples: Iterable[_Sample]) -> Metric:
        family = Metric(name, text, kind)
        for sample in samples:
            labels = {key: str(value) for key, value in sample.labels.items()}
            family.add_sample(name + sample.suffix, self._labels | labels, sample.value)
        return family
