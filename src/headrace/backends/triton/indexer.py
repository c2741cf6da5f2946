"""The lightning indexer: index keys, and their scores for each query."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns, slot_offset, tile_pages, tile_pointers, tile_rows
from headrace.backends.triton.cache_rows import cache_constants, load_unscaled, part_scales, queries_for_fp8, store_part
from headrace.backends.triton.indexer_top_k import choose_slots, shortlist_words
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.split_kv import ITEM_WORDS, UNBOUNDED, SplitKV, item_keys, item_queries, plan_work
from headrace.backends.triton.tiles import attention as tiles
from headrace.ops.indexer import IndexerSpec
from headrace.ops.mla_absorbed import Absorbed
from headrace.ops.step import Step

SCORES_AT_ONCE = 2**27  # Queries are scored in slabs, so that the workspace is at most this many floats.


@triton.jit
def _rotate_and_cache_index(
    queries, inputs, norm_weight, norm_bias, rope, positions, slots, rotated, cache, eps,
    QUERY_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each token: its key's LayerNorm, RoPE and cache write, then its queries' RoPE, all in fp32."""
    HALF: tl.constexpr = ROPE // 2
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    angles = rope + tl.load(positions + token) * ROPE
    if slot != -1:
        # RoPE mixes each dimension with a partner. Past the rotated dimensions the angle is zero.
        partner = (d + HALF) % ROPE
        cos = tl.load(angles + d % HALF, d < ROPE, other=1.0)
        sin = tl.load(angles + HALF + d % HALF, d < ROPE, other=0.0) * tl.where(d < HALF, -1.0, 1.0)

        raw = inputs + token * INPUT_STRIDE
        key = tl.load(raw + d, d < WIDTH, other=0.0).to(tl.float32)
        mean = tl.sum(key) / WIDTH
        key = tl.where(d < WIDTH, key - mean, 0.0)
        inverse_std = tl.rsqrt(tl.sum(key * key) / WIDTH + eps)
        key = key * inverse_std * tl.load(norm_weight + d, d < WIDTH).to(tl.float32)
        key += tl.load(norm_bias + d, d < WIDTH).to(tl.float32)
        partner_key = (tl.load(raw + partner).to(tl.float32) - mean) * inverse_std
        partner_key *= tl.load(norm_weight + partner).to(tl.float32)
        partner_key += tl.load(norm_bias + partner).to(tl.float32)
        slot_vector = slot + tl.zeros((1,), tl.int32)
        destination = cache + slot_offset(slot_vector, PAGE, PAGE_STRIDE, ROW)
        store_part(destination, slot_vector >= 0, (key * cos + partner_key * sin)[None, :], 0, WIDTH)

        head = tl.arange(0, HEAD_BLOCK)[:, None]
        rows = queries + token * QUERY_STRIDE + head * WIDTH
        live = (head < HEADS) & (d < WIDTH)[None, :]
        q = tl.load(rows + d[None, :], live).to(tl.float32) * cos[None, :]
        q += tl.load(rows + partner[None, :], live).to(tl.float32) * sin[None, :]
        tl.store(rotated + (token * HEADS + head) * WIDTH + d[None, :], q, live)


