"""The metrics, against vLLM's buckets and the series that its example dashboards read."""

import runpy

import pytest
from support.servers import ROOT

from headrace.server.histograms import new_histograms

pytestmark = pytest.mark.slow

VLLM_BUCKETS = ROOT / "build" / "vllm" / "0.36.0" / "vllm" / "v1" / "metrics" / "buckets.py"
PHASES = ["queue", "prefill", "decode", "inference"]
LENGTHS = ["prompt", "generation", "max_num_generation", "params_max", "prefill_kv_computed"]
FAMILIES = {
    "time_to_first_token_seconds": "time_to_first_token",
    "inter_token_latency_seconds": "inter_token_latency",
    "request_time_per_output_token_seconds": "inter_token_latency",
    "e2e_request_latency_seconds": "request_latency",
    "iteration_tokens_total": "iteration_tokens",
    "request_params_n": "request_params_n",
    **{f"request_{phase}_time_seconds": "request_latency" for phase in PHASES},
    **{f"request_{length}_tokens": "request_tokens" for length in LENGTHS},
}
OTHER_DASHBOARD_SERIES = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
]


@pytest.mark.skipif(not VLLM_BUCKETS.exists(), reason="`make test` unpacks vLLM's wheel")
@pytest.mark.parametrize("max_model_len", [1, 5000, 163_840, 10**6])
def test_every_histogram_has_vllms_buckets(max_model_len):
    buckets_of = runpy.run_path(str(VLLM_BUCKETS))["histogram_buckets"]
    ours = {name: list(each.bounds) for name, each in new_histograms(max_model_len).items()}
    assert ours == {name: buckets_of(family, max_model_len) for name, family in FAMILIES.items()}


def test_the_dashboards_series_exist_under_the_models_name(scripted):
    scripted.json("/v1/completions", {"prompt": "a"})
    text = scripted.ask("/metrics")[1]
    for name in [*OTHER_DASHBOARD_SERIES, *(f"{name}_bucket" for name in FAMILIES)]:
        assert f'\nvllm:{name}{{engine="0",' in text
    assert scripted.metric("vllm:request_prompt_tokens_bucket", model_name="tiny", le="50000.0") > 0
    assert scripted.metric("vllm:request_prompt_tokens_bucket", le="100000.0") == 0  # The context is shorter.
    assert scripted.metric("http_request_duration_seconds_count", handler="/v1/completions") > 0
    assert scripted.metric("http_requests_total", handler="/metrics") == 0


def test_each_prompt_counts_its_longest_output_once(scripted):
    def read():
        names = "request_max_num_generation_tokens_count", "request_max_num_generation_tokens_sum"
        return [scripted.metric(f"vllm:{name}") for name in (*names, "request_params_n_sum")]

    before = read()
    scripted.json("/v1/completions", {"prompt": ["a", "b"], "n": 3, "max_tokens": 5})
    assert [after - earlier for after, earlier in zip(read(), before)] == [2, 10, 6]
