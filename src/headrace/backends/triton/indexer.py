"""The lightning indexer: index keys, their scores, and an exact top-k."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns, slot_offset, tile_offsets
from headrace.backends.triton.cache_rows import cache_constants, load_part, store_part
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.selection import top_k_bound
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
    SCORES_STRIDE: tl.constexpr, UNSCORED: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Score one work item's keys for its queries within the slab.

    Decodes and prefills share this one tile shape, so a score is the same however a prompt is chunked.
    """
    wait_for_inputs(PDL)
    item = items + tl.program_id(0) * ITEM_WORDS
    head = tl.arange(0, HEAD_BLOCK)
    tokens, request, first_token, position = item_queries(item)
    # A query within the first UNSCORED positions takes every key, and needs no scores.
    token_start = tl.maximum(first_token + tl.maximum(UNSCORED - position, 0), slab_start)
    token_end = tl.minimum(first_token + tokens, slab_end)
    if token_start < token_end:
        start, end = item_keys(item)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            at = tile_offsets(page_table + request * table_stride, first, key < end, PAGE, PAGE_STRIDE, ROW)
            keys = load_part(cache + at, key < end, queries.dtype.element_ty, 0, WIDTH, BLOCK)
            for token in range(token_start, token_end):
                q = load_columns(queries + (token * HEADS + head) * WIDTH, head < HEADS, WIDTH, BLOCK)
                weights = tl.load(inputs + token * INPUT_STRIDE + WIDTH + head, head < HEADS, other=0.0)
                products = tl.dot(keys, tl.trans(q), input_precision="ieee")
                products = tl.where(products < 0, 0.0, products)  # a ReLU that keeps a NaN
                score = tl.sum(products * weights.to(tl.float32)[None, :], 1)
                score = tl.where(score != score, float("inf"), score)
                tl.store(scores + (token - slab_start) * SCORES_STRIDE + key, score, key < end)


@triton.jit(do_not_specialize=["table_stride", "slab_start", "num_requests"])
def _choose_slots(
    scores, chosen, found_scores, found_keys,
    lengths, query_starts, page_table, table_stride, slab_start, num_requests,
    PAGE: tl.constexpr, SCORES_STRIDE: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each query of the slab, which lists the slots of its TOP_K best keys in order of position."""
    wait_for_inputs(PDL)
    token = slab_start + tl.program_id(0)
    lane = tl.arange(0, BLOCK)
    query_ends = tl.load(query_starts + 1 + lane, lane < num_requests, other=token + 1)
    request = tl.sum((query_ends <= token).to(tl.int64))
    is_real = request < num_requests
    pages = page_table + request * table_stride
    length = tl.load(lengths + request, is_real, other=0)
    query_end = tl.load(query_starts + request + 1, is_real, other=token + 1)
    num_keys = length - query_end + token + 1
    row = scores + tl.program_id(0).to(tl.int64) * SCORES_STRIDE
    out = token.to(tl.int64) * TOP_K

    if num_keys <= TOP_K:
        for first in range(0, TOP_K, BLOCK):
            key = first + lane
            slot = tl.load(pages + key // PAGE, key < num_keys) * PAGE + key % PAGE
            tl.store(chosen + out + key, tl.where(key < num_keys, slot, -1), key < TOP_K)
            if found_scores is not None:
                tl.store(found_scores + out + key, tl.load(row + key, key < num_keys), key < num_keys)
                tl.store(found_keys + out + key, key, key < num_keys)
    else:
        # Every key above the bound is taken, and then the earliest of those that tie with it.
        bound = top_k_bound(row, num_keys, TOP_K, BLOCK)
        counts = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, num_keys, BLOCK):
            score = tl.load(row + first + lane, first + lane < num_keys, other=-float("inf"))
            counts += (score > bound).to(tl.int32)
        ties_left = TOP_K - tl.sum(counts)
        taken = 0
        for first in range(0, num_keys, BLOCK):
            key = first + lane
            score = tl.load(row + key, key < num_keys, other=-float("inf"))
            above = score > bound
            tied = (score == bound) & (key < num_keys)
            # One scan counts both: ties in the high half of the word, and the rest in the low half.
            flags = above.to(tl.int32) + (tied.to(tl.int32) << 16)
            running = tl.cumsum(flags)
            totals = tl.sum(flags)
            keep = above | (tied & (running >> 16 <= ties_left))
            place = taken + (running & 0xFFFF) + tl.minimum(running >> 16, ties_left) - 1
            tl.store(chosen + out + place, tl.load(pages + key // PAGE, keep) * PAGE + key % PAGE, keep)
            if found_scores is not None:
                tl.store(found_scores + out + place, score, keep)
                tl.store(found_keys + out + place, key, keep)
            ties = tl.minimum(totals >> 16, ties_left)
            taken = taken + (totals & 0xFFFF) + ties
            ties_left -= ties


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
    found_scores, found_keys = found or (None, None)
    page_size = cache.shape[2]
    max_keys = cdiv(step.page_table.shape[1] * page_size, 16) * 16  # rounded up, to keep the rows aligned
    slab_size = min(max(SCORES_AT_ONCE // max_keys, 1), absorbed.tokens)
    scores = queries.new_empty(slab_size, max_keys, dtype=torch.float32)

    tile = tiles.INDEXER_FP32 if queries.itemsize == 4 else tiles.INDEXER
    split = SplitKV(
        min_query_len=1,
        max_query_len=UNBOUNDED,
        tokens_per_item=tile.rows,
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
            KEYS=tile.keys,
            num_warps=tile.num_warps,
            num_stages=2,
        )
        launch(
            _choose_slots,
            (slab_end - slab_start,),
            scores=scores,
            chosen=chosen,
            found_scores=found_scores,
            found_keys=found_keys,
            lengths=step.lengths,
            query_starts=step.query_starts,
            page_table=step.page_table,
            table_stride=step.page_table.stride(0),
            slab_start=slab_start,
            num_requests=step.shape.requests,
            PAGE=page_size,
            SCORES_STRIDE=max_keys,
            TOP_K=spec.top_k,
            BLOCK=4096 if found else 8192,
            num_warps=16,
        )
    return chosen
