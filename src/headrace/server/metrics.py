"""Prometheus metrics, under vLLM's names where it has one.

They are plain numbers until a scrape: the library's own histograms would cost a tenth of a token's time.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.utils import floatToGoString

from headrace.messages import SchedulerStats, Update
from headrace.server import generation
from headrace.server.histograms import Histogram, new_histograms
from headrace.server.http_metrics import HttpMetrics


class _Sample(NamedTuple):
    value: float
    suffix: str = ""
    labels: Mapping[str, object] = {}


class _Totals(NamedTuple):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    preemptions: int = 0


class Metrics:
    def __init__(self, model_name: str, max_model_len: int) -> None:
        self.cache_config: dict[str, object] = {}
        self.startup_seconds = 0.0
        self._labels = {"engine": "0", "model_name": model_name}
        self.set_context_limit(max_model_len)
        self._finished = dict.fromkeys(["stop", "length", "abort", "error"], 0)
        self._stats = SchedulerStats()
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._output_tokens = 0
        self._tokens_before_step = 0
        self._logged = _Totals()
        self.http = HttpMetrics(self._labels)
        self.http.registry.register(self)

    def set_context_limit(self, max_model_len: int) -> None:
        """Start the histograms afresh, since some buckets depend on the limit."""
        self._histograms = new_histograms(max_model_len)
        self._inter_token = self._histograms["inter_token_latency_seconds"]

    def advanced(self, sequence: generation.Sequence, update: Update, new_tokens: int, now: float) -> None:
        self._output_tokens += new_tokens
        if sequence.first_token_at:
            self._inter_token.observe(now - sequence.last_token_at)
        elif update.started_at is not None:
            sequence.started_at = update.started_at
            sequence.first_token_at = now
            sequence.generation.first_to_start = sequence.generation.first_to_start or (update.started_at, now)
            self._prompt_tokens += sequence.choice.prompt_length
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
            "request_prompt_tokens": choice.prompt_length,
            "request_prefill_kv_computed_tokens": choice.prompt_length - choice.num_cached_tokens,
            "request_time_per_output_token_seconds": decoding / max(len(choice.token_ids) - 1, 1),
            "request_generation_tokens": len(choice.token_ids),
            "request_params_max_tokens": choice.request.max_tokens,
        }
        choices = sequence.generation.choices_beside(sequence.index)
        if all(each.finish_reason for each in choices):
            values["request_params_n"] = len(choices)
            values["request_max_num_generation_tokens"] = max(len(each.token_ids) for each in choices)
        for name, value in values.items():
            self._histograms[name].observe(value)

    def stepped(self, stats: SchedulerStats) -> None:
        self._stats = stats
        computed = self._prompt_tokens - self._cached_tokens + self._output_tokens
        if computed > self._tokens_before_step:
            self._histograms["iteration_tokens_total"].observe(computed - self._tokens_before_step)
            self._tokens_before_step = computed

    def describe_load(self, seconds: float) -> tuple[str, bool]:
        """The load since the last call, under the labels that vLLM's line has."""
        stats = self._stats
        totals = _Totals(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens,
            output_tokens=self._output_tokens,
            preemptions=stats.preemptions,
        )
        recent = _Totals(*(now - then for now, then in zip(totals, self._logged)))
        self._logged = totals
        parts = [
            f"Avg prompt throughput: {(recent.prompt_tokens - recent.cached_tokens) / seconds:.1f} tokens/s",
            f"Avg generation throughput: {recent.output_tokens / seconds:.1f} tokens/s",
            f"Running: {stats.running} reqs",
            f"Waiting: {stats.waiting} reqs",
            f"Preemptions: {recent.preemptions}",
            f"KV cache usage: {stats.cache_usage:.1%}",
        ]
        if recent.prompt_tokens:
            parts.append(f"Prefix cache hit rate: {recent.cached_tokens / recent.prompt_tokens:.1%}")
        return ", ".join(parts), bool(any(recent) or stats.running or stats.waiting)

    def collect(self) -> Iterator[Metric]:
        """Called by the registry, on each scrape."""
        yield from self._gauges()
        yield from self._counters()
        yield self._sequences_by_reason()
        cache_config = _Sample(1, labels=self.cache_config)
        yield self._family("vllm:cache_config_info", "gauge", "The cache's settings.", samples=[cache_config])
        for name, histogram in self._histograms.items():
            yield self._family(f"vllm:{name}", "histogram", histogram.description, samples=_samples_of(histogram))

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
            ("vllm:prompt_tokens_cached", "Prompt tokens that a cache supplied.", self._cached_tokens),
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

    def _family(self, name: str, kind: str, text: str, *, samples: Iterable[_Sample]) -> Metric:
        family = Metric(name, text, kind)
        for sample in samples:
            labels = {key: str(value) for key, value in sample.labels.items()}
            family.add_sample(name + sample.suffix, self._labels | labels, sample.value)
        return family


def _samples_of(histogram: Histogram) -> Iterator[_Sample]:
    for bound, total in zip([*histogram.bounds, math.inf], accumulate(histogram.counts)):
        yield _Sample(total, suffix="_bucket", labels={"le": floatToGoString(bound)})
    yield _Sample(sum(histogram.counts), suffix="_count")
    yield _Sample(histogram.sum, suffix="_sum")
