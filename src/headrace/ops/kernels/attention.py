import triton
import triton.language as tl
from torch import Tensor

from headrace.ops.attention import GqaSpec
from headrace.ops.kernels.attention_parts import (
    LOG2_E,
    cache_offsets,
    finish_item,
    load_columns,
    load_rotated,
    paged_stages,
    slot_offset,
    split_scratch,
    start_softmax,
    tile_offsets,
    tile_rows,
    update_softmax,
)
from headrace.ops.kernels.launch import hardware, launch, padded, wait_for_inputs
from headrace.ops.kernels.work_list import ITEM_WORDS, UNBOUNDED, Cut, item_keys, item_queries, plan_work
from headrace.ops.step import Step


@triton.jit
def _cache_token(
    token_qkv, kv_head, live, k_gain, eps, angles, destination,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write one token's keys and values, for a vector of heads, to the pointers `destination`."""
    d = tl.arange(0, BLOCK)[None, :]
    mask, keys = live[:, None] & (d < WIDTH), token_qkv + (HEADS + kv_head) * WIDTH
    tl.store(destination[:, None] + d, load_rotated(keys, live, k_gain, eps, angles, WIDTH, BLOCK), mask)
    tl.store(destination[:, None] + WIDTH + d, tl.load(keys[:, None] + KV_HEADS * WIDTH + d, mask), mask)


@triton.jit
def _rotate_and_cache(
    qkv, queries, cache, rope, q_gain, k_gain, eps, positions, slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A prompt's tokens read each other's keys, so those are written in a launch of their own."""
    wait_for_inputs(PDL)
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    slot, angles = tl.load(slots + token), rope + tl.load(positions + token) * WIDTH
    token_qkv = qkv + token * (HEADS + 2 * KV_HEADS) * WIDTH
    if slot >= 0:
        for first in tl.static_range(0, HEADS, ROWS):
            head = first + tl.arange(0, ROWS)
            q = load_rotated(token_qkv + head * WIDTH, head < HEADS, q_gain, eps, angles, WIDTH, BLOCK)
            tl.store(
                queries + (token * HEADS + head[:, None]) * WIDTH + d,
                q,
                (head < HEADS)[:, None] & (d < WIDTH),
            )
        for first in tl.static_range(0, KV_HEADS, ROWS):
            head = first + tl.arange(0, ROWS)
            to = cache + slot_offset(slot, PAGE, PAGE_STRIDE, 2 * WIDTH) + head.to(tl.int64) * HEAD_STRIDE
            _cache_token(token_qkv, head, head < KV_HEADS, k_gain, eps, angles, to, HEADS, KV_HEADS, WIDTH, BLOCK)


@triton.jit
def _attend_keys(
    top, total, acc, q, last_visible, cache, pages, start, end, scale,
    WIDTH: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    for first in range(start, end, KEYS):
        position = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        live = position < end if CAUSAL else tl.full((KEYS,), True, tl.int1)
        at = tile_offsets(pages, first, live, PAGE, PAGE_STRIDE, 2 * WIDTH)
        keys = load_columns(cache + at, live, WIDTH, q.shape[1])
        values = load_columns(cache + at + WIDTH, live, WIDTH, q.shape[1])
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if CAUSAL:
            scores = tl.where(position[None, :] <= last_visible[:, None], scores, -float("inf"))
        top, total, acc = update_softmax(top, total, acc, scores, scale, values)
    return top, total, acc


@triton.jit(do_not_specialize=["table_stride"])
def _gqa_attention(
    source, cache, rope, q_gain, k_gain, eps, out, partials, partial_lses, items, arrivals, page_table,
    table_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr,
    DECODE: tl.constexpr, ROWS: tl.constexpr, LIVE_ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A decode starts from the raw projection and writes its own key; a prompt, from rotated queries."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    wait_for_inputs(PDL)
    item, kv_head = items + tl.program_id(0) // KV_HEADS * ITEM_WORDS, tl.program_id(0) % KV_HEADS
    tokens, request, first_token, position = item_queries(item)
    if tokens > 0:
        start, end = item_keys(item)
        token, head, live = tile_rows(kv_head, tokens, ROWS, GROUP, HEADS)
        pages, head_cache = page_table + request * table_stride, cache + kv_head.to(tl.int64) * HEAD_STRIDE
        if DECODE:
            token_qkv, angles = source + first_token * (HEADS + 2 * KV_HEADS) * WIDTH, rope + position * WIDTH
            q = load_rotated(token_qkv + head * WIDTH, live, q_gain, eps, angles, WIDTH, BLOCK)
            q = q.to(cache.dtype.element_ty)
            if end > position:
                one = tl.zeros((1,), tl.int32)
                to = head_cache + cache_offsets(pages, position, True, PAGE, PAGE_STRIDE, 2 * WIDTH) + one
                _cache_token(token_qkv, kv_head + one, one == 0, k_gain, eps, angles, to, HEADS, KV_HEADS, WIDTH, BLOCK)
            tl.debug_barrier()  # The loop reads that key back.
        else:
            q = load_columns(source + ((first_token + token) * HEADS + head) * WIDTH, live, WIDTH, BLOCK)
        top, total, acc = start_softmax(ROWS, BLOCK)
        last_visible = tl.minimum(position + token, end - 1)
        if not DECODE:  # Keys that every query sees need no mask.
            clear = tl.maximum(tl.minimum(position + 1, end) // KEYS * KEYS, start)
            top, total, acc = _attend_keys(
                top, total, acc, q, last_visible, head_cache, pages, start, clear, scale,
                WIDTH, PAGE, PAGE_STRIDE, KEYS, False,
            )  # fmt: skip
            start = clear
        top, total, acc = _attend_keys(
            top,
            total,
            acc,
            q,
            last_visible,
            head_cache,
            pages,
            start,
            end,
            scale,
            WIDTH,
            PAGE,
            PAGE_STRIDE,
            KEYS,
            True,
        )
        finish_item(
            out,
            partials,
            partial_lses,
            arrivals,
            item,
            kv_head,
            top,
            total,
            acc,
            GROUP,
            HEADS,
            WIDTH,
            LIVE_ROWS,
        )


def gqa_attention(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> Tensor:
    _, kv_heads, page_size, pair = cache.shape
    width, group, processors = pair // 2, spec.heads // kv_heads, hardware().processors
    block, out = padded(width), qkv.new_empty(len(qkv), spec.heads * width)
    norms = (
        (spec.q_norm.weight, spec.k_norm.weight, spec.q_norm.eps) if spec.q_norm and spec.k_norm else (None, None, 0.0)
    )
    geometry = {"HEADS": spec.heads, "KV_HEADS": kv_heads, "WIDTH": width, "BLOCK": block, "PAGE": page_size}
    geometry |= {"PAGE_STRIDE": cache.stride(0), "HEAD_STRIDE": cache.stride(1)}
    row_bytes = block * cache.itemsize
    keys = 64 if row_bytes <= 256 else 32

    def attend(source: Tensor, cut: Cut, rows: int, live_rows: int, warps: int) -> None:
        work = step.shared(plan_work, cut)
        launch(
            _gqa_attention, (len(work.items) * kv_heads,), source, cache, spec.rope, *norms, out,
            *split_scratch(cut, live_rows, block, out.device), *work, step.page_table, step.page_table.stride(0),
            spec.scale * LOG2_E, **geometry, DECODE=source is qkv, ROWS=rows, LIVE_ROWS=live_rows, KEYS=keys,
            num_warps=warps, num_stages=paged_stages(2 * keys * row_bytes, rows * row_bytes),
        )  # fmt: skip

    if step.shape.prompts:
        queries = qkv.new_empty(out.shape)
        launch(
            _rotate_and_cache, (len(qkv),), qkv, queries, cache, spec.rope, *norms, step.positions, step.slots,
            **geometry, ROWS=8,
        )  # fmt: skip
        rows = max(128 if row_bytes <= 256 else 32, padded(group))
        cut = Cut(2, UNBOUNDED, rows // group, kv_heads, max(processors // kv_heads, 1), shortest_part=1024)
        attend(queries, cut, rows, rows, warps=8)
    if step.shape.decodes:
        cut = Cut(1, 1, 1, kv_heads, max(2 * processors // kv_heads, 1), shortest_part=256)
        attend(qkv, cut, padded(group), padded(group, 1), warps=4)
    return out
