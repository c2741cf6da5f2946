"""What `LLM` returns, under vLLM's names."""

from collections.abc import Callable
from dataclasses import dataclass

from headrace.messages import TokenLogprobs


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


def by_token(entry: TokenLogprobs, decode: Callable[[int], str | None]) -> dict[int, Logprob]:
    """One position's logprobs in vLLM's form: the chosen token, then the likeliest ones."""
    logprobs = {entry.token: Logprob(entry.logprob, entry.rank, decode(entry.token))}
    for rank, (token, logprob) in enumerate(zip(entry.top_tokens, entry.top_logprobs), 1):
        logprobs[token] = Logprob(logprob, rank, decode(token))
    return logprobs


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: None = None  # as in vLLM with its statistics off, which is `LLM`'s default
