"""The pieces that every attention kernel is built from. Scores and log-sum-exps are in base 2.

A tile's rows run over tokens, and within a token over GROUP heads that share their keys.
"""

import math

import triton
import triton.language as tl

from headrace.backends.triton.split_kv import item_queries, item_split

LOG2_E = math.log2(math.e)
_LN_2 = tl.constexpr(math.log(2))
_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a row with no keys yet subtracts no infinity from itself.
_MERGED_AT_ONCE = tl.constexpr(8192)  # values; one program merges alone, and each load is a round trip


@triton.jit
def tile_rows(head_tile, tokens, ROWS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr):
    """Each row's token within the tile, its head, and whether it is real."""
    row = tl.arange(0, ROWS)
    token = row // GROUP
    head = head_tile * GROUP + row % GROUP
    return token, head, (token < tokens) & (head < HEADS)


@triton.jit
def cache_offsets(pages, positions, live, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """Where a request's positions lie in the cache, given its row of the page table."""
    page = tl.load(pages + positions // PAGE, live, other=0)
    return page.to(tl.int64) * PAGE_STRIDE + positions % PAGE * WIDTH


@triton.jit
def tile_offsets(pages, first, live, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    """The same for a tile of consecutive positions that starts on a multiple of its size."""
    lane = tl.arange(0, live.shape[0])
    if tl.constexpr(PAGE) % live.shape[0] == 0:
        offsets = cache_offsets(pages, first, True, PAGE, PAGE_STRIDE, WIDTH) + lane * WIDTH
    else:
        offsets = cache_offsets(pages, first + lane, live, PAGE, PAGE_STRIDE, WIDTH)
    return offsets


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
def slot_offset(slot, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, WIDTH: tl.constexpr):
    return (slot // PAGE).to(tl.int64) * PAGE_STRIDE + slot % PAGE * WIDTH


@triton.jit
def load_rotated(starts, live, norm_weight, eps, angles, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Rows of WIDTH values from the pointers `starts`, under RMSNorm if it has a weight, and then RoPE."""
    HALF: tl.constexpr = WIDTH // 2
    d = tl.arange(0, BLOCK)
    partner = (d + HALF) % WIDTH
    mask = live[:, None] & (d < WIDTH)[None, :]
    x = tl.load(starts[:, None] + d[None, :], mask, other=0.0).to(tl.float32)
    y = tl.load(starts[:, None] + partner[None, :], mask, other=0.0).to(tl.float32)
    if norm_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        x *= inverse_rms * tl.load(norm_weight + d, d < WIDTH, other=0.0).to(tl.float32)[None, :]
        y *= inverse_rms * tl.load(norm_weight + partner).to(tl.float32)[None, :]
    cos = tl.load(angles + d % HALF)
    sin = tl.load(angles + HALF + d % HALF)
    return x * cos[None, :] + y * tl.where(d < HALF, -sin, sin)[None, :]


@triton.jit
def start_softmax(ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The state of an online softmax: each row's top score, its sum of weights, and its weighted sum of values."""
    row_max = tl.full((ROWS,), _NO_SCORE, tl.float32)
    row_sum = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    return row_max, row_sum, acc


@triton.jit
def update_softmax(row_max, row_sum, acc, scores, scale, values):
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@triton.jit
def end_softmax(row_max, row_sum, acc):
    """The output and its log-sum-exp: 0 and a hugely negative number for a row that saw no keys."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def _store_rows(
    out, out_lses, item, head_tile, result, lse, column,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    tokens, _, first_token, _ = item_queries(item)
    token, head, live = tile_rows(head_tile, tokens, result.shape[0], GROUP, HEADS)
    row = (first_token + token) * HEADS + head
    pointers = out + row[:, None] * WIDTH + column[None, :]
    tl.store(pointers, result, live[:, None] & (column < WIDTH)[None, :])
    if out_lses is not None:  # Outside the kernels they are natural logarithms.
        tl.store(out_lses + row, lse * _LN_2, live)


@triton.jit
def finish_item(
    out, out_lses, partials, partial_lses, arrivals, item, head_tile, row_max, row_sum, acc,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, LIVE_ROWS: tl.constexpr,
):  # fmt: skip
    """Write a tile's output to [tokens, HEADS, WIDTH], by way of scratch if its keys were split."""
    BLOCK: tl.constexpr = acc.shape[1]
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    result, lse = end_softmax(row_max, row_sum, acc)
    split, num_splits, slot = item_split(item)
    d = tl.arange(0, BLOCK)
    if num_splits == 1:
        _store_rows(out, out_lses, item, head_tile, result, lse, d, GROUP, HEADS, WIDTH)
    else:
        first = slot * HEAD_TILES + head_tile
        row = tl.arange(0, acc.shape[0])
        at = (first + split * HEAD_TILES) * LIVE_ROWS + row
        tl.store(partials + at[:, None] * BLOCK + d[None, :], result, (row < LIVE_ROWS)[:, None])
        tl.store(partial_lses + at, lse, row < LIVE_ROWS)
        tl.debug_barrier()  # All this program's stores come before the one thread that announces them.
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == num_splits - 1:
            tl.store(arrivals + first, 0)
            _merge_splits(
                out, out_lses, partials, partial_lses, item, head_tile, first, num_splits,
                GROUP, HEADS, WIDTH, LIVE_ROWS, BLOCK,
            )  # fmt: skip


@triton.jit
def _merge_splits(
    out, out_lses, partials, partial_lses, item, head_tile, first, num_splits,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Merge a tile's splits by their log-sum-exps, and write its output."""
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    COLUMNS: tl.constexpr = min(BLOCK, _MERGED_AT_ONCE // ROWS)
    SPLITS: tl.constexpr = min(32, _MERGED_AT_ONCE // (ROWS * COLUMNS))
    for first_column in range(0, BLOCK, COLUMNS):
        column = first_column + tl.arange(0, COLUMNS)
        row_max, row_sum, acc = start_softmax(ROWS, COLUMNS)
        for first_split in range(0, num_splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)
            at = (first + split * HEAD_TILES)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
            live = (split < num_splits)[:, None]
            # Other SMs wrote these, so this one's L1 cache must not answer.
            lses = tl.load(partial_lses + at, live, other=-float("inf"), cache_modifier=".cg")
            pointers = partials + at[:, :, None] * BLOCK + column[None, None, :]
            values = tl.load(pointers, live[:, :, None], other=0.0, cache_modifier=".cg")
            new_max = tl.maximum(row_max, tl.max(lses, 0))
            weights = tl.exp2(lses - new_max[None, :])
            rescale = tl.exp2(row_max - new_max)
            acc = acc * rescale[:, None] + tl.sum(weights[:, :, None] * values, 0)
            row_sum = row_sum * rescale + tl.sum(weights, 0)
            row_max = new_max
        result, lse = end_softmax(row_max, row_sum, acc)
        _store_rows(out, out_lses, item, head_tile, result, lse, column, GROUP, HEADS, WIDTH)
