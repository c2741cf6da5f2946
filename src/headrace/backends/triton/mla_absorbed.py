"""Absorbed MLA on the paged latents: over all of a request's keys, or over those that the indexer chose."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import (
    LOG2_E,
    load_columns,
    slot_offset,
    softmax_weights,
    start_softmax,
    tile_pages,
    tile_pointers,
    tile_rows,
)
from headrace.backends.triton.cache_rows import (
    cache_constants,
    is_fp8,
    load_values,
    part_scales,
    queries_for_fp8,
    rest_of,
)
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.split_kv import (
    ITEM_WORDS,
    UNBOUNDED,
    SplitKV,
    item_keys,
    item_queries,
    plan_work,
)
from headrace.backends.triton.split_results import allocate_results, finish_item, merge_splits
from headrace.backends.triton.tiles import attention as tiles
from headrace.ops.mla_preprocess import MlaQueries
from headrace.ops.step import Step


@triton.jit
def _dot(a, b, acc, TRANSPOSED: tl.constexpr):
    """`a @ b + acc`. Hopper's tensor cores want 64 rows, which a product with fewer has when it is transposed."""
    if TRANSPOSED:
        product = tl.trans(tl.dot(tl.trans(b), tl.trans(a), tl.trans(acc), input_precision="ieee"))
    else:
        product = tl.dot(a, b, acc, input_precision="ieee")
    return product


@triton.jit
def _chosen_slots(chosen, first, KEYS: tl.constexpr, TOP_K: tl.constexpr):
    key = first + tl.arange(0, KEYS)
    if tl.constexpr(TOP_K) % KEYS == 0:
        slots = tl.load(chosen + key)
    else:
        slots = tl.load(chosen + key, key < TOP_K, other=-1)
    return slots


@triton.jit(do_not_specialize=["table_stride"])
def _absorbed_attention(
    q_latent, q_rope, cache, chosen,
    out, out_lses, partials, partial_lses, items, page_table, table_stride, scale,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    LATENT_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr, TOP_K: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each work item and GROUP heads. One load of a latent serves them all, as key and as value."""
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    IS_FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    wait_for_inputs(PDL)
    item = items + tl.program_id(0) // HEAD_TILES * ITEM_WORDS
    head_tile = tl.program_id(0) % HEAD_TILES
    tokens, request, first_token, position = item_queries(item)
    start, end = item_keys(item, KEYS)
    if tokens > 0:
        token, head, live = tile_rows(tl.arange(0, ROWS), head_tile, tokens, GROUP, HEADS)
        row = (first_token + token) * HEADS + head
        queries = load_columns(q_latent + row * LATENT, live, LATENT, LATENT_BLOCK)
        rope_queries = load_columns(q_rope + row * ROPE, live, ROPE, ROPE_BLOCK)
        query_scales = tl.full((ROWS,), 1.0, tl.float32)
        # Queries that are changed stay in registers, where a tall tile has no room for them.
        if IS_FP8 and ROWS < 64:
            queries, query_scales = queries_for_fp8(queries)
        last_visible = tl.minimum(position + token, end - 1)

        row_max, row_sum, acc = start_softmax(ROWS, LATENT_BLOCK)
        for first in tl.range(start, end, KEYS, num_stages=STAGES):
            key = first + tl.arange(0, KEYS)
            if chosen is None:
                real = key < end
                page = tile_pages(page_table + request * table_stride, first, end, KEYS, PAGE)
                rows = tile_pointers(cache, page, first, KEYS, PAGE, PAGE_STRIDE, ROW)
            else:
                slots = _chosen_slots(chosen + first_token * TOP_K, first, KEYS, TOP_K)
                real = slots >= 0
                rows = cache + slot_offset(slots, PAGE, PAGE_STRIDE, ROW)
            latents = load_values(rows, real, queries.dtype, 0, LATENT, LATENT_BLOCK)
            rope_rows = rest_of(rows, rope_queries.dtype, LATENT)
            rope_keys = tl.trans(load_columns(rope_rows, real, ROPE, ROPE_BLOCK))
            latent_scales = None
            if IS_FP8:
                latent_scales = part_scales(rows, real, 0)

            # Both conditions always hold, and steer Triton. It puts a branch after the loads of the next
            # tile, which then arrive during this one's arithmetic even with room for only two tiles.
            if first < end:
                weights = tl.full((ROWS, KEYS), first, latents.dtype)  # A constant would take shared memory.
                rescale = tl.zeros((ROWS,), tl.float32)
                # Where it sees one product feed another, every warpgroup repeats the first.
                # Hidden in a branch, the keys are shared out among them.
                if first >= start:
                    zeros = tl.zeros((ROWS, KEYS), tl.float32)
                    scores = _dot(queries, tl.trans(latents), zeros, TRANSPOSED) * scale
                    if latent_scales is not None:
                        scores *= query_scales[:, None] * latent_scales[None, :]
                    scores += _dot(rope_queries, rope_keys, zeros, TRANSPOSED) * scale
                    if chosen is None:
                        visible = key[None, :] <= last_visible[:, None]
                    else:
                        visible = real[None, :]
                    scores = tl.where(visible, scores, -float("inf"))
                    row_max, row_sum, exact_weights, rescale = softmax_weights(
                        row_max, row_sum, scores, 1.0, latent_scales
                    )
                    weights = exact_weights.to(latents.dtype)
                acc = _dot(weights, latents, acc * rescale[:, None], TRANSPOSED)
        finish_item(
            out, out_lses, partials, partial_lses, None, item, head_tile, row_max, row_sum, acc,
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
        tile = tiles.absorbed_tile(short=short_tile, row_bytes=row_bytes, itemsize=out.itemsize, is_fp8=is_fp8(cache))
        group = min(heads, tile.rows)
        head_tiles = cdiv(heads, group)
        split = SplitKV(
            min_query_len=1 if decode else 2,
            max_query_len=1 if decode else UNBOUNDED,
            tokens_per_item=1 if decode or is_sparse else tile.rows // group,
            keys_per_tile=tile.keys,
            head_tiles=head_tiles,
            target_items=max(tile.programs_per_sm * num_sms // head_tiles, 1),
            min_split_keys=tile.min_split_keys,
            max_keys=top_k,
            max_requests=requests,
        )
        work = step.shared(plan_work, split)
        results = allocate_results(out, lses, split, live_rows=tile.rows)
        launch(
            _absorbed_attention,
            (len(work.items) * head_tiles,),
            q_latent=q.absorbed,
            q_rope=q.rope,
            cache=cache,
            chosen=chosen,
            **results._asdict(),
            items=work.items,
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
            TRANSPOSED=tile.transposed,
            STAGES=tiles.num_stages(tile, key_bytes=row_bytes, other_bytes=tile.rows * row_bytes),
            num_warps=tile.num_warps,
        )
        merge_splits(results, work, group=group)

    short_rows = tiles.SHORT_ROWS
    heads_fit_short_tile = heads <= short_rows
    if step.shape.decodes:
        # Few decodes fill the GPU better as short tiles.
        are_few = step.shape.decodes * heads <= short_rows * num_sms
        attend(decode=True, short_tile=heads_fit_short_tile or are_few)
    if requests > step.shape.decodes:
        # Sparse queries share no keys, so their tile holds one token.
        attend(decode=False, short_tile=heads_fit_short_tile and is_sparse)
    return out
