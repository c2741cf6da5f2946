"""The engine's histograms, with vLLM's names and bucket bounds, so that a fleet of both can be summed."""

from bisect import bisect_left
from collections.abc import Sequence

# fmt: off
_FIRST_TOKEN_SECONDS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560,
)
# fmt: on
_TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_REQUEST_SECONDS = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680)
_STEP_TOKENS = (1, *(2**power for power in range(3, 15)))
_CHOICES = (1, 2, 5, 10, 20)


class Histogram:
    def __init__(self, bounds: Sequence[float], description: str) -> None:
        self.bounds = bounds
        self.description = description
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


def new_histograms(max_model_len: int) -> dict[str, Histogram]:
    """Empty histograms, by their names after `vllm:`. The buckets for lengths end at the context limit."""
    steps = [digit * 10**power for power in range(len(str(max_model_len))) for digit in (1, 2, 5)]
    lengths = [step for step in steps if step <= max_model_len]
    table = [
        ("time_to_first_token_seconds", _FIRST_TOKEN_SECONDS, "From a request's arrival to its first token."),
        ("inter_token_latency_seconds", _TOKEN_SECONDS, "Between one step's tokens and the next's."),
        ("request_time_per_output_token_seconds", _TOKEN_SECONDS, "Mean time per token after the first."),
        ("e2e_request_latency_seconds", _REQUEST_SECONDS, "From a request's arrival to its last token."),
        ("request_queue_time_seconds", _REQUEST_SECONDS, "From a request's arrival to the start of its prefill."),
        ("request_prefill_time_seconds", _REQUEST_SECONDS, "From the start of prefill to the first token."),
        ("request_decode_time_seconds", _REQUEST_SECONDS, "From the first token to the last."),
        ("request_inference_time_seconds", _REQUEST_SECONDS, "From the start of prefill to the last token."),
        ("request_prompt_tokens", lengths, "Length of a finished sequence's prompt."),
        ("request_prefill_kv_computed_tokens", lengths, "Tokens of that prompt that no cache supplied."),
        ("request_generation_tokens", lengths, "Length of a finished sequence's output."),
        ("request_max_num_generation_tokens", lengths, "Length of the longest of a prompt's outputs."),
        ("request_params_max_tokens", lengths, "Most tokens that a finished sequence was allowed."),
        ("request_params_n", _CHOICES, "Choices asked for."),
        (
            "iteration_tokens_total",
            _STEP_TOKENS,
            "New tokens of a step, and those of the prompts that it ended.",
        ),
    ]
    return {name: Histogram(bounds, description) for name, bounds, description in table}
