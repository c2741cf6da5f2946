import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.backends.triton.selection import top_k_bound
from headrace.messages import FAILED
from headrace.ops import request_table as layout
from headrace.ops import sampling as definition
from headrace.ops.request_table import RequestTable

# A kernel can read only those globals that are marked constant.
TOP_K, SEED_LOW, SEED_HIGH = map(tl.constexpr, (layout.TOP_K, layout.SEED_LOW, layout.SEED_HIGH))
JOIN_LENGTH, MIN_LENGTH, ADJUSTS = map(tl.constexpr, (layout.JOIN_LENGTH, layout.MIN_LENGTH, layout.ADJUSTS))
TEMPERATURE, TOP_P, LOG_MIN_P = map(tl.constexpr, (layout.TEMPERATURE, layout.TOP_P, layout.LOG_MIN_P))
REPETITION, FREQUENCY, PRESENCE = map(tl.constexpr, (layout.REPETITION, layout.FREQUENCY, layout.PRESENCE))
IS_STOP, PER_OUTPUT, FAILED_TOKEN = map(tl.constexpr, (layout.IS_STOP, layout.PER_OUTPUT, FAILED))
MIX_A, MIX_B, MIX_C = map(tl.constexpr, (definition.MIX_A, definition.MIX_B, definition.MIX_C))
MASKED, BELOW_ONE = map(tl.constexpr, (layout.MASKED, definition.BELOW_ONE))
INF = tl.constexpr(float("inf"))


@triton.jit
def _fold(bits, SHIFT: tl.constexpr):
    return bits ^ ((bits >> SHIFT) & ((1 << 32 - SHIFT) - 1))


@triton.jit
def _gumbel_noise(ids, seed_low, seed_high, position):
    bits = (_fold(ids * MIX_A + seed_low, 16) * MIX_B) ^ (seed_high + position * MIX_A)
    bits = _fold(_fold(_fold(bits, 15) * MIX_C, 15) * MIX_B, 16)
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, BELOW_ONE)
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _entry(batch, request):
    """A request's row, and the position of the token to be sampled."""
    n, entry = tl.load(batch), batch + 1 + request
    return tl.load(entry).to(tl.int64), tl.load(entry + n) + tl.load(entry + 2 * n)


