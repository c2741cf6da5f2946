"""Writes a work item's result: to the output, or to scratch if its keys were split, and from there merged.

The last split to finish can do the merge alone, which saves a launch. That takes a round trip to memory for every
few thousand values, so large tiles are merged in a launch of their own, in which each split does a share.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import LN_2, end_softmax, start_softmax, tile_rows
from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.backends.triton.split_kv import (
    ITEM_WORDS,
    SplitKV,
    WorkList,
    item_queries,
    item_split,
)

_MERGED_AT_ONCE = tl.constexpr(8192)  # values, over all the splits that are read together


@triton.jit
def _store_rows(
    out, out_lses, item, head_tile, result, lse, first_row, first_column,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Write a piece of a tile to the output, which is [tokens, HEADS, WIDTH]."""
    tokens, _, first_token, _ = item_queries(item)
    row = first_row + tl.arange(0, result.shape[0])
    column = first_column + tl.arange(0, result.shape[1])
    token, head, live = tile_rows(row, head_tile, tokens, GROUP, HEADS)
    at = (first_token + token) * HEADS + head
    pointers = out + at[:, None] * WIDTH + column[None, :]
    tl.store(pointers, result, live[:, None] & (column < WIDTH)[None, :])
    if out_lses is not None:  # Outside the kernels they are natural logarithms.
        tl.store(out_lses + at, lse * LN_2, live & (first_column == 0))


@triton.jit
def _merge_pieces(
    out, out_lses, partials, partial_lses, item, head_tile, first_piece, piece_step,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    LIVE_ROWS: tl.constexpr, BLOCK: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """Merge some pieces of a tile by their log-sum-exps, reading SPLITS splits at a time."""
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    COLUMNS: tl.constexpr = min(BLOCK, _MERGED_AT_ONCE // SPLITS)
    ROWS: tl.constexpr = min(LIVE_ROWS, _MERGED_AT_ONCE // (SPLITS * COLUMNS))
    PIECES_ACROSS: tl.constexpr = BLOCK // COLUMNS
    _, num_splits, slot = item_split(item)
    for piece in range(first_piece, LIVE_ROWS // ROWS * PIECES_ACROSS, piece_step):
        first_row = piece // PIECES_ACROSS * ROWS
        first_column = piece * COLUMNS % BLOCK
        row = first_row + tl.arange(0, ROWS)
        column = first_column + tl.arange(0, COLUMNS)
        row_max, row_sum, acc = start_softmax(ROWS, COLUMNS)
        for first_split in range(0, num_splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)
            at = ((slot + split) * HEAD_TILES + head_tile)[:, None] * LIVE_ROWS + row[None, :]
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
        _store_rows(
            out, out_lses, item, head_tile, result, lse, first_row, first_column,
            GROUP, HEADS, WIDTH,
        )  # fmt: skip


@triton.jit
def finish_item(
    out, out_lses, partials, partial_lses, arrivals, item, head_tile, row_max, row_sum, acc,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, LIVE_ROWS: tl.constexpr,
):  # fmt: skip
    """Write a tile's result. With `arrivals` its last split merges, and without, `merge_splits` must follow."""
    BLOCK: tl.constexpr = acc.shape[1]
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    SPLITS: tl.constexpr = min(32, max(2, _MERGED_AT_ONCE // (LIVE_ROWS * BLOCK)))
    result, lse = end_softmax(row_max, row_sum, acc)
    split, num_splits, slot = item_split(item)
    if num_splits == 1:
        _store_rows(out, out_lses, item, head_tile, result, lse, 0, 0, GROUP, HEADS, WIDTH)
    else:
        row = tl.arange(0, acc.shape[0])
        d = tl.arange(0, BLOCK)
        at = ((slot + split) * HEAD_TILES + head_tile) * LIVE_ROWS + row
        tl.store(partials + at[:, None] * BLOCK + d[None, :], result, (row < LIVE_ROWS)[:, None])
        tl.store(partial_lses + at, lse, row < LIVE_ROWS)
        if arrivals is not None:
            counter = arrivals + slot * HEAD_TILES + head_tile
            tl.debug_barrier()  # All this program's stores come before the one thread that announces them.
            if tl.atomic_add(counter, 1, sem="acq_rel") == num_splits - 1:
                tl.store(counter, 0)
                _merge_pieces(
                    out, out_lses, partials, partial_lses, item, head_tile, 0, 1,
                    GROUP, HEADS, WIDTH, LIVE_ROWS, BLOCK, SPLITS,
                )  # fmt: skip


@triton.jit
def _merge_splits(
    out, out_lses, partials, partial_lses, items,
    GROUP: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    LIVE_ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each of the attention's. The more splits a tile has, the smaller the pieces that they take."""
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    wait_for_inputs(PDL)
    item = items + tl.program_id(0) // HEAD_TILES * ITEM_WORDS
    head_tile = tl.program_id(0) % HEAD_TILES
    split, num_splits, _ = item_split(item)
    if num_splits > 16:
        _merge_pieces(
            out, out_lses, partials, partial_lses, item, head_tile, split, num_splits,
            GROUP, HEADS, WIDTH, LIVE_ROWS, BLOCK, SPLITS=64,
        )  # fmt: skip
    elif num_splits > 4:
        _merge_pieces(
            out, out_lses, partials, partial_lses, item, head_tile, split, num_splits,
            GROUP, HEADS, WIDTH, LIVE_ROWS, BLOCK, SPLITS=16,
        )  # fmt: skip
    elif num_splits > 1:
        _merge_pieces(
            out, out_lses, partials, partial_lses, item, head_tile, split, num_splits,
            GROUP, HEADS, WIDTH, LIVE_ROWS, BLOCK, SPLITS=4,
        )  # fmt: skip


class Results(NamedTuple):
    """Where `finish_item` writes. The fields are named as the kernels' arguments are."""

    out: Tensor  # [tokens, heads, width]
    out_lses: Tensor | None  # [tokens, heads]
    partials: Tensor  # [scratch slots, head tiles, live rows, padded width]
    partial_lses: Tensor  # [scratch slots, head tiles, live rows]


def allocate_results(out: Tensor, lses: Tensor | None, split: SplitKV, *, live_rows: int) -> Results:
    """Add the scratch in which splits leave the first `live_rows` of their tiles."""
    shape = (split.scratch_slots, split.head_tiles, live_rows)
    return Results(
        out=out,
        out_lses=lses,
        partials=out.new_empty(*shape, padded(out.shape[2]), dtype=torch.float32),
        partial_lses=out.new_empty(shape, dtype=torch.float32),
    )


def merge_splits(results: Results, work: WorkList, *, group: int) -> None:
    """Merge what an attention launch without `arrivals` has left in scratch."""
    _, head_tiles, live_rows, block = results.partials.shape
    _, heads, width = results.out.shape
    launch(
        _merge_splits,
        (len(work.items) * head_tiles,),
        **results._asdict(),
        items=work.items,
        GROUP=group,
        HEADS=heads,
        WIDTH=width,
        LIVE_ROWS=live_rows,
        BLOCK=block,
    )
