"""Absorbed MLA on the paged latents: over all of a request's keys, or over those that the indexer chose."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import (
    LOG2_E,
    finish_item,
    load_columns,
    slot_offset,
    start_softmax,
    tile_offsets,
    tile_rows,
    update_softmax,
)
from headrace.backends.triton.cache_rows import cache_constants, load_part, rest_of
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.split_kv import (
    ITEM_WORDS,
    UNBOUNDED,
    SplitKV,
    item_keys,
    item_queries,
    plan_work,
    split_scratch,
)
from headrace.backends.triton.tiles import attention as tiles
from headrace.ops.mla_preprocess import MlaQueries
from headrace.ops.step import Step


@triton.jit(do_not_specialize=["table_stride"])
def _absorbed_attention(
    q_latent, q_rope, cache, chosen,
    out, out_lses, partials, partial_lses, items, arrivals, page_table, table_stride, scale,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    LATENT_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr, TOP_K: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each work item and GROUP heads. One load of a latent serves them all, as key and as value."""
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    wait_for_inputs(PDL)
    item = items + tl.program_id(0) // HEAD_TILES * ITEM_WORDS
    head_tile = tl.program_id(0) % HEAD_TILES
    tokens, request, first_token, position = item_queries(item)
    if tokens > 0:
        start, end = item_keys(item)
        token, head, live = tile_rows(head_tile, tokens, ROWS, GROUP, HEADS)
        row = (first_token + token) * HEADS + head
        queries = load_columns(q_latent + row * LATENT, live, LATENT, LATENT_BLOCK)
        rope_queries = load_columns(q_rope + row * ROPE, live, ROPE, ROPE_BLOCK)
        last_visible = tl.minimum(position + token, end - 1)

        row_max, row_sum, acc = start_softmax(ROWS, LATENT_BLOCK)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            if chosen is None:
                real = key < end
                at = tile_offsets(page_table + request * table_stride, first, real, PAGE, PAGE_STRIDE, ROW)
            else:
                slot = tl.load(chosen + first_token * TOP_K + key, key < end, other=-1)
                real = slot >= 0
                at = slot_offset(slot, PAGE, PAGE_STRIDE, ROW)
            latents = load_part(cache + at, real, queries.dtype, 0, LATENT, LATENT_BLOCK)
            rope_keys = load_columns(rest_of(cache + at, rope_queries.dtype, LATENT), real, ROPE, ROPE_BLOCK)
            scores = tl.dot(rope_queries, tl.trans(rope_keys), input_precision="ieee")
            scores = tl.dot(queries, tl.trans(latents), scores, input_precision="ieee")
            if chosen is None:
                visible = key[None, :] <= last_visible[:, None]
            else:
                visible = real[None, :]
            scores = tl.where(visible, scores, -float("inf"))
            row_max, row_sum, acc = update_softmax(row_max, row_sum, acc, scores, scale, latents)
        finish_item(
            out, out_lses, partials, partial_lses, arrivals, item, head_tile, row_max, row_sum, acc,
            GROUP, HEADS, LATENT, ROWS,
        )  # fmt: skip


def absorbed_attention(
    q: MlaQueries,
    cache: Tensor,
    scale: float,
    step: Step,
    requests: int,
    chosen: Tensor | None,
    lses: Tensor | None = None,
) -> Tensor:
    _, heads, latent = q.absorbed.shape
    rope = q.rope.shape[2]
    out = q.absorbed.new_empty(q.absorbed.shape)
    row_bytes = (padded(latent) + padded(rope)) * out.itemsize
    is_sparse = chosen is not None
    top_k = UNBOUNDED if chosen is None else chosen.shape[1]
    num_sms = hardware().num_sms

    def attend(*, decode: bool, short_tile: bool) -> None:
        tile = tiles.absorbed_tile(short=short_tile, row_bytes=row_bytes, itemsize=out.itemsize)
        group = min(heads, tile.rows)
        head_tiles = cdiv(heads, group)
        split = SplitKV(
            min_query_len=1 if decode else 2,
            max_query_len=1 if decode else UNBOUNDED,
            tokens_per_item=1 if decode or is_sparse else tile.rows // group,
            head_tiles=head_tiles,
            target_items=max(tile.programs_per_sm * num_sms // head_tiles, 1),
            min_split_keys=tile.min_split_keys,
            max_keys=top_k,
            max_requests=requests,
        )
        work = step.shared(plan_work, split)
        launch(
            _absorbed_attention,
            (len(work.items) * head_tiles,),
            q_latent=q.absorbed,
            q_rope=q.rope,
            cache=cache,
            chosen=chosen,
            out=out,
            out_lses=lses,
            **split_scratch(split, rows=tile.rows, block=padded(latent), device=out.device),
            items=work.items,
            arrivals=work.arrivals,
            page_table=step.page_table,
            table_stride=step.page_table.stride(0),
            scale=scale * LOG2_E,
            HEADS=heads,
            LATENT=latent,
            ROPE=rope,
            LATENT_BLOCK=padded(latent),
            ROPE_BLOCK=padded(rope),
            **cache_constants(cache),
            TOP_K=top_k,
            GROUP=group,
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.num_warps,
            num_stages=tiles.paged_stages(tile_bytes=tile.keys * row_bytes, other_bytes=tile.rows * row_bytes),
        )

    short_rows = tiles.MLA_ABSORBED_SHORT.rows
    heads_fit_short_tile = heads <= short_rows
    if step.shape.decodes:
        # Few decodes fill the GPU better as short tiles, which are also quicker to merge.
        are_few = step.shape.decodes * heads <= short_rows * num_sms
        attend(decode=True, short_tile=heads_fit_short_tile or are_few)
    if requests > step.shape.decodes:
        # Sparse queries share no keys, so their tile holds one token.
        attend(decode=False, short_tile=heads_fit_short_tile and is_sparse)
    return out
