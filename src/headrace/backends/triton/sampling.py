"""Gumbel-max sampling in two launches: the best token of each block of the vocabulary, and then of each request.

Top-k, top-p and min-p need no sort. The best token overall is tested against them, and if it fails, the best of
those that score higher is tested next.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.request_table import (
    ADJUSTS,
    COUNTS,
    FREQUENCY,
    IS_STOP,
    JOIN_LENGTH,
    LOG_MIN_P,
    MASKED,
    MIN_LENGTH,
    PER_OUTPUT,
    PRESENCE,
    REPETITION,
    SEED_HIGH,
    SEED_LOW,
    STARTS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
)
from headrace.backends.triton.selection import top_k_bound
from headrace.messages import FAILED
from headrace.ops import sampling as reference
from headrace.ops.request_table import RequestTable

_VOCAB_BLOCK = 2048
_FAILED = tl.constexpr(FAILED)
_MIX_A = tl.constexpr(reference.MIX_A)
_MIX_B = tl.constexpr(reference.MIX_B)
_MIX_C = tl.constexpr(reference.MIX_C)
_BELOW_ONE = tl.constexpr(reference.BELOW_ONE)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _fold(bits, SHIFT: tl.constexpr):
    return bits ^ ((bits >> SHIFT) & ((1 << 32 - SHIFT) - 1))


@triton.jit
def _gumbel_noise(ids, seed_low, seed_high, position):
    bits = _fold(ids * _MIX_A + seed_low, 16) * _MIX_B
    bits ^= seed_high + position * _MIX_A
    bits = _fold(bits, 15) * _MIX_C
    bits = _fold(bits, 15) * _MIX_B
    bits = _fold(bits, 16)
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, _BELOW_ONE)
    # For a small u, 1 - u would lose the digits that decide rare tokens, so the series stands in for log1p.
    exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit
def _row_and_position(batch, request):
    """A request's row, and the position of the token to be sampled."""
    n = tl.load(batch)
    entry = batch + 1 + request
    row = tl.load(entry).to(tl.int64)
    return row, tl.load(entry + STARTS * n) + tl.load(entry + COUNTS * n)


