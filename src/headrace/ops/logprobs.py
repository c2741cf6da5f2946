"""Logprobs of the model's own distribution, before any sampling option changes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.dispatch import Op

LOWEST_LOGPROB = -9999.0  # stands for minus infinity, which JSON cannot hold


class Logprobs(NamedTuple):
    """One row for each position that was scored."""

    tokens: Tensor  # int32
    logprobs: Tensor  # fp32
    ranks: Tensor  # int32; the likeliest token has rank 1
    top_tokens: Tensor  # int32 [positions, top], best first
    top_logprobs: Tensor  # fp32 [positions, top]


@Op
def token_logprobs(logits: Tensor, tokens: Tensor, rows: Tensor, top: int, num_real_tokens: int) -> Logprobs:
    """Scores `tokens[row]` under `logits[row]` for each of the int32 `rows`, and lists the `top` likeliest tokens.

    Columns from `num_real_tokens` on are padding. They count in the softmax, but are neither ranked nor listed.
    """
    tokens = tokens[rows]
    logprobs = logits[rows].log_softmax(1, dtype=torch.float32)
    chosen = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])
    real = logprobs[:, :num_real_tokens]
    best = real.topk(top)
    return Logprobs(
        tokens=tokens,
        logprobs=chosen[:, 0].clamp(min=LOWEST_LOGPROB),
        ranks=(real > chosen).sum(1, dtype=torch.int32) + 1,
        top_tokens=best.indices.int(),
        top_logprobs=best.values.clamp(min=LOWEST_LOGPROB),
    )
