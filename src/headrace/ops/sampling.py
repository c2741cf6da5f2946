"""Chooses each request's next token and writes it into the request's row.

A draw is the largest `score + noise` among the allowed tokens, where the Gumbel noise is a hash of
(seed, position, token). So it needs no generator state, and does not depend on the rest of the batch.
"""

import torch
from torch import Tensor

from headrace.messages import FAILED
from headrace.ops import request_table as layout
from headrace.ops.dispatch import Op
from headrace.ops.request_table import RequestTable
from headrace.ops.step import unpack_batch

# Odd multipliers of a 32-bit avalanche hash, as signed integers.
MIX_A = -1640531535
MIX_B = 569420461
MIX_C = 1935289751
BELOW_ONE = 1 - 2**-24


@Op
def sample(
    logits: Tensor, rows: RequestTable, batch: Tensor, all_argmax: bool, out: Tensor, drafts: Tensor | None = None
) -> None:
    """[requests, vocabulary] -> `out`, which gets FAILED where a row has no finite best logit.

    The order is bias, min_tokens, penalties, the grammar's mask, temperature, min-p, top-k, top-p. Ties at a cut-off
    stay, and the lowest of tied best tokens wins. A chunk that ends inside its prompt leaves its row as it was,
    and of its token only FAILED has a meaning.

    `drafts` is a drafting step's tokens as [sequences, width]. Penalties count those that come before an entry; here
    they do so unaided, as entries are sampled in turn.
    """
    row_ids, starts, counts, _ = unpack_batch(batch).tolist()
    for entry, row in enumerate(row_ids):
        settings = rows.settings[row].tolist()
        position = starts[entry] + counts[entry]
        scores = logits[entry].float()
        token = _best_token(scores)
        if position >= settings[layout.JOIN_LENGTH]:
            if token != FAILED and not all_argmax:
                token = _draw(scores, rows, row, position)
            # A step in flight may read this token as input, so even a failed row gets a valid one.
            rows.tokens[row, position] = max(token, 0)
            if settings[layout.ADJUSTS]:
                rows.seen[row, max(token, 0)] += layout.PER_OUTPUT
        out[entry] = token


def _best_token(scores: Tensor) -> int:
    best, token = scores.max(0)
    return int(token) if best.isfinite() else FAILED


def _draw(scores: Tensor, rows: RequestTable, row: int, position: int) -> int:
    ints = rows.settings[row].tolist()
    floats = rows.float_settings[row].tolist()
    ids = torch.arange(len(scores), dtype=torch.int32, device=scores.device)
    if ints[layout.ADJUSTS]:
        scores = _adjust(scores, rows, row, may_stop=position >= ints[layout.MIN_LENGTH])
    if ints[layout.MASKED]:
        allowed = (rows.allowed[row, ids // 32] >> (ids % 32)) & 1
        scores = scores.masked_fill(allowed == 0, -torch.inf)

    best = _best_token(scores)
    if best == FAILED or floats[layout.TEMPERATURE] == 0:
        return best
    scores = (scores - scores[best]) / floats[layout.TEMPERATURE]

    scores = _drop_below(scores, floats[layout.LOG_MIN_P])
    if top_k := ints[layout.TOP_K]:
        scores = _drop_below(scores, float(scores.topk(top_k).values[-1]))
    if floats[layout.TOP_P] < 1:
        scores = _drop_below(scores, _top_p_cutoff(scores, floats[layout.TOP_P]))
    noise = gumbel_noise(ids, ints[layout.SEED_LOW], ints[layout.SEED_HIGH], position)
    return _best_token(scores + noise)


def _adjust(scores: Tensor, rows: RequestTable, row: int, may_stop: bool) -> Tensor:
    """Apply the logit bias, min_tokens and the three penalties."""
    floats = rows.float_settings[row].tolist()
    seen = rows.seen[row, : len(scores)]
    times_in_output = seen // layout.PER_OUTPUT
    in_output = times_in_output > 0
    in_prompt = (seen & layout.IN_PROMPT) != 0

    scores = scores + rows.bias[row, : len(scores)]
    if not may_stop:
        scores = scores.masked_fill((seen & layout.IS_STOP) != 0, -torch.inf)
    repetition = floats[layout.REPETITION]
    penalized = torch.where(scores > 0, scores / repetition, scores * repetition)
    scores = torch.where(in_prompt | in_output, penalized, scores)
    return scores - (floats[layout.FREQUENCY] * times_in_output + floats[layout.PRESENCE] * in_output)


def _drop_below(scores: Tensor, cutoff: float) -> Tensor:
    return scores.masked_fill(scores < cutoff, -torch.inf)


def _top_p_cutoff(scores: Tensor, top_p: float) -> float:
    """The lowest score among the fewest best tokens whose probabilities add up to `top_p`."""
    ranked = scores[scores > -torch.inf].sort(descending=True).values
    mass = ranked.double().softmax(0).cumsum(0)
    return float(ranked[(mass[:-1] < top_p).sum()])


def gumbel_noise(ids: Tensor, seed_low: int, seed_high: int, position: int) -> Tensor:
    """Standard Gumbel noise for the int32 token `ids`, from a hash that every back end computes alike."""

    def signed(value: int) -> int:
        return (value + 2**31) % 2**32 - 2**31

    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 32 - shift) - 1))

    bits = fold((ids * MIX_A).add_(seed_low), 16).mul_(MIX_B).bitwise_xor_(signed(seed_high + position * MIX_A))
    bits = fold(fold(fold(bits, 15).mul_(MIX_C), 15).mul_(MIX_B), 16)
    # The far tail, which decides whether rare tokens are drawn, comes from small values: they are exact.
    uniform = bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(-(2.0**-31)).clamp_(min=-BELOW_ONE)
    return uniform.log1p_().neg_().log_().neg_()
