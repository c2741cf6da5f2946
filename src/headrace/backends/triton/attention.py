"""Paged grouped-query attention, with QK-norm, RoPE and the cache write fused in."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import (
    LOG2_E,
    finish_item,
    load_columns,
    load_rotated,
    slot_offset,
    start_softmax,
    tile_offsets,
    tile_rows,
    update_softmax,
)
from headrace.backends.triton.cache_rows import cache_constants, load_part, store_part
from headrace.backends.triton.launch import hardware, launch, padded, wait_for_inputs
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
from headrace.ops.attention import GqaSpec
from headrace.ops.step import Step


@triton.jit
def _cache_token(
    token_qkv, kv_head, live, k_norm_weight, eps, angles, destination,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write one token's keys and values, for a vector of heads, to the pointers `destination`."""
    key_rows = token_qkv + (HEADS + kv_head) * WIDTH
    keys = load_rotated(key_rows, live, k_norm_weight, eps, angles, WIDTH, BLOCK)
    store_part(destination, live, keys, 0, WIDTH)
    values = load_columns(key_rows + KV_HEADS * WIDTH, live, WIDTH, BLOCK).to(tl.float32)
    store_part(destination, live, values, 1, WIDTH)


@triton.jit
def _rotate_and_cache(
    qkv, queries, cache, rope, q_norm_weight, k_norm_weight, eps, positions, slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROW: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Cache a token's keys and values, and rotate its queries if they are wanted, ROWS heads at a time."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + token)
    angles = rope + tl.load(positions + token) * WIDTH
    token_qkv = qkv + token * (HEADS + 2 * KV_HEADS) * WIDTH
    if slot >= 0:
        if queries is not None:
            for first in tl.static_range(0, HEADS, ROWS):
                head = first + tl.arange(0, ROWS)
                q = load_rotated(token_qkv + head * WIDTH, head < HEADS, q_norm_weight, eps, angles, WIDTH, BLOCK)
                pointers = queries + (token * HEADS + head[:, None]) * WIDTH + d
                tl.store(pointers, q, (head < HEADS)[:, None] & (d < WIDTH))
        for first in tl.static_range(0, KV_HEADS, ROWS):
            head = first + tl.arange(0, ROWS)
            destination = cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW) + head.to(tl.int64) * HEAD_STRIDE
            _cache_token(
                token_qkv, head, head < KV_HEADS, k_norm_weight, eps, angles, destination,
                HEADS, KV_HEADS, WIDTH, BLOCK,
            )  # fmt: skip