@triton.jit
def _adjust(scores, seen, bias, floats, may_stop):
    scores += bias
    count, repetition = (seen // PER_OUTPUT).to(tl.float32), tl.load(floats + REPETITION)
    repeated = tl.where(scores > 0, scores / repetition, scores * repetition)
    scores = tl.where(seen - (seen & IS_STOP) != 0, repeated, scores)
    scores -= tl.load(floats + FREQUENCY) * count + tl.where(count > 0, tl.load(floats + PRESENCE), 0.0)
    return tl.where(may_stop | (seen & IS_STOP == 0), scores, -INF)


@triton.jit
def _score_blocks(
    logits, drafts, batch, settings, float_settings, all_seen, all_bias, all_allowed, all_scores, block_bests,
    block_tokens, VOCAB: tl.constexpr, LOGITS_STRIDE: tl.constexpr, ROW_STRIDE: tl.constexpr,
    SEEN_STRIDE: tl.constexpr, ALLOWED_STRIDE: tl.constexpr, SCORES_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The best noisy score in each block of the vocabulary; +inf if a logit there is NaN or +inf."""
    wait_for_inputs(PDL)
    request, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if request < tl.load(batch):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        live = ids < VOCAB
        scores = tl.load(logits + request * LOGITS_STRIDE + ids, live, other=-INF).to(tl.float32)
        broken = (scores != scores) | (scores == INF)
        if all_scores is not None:
            row, position = _entry(batch, request)
            ints, floats = settings + row * ROW_STRIDE, float_settings + row * ROW_STRIDE
            if tl.load(ints + ADJUSTS) != 0:
                at = row * SEEN_STRIDE + ids
                seen, bias = tl.load(all_seen + at, live, other=0), tl.load(all_bias + at, live, other=0.0)
                if drafts is not None:
                    for earlier in range(request - request % WIDTH + 1, request + 1):
                        seen += tl.where(ids == tl.load(drafts + earlier), PER_OUTPUT, 0)
                scores = _adjust(scores, seen, bias, floats, position >= tl.load(ints + MIN_LENGTH))
            # A chunk that ends inside its prompt has no mask yet.
            if (tl.load(ints + MASKED) != 0) & (position >= tl.load(ints + JOIN_LENGTH)):
                words = tl.load(all_allowed + row * ALLOWED_STRIDE + ids // 32, live, other=0)
                scores = tl.where((words >> ids % 32) & 1 != 0, scores, -INF)
            temperature = tl.load(floats + TEMPERATURE)
            if temperature > 0:
                scores /= temperature
                tl.store(all_scores + 2 * request * SCORES_STRIDE + ids, scores, live)
                scores += _gumbel_noise(ids, tl.load(ints + SEED_LOW), tl.load(ints + SEED_HIGH), position)
                tl.store(all_scores + (2 * request + 1) * SCORES_STRIDE + ids, scores, live)
        best, index = tl.max(tl.where(broken, INF, scores), 0, return_indices=True)
        tl.store(block_bests + request * tl.num_programs(1) + block, best)
        tl.store(block_tokens + request * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit
def _filter(token, scores, noisy, top_k, top_p, log_min_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """From the best noisy token overall to the best allowed one. A rejection rules out all that score less."""
    lane = tl.arange(0, BLOCK)
    tops = tl.full((BLOCK,), -INF, tl.float32)
    for first in range(0, VOCAB, BLOCK):
        tops = tl.maximum(tops, tl.load(scores + first + lane, first + lane < VOCAB, other=-INF))
    top = tl.max(tops)
    floor = top + log_min_p
    if top_k > 0:
        floor = tl.maximum(floor, top_k_bound(scores, VOCAB, top_k, BLOCK))
    searching = tl.load(scores + token) < top
    while searching:
        score = tl.load(scores + token)
        masses, masses_above = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        bests, best_tokens = tl.full((BLOCK,), -INF, tl.float32), tl.zeros((BLOCK,), tl.int32)
        for first in range(0, VOCAB, BLOCK):
            ids = first + lane
            values = tl.load(scores + ids, ids < VOCAB, other=-INF)
            weights = tl.where(values >= floor, tl.exp(values - top), 0.0)
            masses += weights
            masses_above += tl.where(values > score, weights, 0.0)
            draws = tl.load(noisy + ids, ids < VOCAB, other=-INF)
            better = (values >= floor) & (values > score) & (draws > bests)
            bests, best_tokens = tl.where(better, draws, bests), tl.where(better, ids, best_tokens)
        if (score >= floor) & ((top_p >= 1) | (tl.sum(masses_above) < top_p * tl.sum(masses))):
            searching = score > top
        else:
            token = tl.min(tl.where(bests == tl.max(bests), best_tokens, VOCAB))
            next_score = tl.load(scores + token)
            searching = (next_score < top) & ((top_p < 1) | (next_score < floor))
    return token


@triton.jit
def _choose(
    batch, settings, float_settings, all_seen, row_tokens, all_scores, block_bests, block_tokens, out,
    VOCAB: tl.constexpr, ROW_STRIDE: tl.constexpr, SEEN_STRIDE: tl.constexpr, SCORES_STRIDE: tl.constexpr,
    BLOCKS: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    request, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    if request < tl.load(batch):
        bests = tl.load(block_bests + request * BLOCKS + lane, lane < BLOCKS, other=-INF)
        best, block = tl.max(bests, 0, return_indices=True)
        finite = tl.abs(best) < INF
        token = tl.where(finite, tl.load(block_tokens + request * BLOCKS + block), 0)
        row, position = _entry(batch, request)
        ints, floats = settings + row * ROW_STRIDE, float_settings + row * ROW_STRIDE
        if position >= tl.load(ints + JOIN_LENGTH):
            if all_scores is not None:
                top_k, top_p, log_min_p = (
                    tl.load(ints + TOP_K),
                    tl.load(floats + TOP_P),
                    tl.load(floats + LOG_MIN_P),
                )
                filtered = (top_k > 0) | (top_p < 1) | (log_min_p > -INF)
                if finite & filtered & (tl.load(floats + TEMPERATURE) > 0):
                    scores = all_scores + 2 * request * SCORES_STRIDE
                    token = _filter(token, scores, scores + SCORES_STRIDE, top_k, top_p, log_min_p, VOCAB, BLOCK)
                if tl.load(ints + ADJUSTS) != 0:
                    tl.atomic_add(all_seen + row * SEEN_STRIDE + token, PER_OUTPUT, sem="relaxed")
            tl.store(row_tokens + row * ROW_STRIDE + position, token)
        tl.store(out + request, tl.where(finite, token, FAILED_TOKEN))


def sample(
    logits: Tensor, rows: RequestTable, batch: Tensor, all_argmax: bool, out: Tensor, drafts: Tensor | None = None
) -> None:
    (requests, vocab), device, block = logits.shape, logits.device, 2048
    blocks = cdiv(vocab, block)
    # Each request's scores, then the same with noise.
    scores = None if all_argmax else torch.empty(requests, 2, blocks * block, dtype=torch.float32, device=device)
    bests = [torch.empty(requests, blocks, dtype=dtype, device=device) for dtype in (torch.float32, torch.int32)]
    state = batch, rows.settings, rows.float_settings, rows.seen
    sizes = {"VOCAB": vocab, "ROW_STRIDE": rows.settings.stride(0), "SEEN_STRIDE": rows.seen.stride(0)}
    sizes["SCORES_STRIDE"] = blocks * block
    launch(
        _score_blocks, (requests, blocks), logits, drafts, *state, rows.bias, rows.allowed, scores, *bests,
        **sizes, LOGITS_STRIDE=logits.stride(0), ALLOWED_STRIDE=rows.allowed.stride(0), BLOCK=block, num_warps=8,
        WIDTH=1 if drafts is None else drafts.shape[1],
    )  # fmt: skip
    launch(
        _choose, (requests,), *state, rows.tokens, scores, *bests, out,
        **sizes, BLOCKS=blocks, LANES=padded(blocks), BLOCK=4096, num_warps=1 if all_argmax else 16,
    )  # fmt: skip