@triton.jit
def _adjust(scores, seen, bias, floats, may_stop):
    """Apply the logit bias, the three penalties and min_tokens."""
    scores += bias
    count = (seen // PER_OUTPUT).to(tl.float32)
    repetition = tl.load(floats + REPETITION)
    penalized = tl.where(scores > 0, scores / repetition, scores * repetition)
    scores = tl.where(seen - (seen & IS_STOP) != 0, penalized, scores)
    scores -= tl.load(floats + FREQUENCY) * count + tl.where(count > 0, tl.load(floats + PRESENCE), 0.0)
    return tl.where(may_stop | (seen & IS_STOP == 0), scores, -_INF)


@triton.jit
def _score_blocks(
    logits, drafts, batch, settings, float_settings, all_seen, all_bias, all_allowed,
    all_scores, block_bests, block_tokens,
    VOCAB: tl.constexpr, LOGITS_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    SEEN_STRIDE: tl.constexpr, ALLOWED_STRIDE: tl.constexpr, SCORES_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The best noisy score in each block of the vocabulary; +inf if a logit there is NaN or +inf."""
    wait_for_inputs(PDL)
    request = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    if request < tl.load(batch):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        live = ids < VOCAB
        scores = tl.load(logits + request * LOGITS_STRIDE + ids, live, other=-_INF).to(tl.float32)
        broken = (scores != scores) | (scores == _INF)
        if all_scores is not None:
            row, position = _row_and_position(batch, request)
            ints = settings + row * ROW_STRIDE
            floats = float_settings + row * ROW_STRIDE
            if tl.load(ints + ADJUSTS) != 0:
                at = row * SEEN_STRIDE + ids
                seen = tl.load(all_seen + at, live, other=0)
                bias = tl.load(all_bias + at, live, other=0.0)
                if drafts is not None:  # The drafts before this entry count as output.
                    for earlier in range(request - request % WIDTH + 1, request + 1):
                        seen += tl.where(ids == tl.load(drafts + earlier), PER_OUTPUT, 0)
                scores = _adjust(scores, seen, bias, floats, may_stop=position >= tl.load(ints + MIN_LENGTH))
            # A chunk that ends inside its prompt has no mask yet.
            if (tl.load(ints + MASKED) != 0) & (position >= tl.load(ints + JOIN_LENGTH)):
                words = tl.load(all_allowed + row * ALLOWED_STRIDE + ids // 32, live, other=0)
                scores = tl.where((words >> ids % 32) & 1 != 0, scores, -_INF)
            temperature = tl.load(floats + TEMPERATURE)
            if temperature > 0:
                scores /= temperature
                tl.store(all_scores + 2 * request * SCORES_STRIDE + ids, scores, live)
                scores += _gumbel_noise(ids, tl.load(ints + SEED_LOW), tl.load(ints + SEED_HIGH), position)
                tl.store(all_scores + (2 * request + 1) * SCORES_STRIDE + ids, scores, live)
        best, index = tl.max(tl.where(broken, _INF, scores), 0, return_indices=True)
        tl.store(block_bests + request * tl.num_programs(1) + block, best)
        tl.store(block_tokens + request * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit
def _filter(token, scores, noisy, top_k, top_p, log_min_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """From the best noisy token overall to the best allowed one. A rejection rules out all that score less."""
    lane = tl.arange(0, BLOCK)
    maxima = tl.full((BLOCK,), -_INF, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        maxima = tl.maximum(maxima, tl.load(scores + first + lane, first + lane < VOCAB, other=-_INF))
    max_score = tl.max(maxima)
    floor = max_score + log_min_p
    if top_k > 0:
        floor = tl.maximum(floor, top_k_bound(scores, VOCAB, top_k, BLOCK))

    searching = tl.load(scores + token) < max_score
    while searching:
        # One pass finds the mass above this token, and the token to try next.
        score = tl.load(scores + token)
        masses = tl.zeros((BLOCK,), tl.float32)
        masses_above = tl.zeros((BLOCK,), tl.float32)
        bests = tl.full((BLOCK,), -_INF, tl.float32)
        best_tokens = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, VOCAB, BLOCK):
            ids = first + lane
            values = tl.load(scores + ids, ids < VOCAB, other=-_INF)
            weights = tl.where(values >= floor, tl.exp(values - max_score), 0.0)
            masses += weights
            masses_above += tl.where(values > score, weights, 0.0)
            draws = tl.load(noisy + ids, ids < VOCAB, other=-_INF)
            better = (values >= floor) & (values > score) & (draws > bests)
            bests = tl.where(better, draws, bests)
            best_tokens = tl.where(better, ids, best_tokens)
        if (score >= floor) & ((top_p >= 1) | (tl.sum(masses_above) < top_p * tl.sum(masses))):
            searching = score > max_score  # always false
        else:
            token = tl.min(tl.where(bests == tl.max(bests), best_tokens, VOCAB))
            next_score = tl.load(scores + token)
            searching = (next_score < max_score) & ((top_p < 1) | (next_score < floor))
    return token


@triton.jit
def _choose(
    batch, settings, float_settings, all_seen, row_tokens, all_scores, block_bests, block_tokens, out,
    VOCAB: tl.constexpr, ROW_STRIDE: tl.constexpr, SEEN_STRIDE: tl.constexpr, SCORES_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Take a request's best block, apply its filters, and write the token into its row."""
    wait_for_inputs(PDL)
    request = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, LANES)
    if request < tl.load(batch):
        bests = tl.load(block_bests + request * BLOCKS + lane, lane < BLOCKS, other=-_INF)
        best, block = tl.max(bests, 0, return_indices=True)
        finite = tl.abs(best) < _INF
        token = tl.where(finite, tl.load(block_tokens + request * BLOCKS + block), 0)
        row, position = _row_and_position(batch, request)
        ints = settings + row * ROW_STRIDE
        floats = float_settings + row * ROW_STRIDE
        if position >= tl.load(ints + JOIN_LENGTH):
            if all_scores is not None:
                top_k = tl.load(ints + TOP_K)
                top_p = tl.load(floats + TOP_P)
                log_min_p = tl.load(floats + LOG_MIN_P)
                filtered = (top_k > 0) | (top_p < 1) | (log_min_p > -_INF)
                if finite & filtered & (tl.load(floats + TEMPERATURE) > 0):
                    scores = all_scores + 2 * request * SCORES_STRIDE
                    noisy = scores + SCORES_STRIDE
                    token = _filter(token, scores, noisy, top_k, top_p, log_min_p, VOCAB, BLOCK)
                if tl.load(ints + ADJUSTS) != 0:
                    tl.atomic_add(all_seen + row * SEEN_STRIDE + token, PER_OUTPUT, sem="relaxed")
            tl.store(row_tokens + row * ROW_STRIDE + position, token)
        tl.store(out + request, tl.where(finite, token, _FAILED))


def sample(
    logits: Tensor, rows: RequestTable, batch: Tensor, all_argmax: bool, out: Tensor, drafts: Tensor | None = None
) -> None:
    num_requests, vocab_size = logits.shape
    num_blocks = cdiv(vocab_size, _VOCAB_BLOCK)
    scores = None
    if not all_argmax:  # Each request's scores, then the same with noise.
        scores = logits.new_empty(num_requests, 2, num_blocks * _VOCAB_BLOCK, dtype=torch.float32)
    common = {
        "batch": batch,
        "settings": rows.settings,
        "float_settings": rows.float_settings,
        "all_seen": rows.seen,
        "all_scores": scores,
        "block_bests": logits.new_empty(num_requests, num_blocks, dtype=torch.float32),
        "block_tokens": logits.new_empty(num_requests, num_blocks, dtype=torch.int32),
        "VOCAB": vocab_size,
        "ROW_STRIDE": rows.settings.stride(0),
        "SEEN_STRIDE": rows.seen.stride(0),
        "SCORES_STRIDE": num_blocks * _VOCAB_BLOCK,
    }
    launch(
        _score_blocks,
        (num_requests, num_blocks),
        **common,
        logits=logits,
        drafts=drafts,
        all_bias=rows.bias,
        all_allowed=rows.allowed,
        LOGITS_STRIDE=logits.stride(0),
        ALLOWED_STRIDE=rows.allowed.stride(0),
        WIDTH=1 if drafts is None else drafts.shape[1],
        BLOCK=_VOCAB_BLOCK,
        num_warps=8,
    )
    launch(
        _choose,
        (num_requests,),
        **common,
        row_tokens=rows.tokens,
        out=out,
        BLOCKS=num_blocks,
        LANES=padded(num_blocks),
        BLOCK=4096,
        num_warps=1 if all_argmax else 16,
    )
