"""Chooses each request's next token and writes it into the request's row.

A draw is the largest `score + noise` among the allowed tokens, where the Gumbel noise is a hash of
(seed, position, token). So it needs no generator state, and does not depend on the rest of the batch.
"""

import math
from functools import cache

import torch
from torch import Tensor

from headrace.messages import FAILED
from headrace.ops import request_table as layout
from headrace.ops.dispatch import Op
from headrace.ops.request_table import RequestTable
from headrace.ops.step import unpack_batch

# Odd multipliers of a 32-bit avalanche hash, as signed integers.
MIX_A, MIX_B, MIX_C = -1640531535, 569420461, 1935289751
BELOW_ONE = 1 - 2**-24


@Op
def sample(
    logits: Tensor, rows: RequestTable, batch: Tensor, all_argmax: bool, out: Tensor, drafts: Tensor | None = None
) -> None:
    """[requests, vocabulary] -> `out`, which gets FAILED where a row has no finite best logit.

    The order is bias, min_tokens, penalties, the grammar's mask, temperature, min-p, top-k, top-p. Ties at a cut-off
    stay, and the lowest of tied best tokens wins. A chunk that ends inside its prompt leaves its row as it was.

    `drafts` is a drafting step's tokens as [sequences, width]. Penalties count those that come before an entry; here
    they do so unaided, as entries are sampled in turn.
    """
    row_ids, starts, counts, _ = unpack_batch(batch).tolist()
    best = logits.amax(1).tolist()
    tokens = []
    for index, (row, start, count) in enumerate(zip(row_ids, starts, counts)):
        ints, position = rows.settings[row].tolist(), start + count
        emits = position >= ints[layout.JOIN_LENGTH]
        token = 0 if math.isfinite(best[index]) else FAILED
        if emits and token != FAILED:
            scores = logits[index].to(torch.float32, copy=True)
            token = _argmax(scores) if all_argmax else _draw(scores, rows, row, ints, position)
        if emits:
            rows.tokens[row, position] = max(token, 0)
            if ints[layout.ADJUSTS]:
                rows.seen[row, max(token, 0)] += layout.PER_OUTPUT
        tokens.append(token)
    out[: len(tokens)] = torch.tensor(tokens)


def _argmax(scores: Tensor) -> int:
    # PyTorch's CPU argmax is not vectorised, and takes thirty times as long.
    return int(scores.numpy().argmax() if scores.is_cpu else scores.argmax())


def _draw(scores: Tensor, rows: RequestTable, row: int, ints: list[int], position: int) -> int:
    floats = rows.float_settings[row].tolist()
    if ints[layout.ADJUSTS]:
        _adjust(scores, rows, row, floats, may_stop=position >= ints[layout.MIN_LENGTH])
    if ints[layout.MASKED]:
        mask = _mask_of_each_byte(scores.device).index_select(0, rows.allowed[row].view(torch.uint8).int())
        scores += mask.flatten()[: len(scores)]
    best = _argmax(scores)
    if not math.isfinite(scores[best]):
        return FAILED
    if floats[layout.TEMPERATURE] == 0:
        return best
    scores.sub_(float(scores[best])).div_(floats[layout.TEMPERATURE])
    floor, top_p = floats[layout.LOG_MIN_P], floats[layout.TOP_P]
    if ints[layout.TOP_K]:
        floor = max(floor, float(scores.topk(ints[layout.TOP_K], sorted=False).values.min()))
    if floor > -math.inf:
        ids = (scores >= floor).nonzero().flatten().int()
        scores = scores[ids]
    else:
        ids = torch.arange(len(scores), dtype=torch.int32, device=scores.device)
    noisy = gumbel_noise(ids, ints[layout.SEED_LOW], ints[layout.SEED_HIGH], position).add_(scores)
    choice = _argmax(noisy)
    if top_p < 1:
        # A draw outside the nucleus rules out itself and all below it, so no sort is needed.
        weights = scores.exp()
        nucleus = top_p * float(weights.sum())
        while True:
            above = (scores - scores[choice]).sign_().relu_()
            mass = float(weights @ above)
            if mass < nucleus or mass == 0:
                break
            choice = _argmax(noisy + above.log_())
    return int(ids[choice])


@cache
def _mask_of_each_byte(device: torch.device) -> Tensor:
    """[256, 8]: 0 for a bit that is set, and -inf for one that is not."""
    return (torch.arange(256)[:, None] >> torch.arange(8) & 1).log().to(device)


def _adjust(scores: Tensor, rows: RequestTable, row: int, floats: list[float], may_stop: bool) -> None:
    scores += rows.bias[row, : len(scores)]
    ids = rows.seen[row, : len(scores)].nonzero().flatten()
    seen, values, repetition = rows.seen[row, ids], scores[ids], floats[layout.REPETITION]
    count = seen // layout.PER_OUTPUT
    repeated = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(seen & ~layout.IS_STOP != 0, repeated, values)
    values -= floats[layout.FREQUENCY] * count + floats[layout.PRESENCE] * (count > 0)
    scores[ids] = values if may_stop else values.masked_fill_(seen & layout.IS_STOP != 0, -torch.inf)


def gumbel_noise(ids: Tensor, seed_low: int, seed_high: int, position: int) -> Tensor:
    def signed(value: int) -> int:
        return (value + 2**31) % 2**32 - 2**31

    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits.bitwise_xor_((bits >> shift).bitwise_and_((1 << 32 - shift) - 1))

    bits = fold((ids * MIX_A).add_(seed_low), 16).mul_(MIX_B).bitwise_xor_(signed(seed_high + position * MIX_A))
    bits = fold(fold(fold(bits, 15).mul_(MIX_C), 15).mul_(MIX_B), 16)
    # The far tail, which decides whether rare tokens are drawn, comes from small values: they are exact.
    uniform = bits.bitwise_and_(2**31 - 1).float().add_(0.5).mul_(-(2.0**-31)).clamp_(min=-BELOW_ONE)
    return uniform.log1p_().neg_().log_().neg_()