@triton.jit(do_not_specialize=["table_stride", "slab_start", "slab_end"])
def _index_scores(
    queries, inputs, cache, scores, items, page_table, table_stride, slab_start, slab_end,
    INPUT_STRIDE: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr,
    SCORES_STRIDE: tl.constexpr, UNSCORED: tl.constexpr,
    TOKENS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Score one work item's keys for its queries within the slab.

    Decodes and prefills share this one tile shape, so a score is the same however a prompt is chunked.
    """
    IS_FP8: tl.constexpr = cache.dtype.element_ty == tl.uint8
    wait_for_inputs(PDL)
    item = items + tl.program_id(0) * ITEM_WORDS
    tokens, request, first_token, position = item_queries(item)
    start, end = item_keys(item, KEYS)
    # A query within the first UNSCORED positions takes every key, and needs no scores.
    token_start = tl.maximum(first_token + tl.maximum(UNSCORED - position, 0), slab_start)
    token_end = tl.minimum(first_token + tokens, slab_end)
    if token_start < token_end:
        pages = page_table + request * table_stride
        page = tile_pages(pages, start, end, KEYS, PAGE)
        row_token, head, live = tile_rows(tl.arange(0, TOKENS * HEAD_BLOCK), 0, tokens, HEAD_BLOCK, HEADS)
        row_token += first_token
        q = load_columns(queries + (row_token * HEADS + head) * WIDTH, live, WIDTH, BLOCK)
        weights = tl.load(inputs + row_token * INPUT_STRIDE + WIDTH + head, live, other=0.0).to(tl.float32)
        if IS_FP8:  # Scales are positive, so they pass through the ReLU.
            q, q_scales = queries_for_fp8(q)
            weights *= q_scales
        token = first_token + tl.arange(0, TOKENS)
        is_scored = (token >= token_start) & (token < token_end)
        score_rows = scores + (token - slab_start) * SCORES_STRIDE

        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            rows = tile_pointers(cache, page, first, KEYS, PAGE, PAGE_STRIDE, ROW)
            page = tile_pages(pages, first + KEYS, end, KEYS, PAGE)
            keys = load_unscaled(rows, key < end, q.dtype, 0, WIDTH, BLOCK)
            products = tl.dot(keys, tl.trans(q), input_precision="ieee")
            by_head = tl.maximum(products, 0.0, propagate_nan=tl.PropagateNan.ALL) * weights[None, :]
            score = tl.sum(tl.reshape(by_head, (KEYS, TOKENS, HEAD_BLOCK)), 2)
            if IS_FP8:
                score *= part_scales(rows, key < end, 0)[:, None]
            score = tl.where(score != score, float("inf"), score)
            tl.store(score_rows[None, :] + key[:, None], score, is_scored[None, :] & (key < end)[:, None])


def _constants(queries: Tensor, inputs: Tensor, cache: Tensor) -> dict[str, int]:
    _, heads, width = queries.shape
    return {
        "INPUT_STRIDE": inputs.stride(0),
        "HEADS": heads,
        "WIDTH": width,
        "HEAD_BLOCK": padded(heads),
        "BLOCK": padded(width),
        **cache_constants(cache),
    }


def index_preprocess(queries: Tensor, inputs: Tensor, cache: Tensor, spec: IndexerSpec, step: Step) -> Tensor:
    norm = spec.key_norm
    rotated = queries.new_empty(queries.shape).unflatten(1, (-1, len(norm.weight)))
    launch(
        _rotate_and_cache_index,
        (len(queries),),
        queries=queries,
        inputs=inputs,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        rope=spec.rope,
        positions=step.positions,
        slots=step.slots,
        rotated=rotated,
        cache=cache,
        eps=norm.eps,
        QUERY_STRIDE=queries.stride(0),
        ROPE=spec.rope.shape[1],
        **_constants(rotated, inputs, cache),
        num_warps=8,
    )
    return rotated


def lightning_index(
    queries: Tensor,
    inputs: Tensor,
    cache: Tensor,
    spec: IndexerSpec,
    step: Step,
    absorbed: Absorbed,
    found: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    chosen = step.slots.new_empty(absorbed.tokens, spec.top_k)
    if not absorbed.tokens:
        return chosen
    page_size = cache.shape[2]
    max_keys = cdiv(step.page_table.shape[1] * page_size, 16) * 16  # rounded up, to keep the rows aligned
    slab_size = min(max(SCORES_AT_ONCE // (max_keys + shortlist_words()), 1), absorbed.tokens)
    scores = queries.new_empty(slab_size, max_keys, dtype=torch.float32)

    _, heads, width = queries.shape
    key_bytes = padded(width) * queries.itemsize
    tile = tiles.indexer_tile(heads=heads, itemsize=queries.itemsize)
    split = SplitKV(
        min_query_len=1,
        max_query_len=UNBOUNDED,
        tokens_per_item=tile.rows // padded(heads),
        keys_per_tile=tile.keys,
        head_tiles=1,
        target_items=tile.programs_per_sm * hardware().num_sms * cdiv(absorbed.tokens, slab_size),
        min_split_keys=tile.min_split_keys,
        max_requests=absorbed.requests,
    )
    work = step.shared(plan_work, split)
    for slab_start in range(0, absorbed.tokens, slab_size):
        slab_end = min(slab_start + slab_size, absorbed.tokens)
        launch(
            _index_scores,
            (len(work.items),),
            queries=queries,
            inputs=inputs,
            cache=cache,
            scores=scores,
            items=work.items,
            page_table=step.page_table,
            table_stride=step.page_table.stride(0),
            slab_start=slab_start,
            slab_end=slab_end,
            **_constants(queries, inputs, cache),
            SCORES_STRIDE=max_keys,
            UNSCORED=0 if found else spec.top_k,
            TOKENS=split.tokens_per_item,
            KEYS=tile.keys,
            num_warps=tile.num_warps,
            num_stages=tiles.num_stages(tile, key_bytes=key_bytes, other_bytes=tile.rows * key_bytes),
        )
        slab = scores[: slab_end - slab_start]
        choose_slots(slab, step, chosen, slab_start=slab_start, page_size=page_size, found=found)
    return chosen