@triton.jit
def _attend_keys(
    row_max, row_sum, acc, q, last_visible, cache, pages, start, end, scale,
    WIDTH: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add a range of keys to the softmax. Without MASKED it is whole tiles, which every query sees."""
    for first in range(start, end, KEYS):
        position = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        live = position < end if MASKED else tl.full((KEYS,), True, tl.int1)
        at = tile_offsets(pages, first, live, PAGE, PAGE_STRIDE, ROW)
        keys = load_part(cache + at, live, q.dtype, 0, WIDTH, q.shape[1])
        values = load_part(cache + at, live, q.dtype, 1, WIDTH, q.shape[1])
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if MASKED:
            scores = tl.where(position[None, :] <= last_visible[:, None], scores, -float("inf"))
        row_max, row_sum, acc = update_softmax(row_max, row_sum, acc, scores, scale, values)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["table_stride"])
def _gqa_attention(
    source, cache, rope, q_norm_weight, k_norm_weight, eps, positions, slots,
    out, out_lses, partials, partial_lses, items, arrivals, page_table, table_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, ROW: tl.constexpr,
    DECODE: tl.constexpr, ROWS: tl.constexpr, LIVE_ROWS: tl.constexpr, KEYS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program for each work item and KV head.

    A decode's `source` is the raw projection, and it writes its own key. A prefill's is the rotated queries.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    wait_for_inputs(PDL)
    item = items + tl.program_id(0) // KV_HEADS * ITEM_WORDS
    kv_head = tl.program_id(0) % KV_HEADS
    tokens, request, first_token, position = item_queries(item)
    if tokens > 0:
        start, end = item_keys(item)
        token, head, live = tile_rows(kv_head, tokens, ROWS, GROUP, HEADS)
        pages = page_table + request * table_stride
        head_cache = cache + kv_head.to(tl.int64) * HEAD_STRIDE

        if DECODE:
            token_qkv = source + first_token * (HEADS + 2 * KV_HEADS) * WIDTH
            slot = tl.load(slots + first_token)
            angles = rope + tl.load(positions + first_token) * WIDTH
            q = load_rotated(token_qkv + head * WIDTH, live, q_norm_weight, eps, angles, WIDTH, BLOCK)
            q = q.to(source.dtype.element_ty)
            if (end > position) & (slot >= 0):  # Only the last split holds the new key.
                lane = tl.zeros((1,), tl.int32)
                destination = head_cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW) + lane
                _cache_token(
                    token_qkv, kv_head + lane, lane == 0, k_norm_weight, eps, angles, destination,
                    HEADS, KV_HEADS, WIDTH, BLOCK,
                )  # fmt: skip
            tl.debug_barrier()  # The loop reads that key back.
        else:
            q = load_columns(source + ((first_token + token) * HEADS + head) * WIDTH, live, WIDTH, BLOCK)

        row_max, row_sum, acc = start_softmax(ROWS, BLOCK)
        last_visible = tl.minimum(position + token, end - 1)
        if not DECODE:
            unmasked_end = tl.maximum(tl.minimum(position + 1, end) // KEYS * KEYS, start)
            row_max, row_sum, acc = _attend_keys(
                row_max, row_sum, acc, q, last_visible, head_cache, pages, start, unmasked_end, scale,
                WIDTH, ROW, PAGE, PAGE_STRIDE, KEYS, MASKED=False,
            )  # fmt: skip
            start = unmasked_end
        row_max, row_sum, acc = _attend_keys(
            row_max, row_sum, acc, q, last_visible, head_cache, pages, start, end, scale,
            WIDTH, ROW, PAGE, PAGE_STRIDE, KEYS, MASKED=True,
        )  # fmt: skip
        finish_item(
            out, out_lses, partials, partial_lses, arrivals, item, kv_head, row_max, row_sum, acc,
            GROUP, HEADS, WIDTH, LIVE_ROWS,
        )  # fmt: skip


def gqa_attention(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> Tensor:
    out = qkv.new_empty(len(qkv), spec.heads * spec.rope.shape[1])
    if step.shape.prefills:
        # A prefill's tokens read each other's keys, so those are written in a launch of their own.
        queries = torch.empty_like(out)
        gqa_write(qkv, cache, spec, step, queries=queries)
        _attend(queries, cache, spec, step, decode=False, out=out)
    if step.shape.decodes:
        _attend(qkv, cache, spec, step, decode=True, out=out)
    return out


def gqa_decode_part(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty(len(qkv), spec.heads, spec.rope.shape[1])
    lses = qkv.new_full(out.shape[:2], -torch.inf, dtype=torch.float32)
    _attend(qkv, cache, spec, step, decode=True, out=out, lses=lses)
    return out, lses


def gqa_write(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step, queries: Tensor | None = None) -> None:
    launch(
        _rotate_and_cache,
        (len(qkv),),
        qkv=qkv,
        queries=queries,
        positions=step.positions,
        slots=step.slots,
        **_layer_arguments(cache, spec),
        ROWS=8,
    )


def _attend(
    source: Tensor, cache: Tensor, spec: GqaSpec, step: Step, *, decode: bool, out: Tensor, lses: Tensor | None = None
) -> None:
    """Launch attention for the step's decodes, or for its prefills."""
    slots = step.slots
    if step.has_drafts:  # Entries read each other's keys, so those go first, and the decodes then write nothing.
        gqa_write(source, cache, spec, step)
        slots = step.shared(_no_slots)

    kv_heads = cache.shape[1]
    group = spec.heads // kv_heads
    block = padded(spec.rope.shape[1])
    head_bytes = block * source.itemsize
    tile = tiles.gqa_tile(decode=decode, heads_per_kv_head=group, head_bytes=head_bytes)
    live_rows = padded(group, least=1) if decode else tile.rows
    split = SplitKV(
        min_query_len=1 if decode else 2,
        max_query_len=1 if decode else UNBOUNDED,
        tokens_per_item=1 if decode else tile.rows // group,
        head_tiles=kv_heads,
        target_items=max(tile.programs_per_sm * hardware().num_sms // kv_heads, 1),
        min_split_keys=tile.min_split_keys,
    )
    work = step.shared(plan_work, split)
    launch(
        _gqa_attention,
        (len(work.items) * kv_heads,),
        source=source,
        positions=step.positions,
        slots=slots,
        out=out,
        out_lses=lses,
        **split_scratch(split, rows=live_rows, block=block, device=out.device),
        items=work.items,
        arrivals=work.arrivals,
        page_table=step.page_table,
        table_stride=step.page_table.stride(0),
        scale=spec.scale * LOG2_E,
        **_layer_arguments(cache, spec),
        DECODE=decode,
        ROWS=tile.rows,
        LIVE_ROWS=live_rows,
        KEYS=tile.keys,
        num_warps=tile.num_warps,
        num_stages=tiles.paged_stages(tile_bytes=2 * tile.keys * head_bytes, other_bytes=tile.rows * head_bytes),
    )


def _layer_arguments(cache: Tensor, spec: GqaSpec) -> dict[str, Any]:
    """What both kernels need to know about a layer."""
    width = spec.rope.shape[1]
    arguments: dict[str, Any] = {
        "cache": cache,
        "rope": spec.rope,
        "q_norm_weight": None,
        "k_norm_weight": None,
        "eps": 0.0,
        "HEADS": spec.heads,
        "KV_HEADS": cache.shape[1],
        "WIDTH": width,
        "BLOCK": padded(width),
        "HEAD_STRIDE": cache.stride(1),
        **cache_constants(cache),
    }
    if spec.q_norm and spec.k_norm:
        arguments.update(q_norm_weight=spec.q_norm.weight, k_norm_weight=spec.k_norm.weight, eps=spec.q_norm.eps)
    return arguments


def _no_slots(step: Step) -> Tensor:
    return torch.full_like(step.slots, -1)
