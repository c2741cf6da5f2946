"""The pieces that every attention kernel is built from. Scores and log-sum-exps are in base 2.

A tile's rows run over tokens, and within a token over GROUP heads that share their keys.
"""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
LN_2 = tl.constexpr(math.log(2))
_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a row with no keys yet subtracts no infinity from itself.


@triton.jit
def tile_rows(row, head_tile, tokens, GROUP: tl.constexpr, HEADS: tl.constexpr):
    """For each of these rows of a tile: its token within the tile, its head, and whether it is real."""
    token = row // GROUP
    head = head_tile * GROUP + row % GROUP
    return token, head, (token < tokens) & (head < HEADS)


@triton.jit
def tile_pages(pages, first, end, KEYS: tl.constexpr, PAGE: tl.constexpr):
    """From a request's row of the page table, the page of each of KEYS positions, or the one page of them all.

    `first` is a multiple of KEYS. Positions from `end` on get page 0.
    """
    if tl.constexpr(PAGE) % KEYS == 0:
        position = first
    else:
        position = first + tl.arange(0, KEYS)
    return tl.load(pages + position // PAGE, position < end, other=0)


@triton.jit
def tile_pointers(
    cache, page, first,
    KEYS: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr,
):  # fmt: skip
    """Pointers to those positions' rows in the cache, given their `tile_pages`."""
    lane = tl.arange(0, KEYS)
    page_start = cache + page.to(tl.int64) * PAGE_STRIDE
    if tl.constexpr(PAGE) % KEYS == 0:
        rows = page_start + first % PAGE * ROW + lane * ROW
    elif tl.constexpr(KEYS) % PAGE == 0:
        rows = page_start + lane % PAGE * ROW
    else:
        rows = page_start + (first + lane) % PAGE * ROW
    return rows


@triton.jit
def load_columns(starts, live, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Rows from the pointers `starts`, padded with zeros: a masked-out NaN would survive a zero weight."""
    d = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + d, live[:, None] & (d < WIDTH), other=0.0)


@triton.jit
def rotate_into(destinations, sources, angles, live, WIDTH: tl.constexpr, HALF_BLOCK: tl.constexpr):
    """RoPE from one vector of row pointers to another, each row with its own angles."""
    HALF: tl.constexpr = WIDTH // 2
    x = load_columns(sources, live, HALF, HALF_BLOCK).to(tl.float32)
    y = load_columns(sources + HALF, live, HALF, HALF_BLOCK).to(tl.float32)
    cos = load_columns(angles, live, HALF, HALF_BLOCK)
    sin = load_columns(angles + HALF, live, HALF, HALF_BLOCK)
    d = tl.arange(0, HALF_BLOCK)[None, :]
    tl.store(destinations[:, None] + d, x * cos - y * sin, live[:, None] & (d < HALF))
    tl.store(destinations[:, None] + HALF + d, y * cos + x * sin, live[:, None] & (d < HALF))


@triton.jit
def slot_offset(slot, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr):
    """Where a slot's row lies in the cache. That of a negative slot must not be touched."""
    unsigned = slot.to(tl.uint32)  # which divides in one instruction
    gap: tl.constexpr = PAGE_STRIDE - PAGE * ROW
    return unsigned.to(tl.int64) * ROW + (unsigned // PAGE).to(tl.int64) * gap


@triton.jit
def start_softmax(ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The state of an online softmax: each row's top score, its sum of weights, and its weighted sum of values."""
    row_max = tl.full((ROWS,), _NO_SCORE, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    return row_max, row_sum, acc


@triton.jit
def _log_and_inverse(power_of_two):
    """Both come from the exponent's bits, where `tl.log2` would take some twenty instructions."""
    bits = power_of_two.to(tl.int32, bitcast=True)
    return ((bits >> 23) - 127).to(tl.float32), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def softmax_weights(row_max, row_sum, scores, scale, value_scales):
    """Add a tile's scores to the softmax. Also returns their weights, and the factor for the earlier values.

    With `value_scales`, which are powers of two, the weights are for values that have not been scaled. The scales
    join the scores, so that the largest weight is still 1, and none that matters underflows in fp16.
    """
    if value_scales is None:
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
        tile_sum = tl.sum(weights, 1)
    else:
        logs, inverses = _log_and_inverse(value_scales)
        scores = scores * scale + logs[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        tile_sum = tl.sum(weights * inverses[None, :], 1)
    rescale = tl.exp2(row_max - new_max)
    return new_max, row_sum * rescale + tile_sum, weights, rescale


@triton.jit
def update_softmax(row_max, row_sum, acc, scores, scale, values, value_scales):
    """Add a tile's scores and values to the softmax."""
    row_max, row_sum, weights, rescale = softmax_weights(row_max, row_sum, scores, scale, value_scales)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return row_max, row_sum, acc


@triton.jit
def add_sinks(row_max, row_sum, acc, sinks):
    """Add one more key for each row, with these scores and a value of 0. A score of -inf changes nothing."""
    new_max = tl.maximum(row_max, sinks)
    rescale = tl.exp2(row_max - new_max)
    return new_max, row_sum * rescale + tl.exp2(sinks - new_max), acc * rescale[:, None]


@triton.jit
def end_softmax(row_max, row_sum, acc):
    """The output and its log-sum-exp: 0 and a hugely negative number for a row that saw no keys."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)
