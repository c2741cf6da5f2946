import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import (
    LOG2_E,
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
from headrace.backends.triton.cache_rows import load_part, row_constants, store_part
from headrace.backends.triton.launch import hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.work_list import ITEM_WORDS, UNBOUNDED, Cut, item_keys, item_queries, plan_work
from headrace.ops.attention import GqaSpec
from headrace.ops.step import Step


@triton.jit
def _cache_token(
    token_qkv, kv_head, live, k_gain, eps, angles, destination,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write one token's keys and values, for a vector of heads, to the pointers `destination`."""
    keys = token_qkv + (HEADS + kv_head) * WIDTH
    store_part(destination, live, load_rotated(keys, live, k_gain, eps, angles, WIDTH, BLOCK), 0, WIDTH)
    store_part(destination, live, load_columns(keys + KV_HEADS * WIDTH, live, WIDTH, BLOCK).to(tl.float32), 1, WIDTH)


@triton.jit
def _rotate_and_cache(
    qkv, queries, cache, rope, q_gain, k_gain, eps, positions, slots,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROW: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A prompt's tokens read each other's keys, so those are written in a launch of their own."""
    wait_for_inputs(PDL)
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    slot, angles = tl.load(slots + token), rope + tl.load(positions + token) * WIDTH
    token_qkv = qkv + token * (HEADS + 2 * KV_HEADS) * WIDTH
    if slot >= 0:
        for first in tl.static_range(0, HEADS if queries is not None else 0, ROWS):
            head = first + tl.arange(0, ROWS)
            q = load_rotated(token_qkv + head * WIDTH, head < HEADS, q_gain, eps, angles, WIDTH, BLOCK)
            tl.store(
                queries + (token * HEADS + head[:, None]) * WIDTH + d,
                q,
                (head < HEADS)[:, None] & (d < WIDTH),
            )
        for first in tl.static_range(0, KV_HEADS, ROWS):
            head = first + tl.arange(0, ROWS)
            to = cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW) + head.to(tl.int64) * HEAD_STRIDE
            _cache_token(token_qkv, head, head < KV_HEADS, k_gain, eps, angles, to, HEADS, KV_HEADS, WIDTH, BLOCK)


@triton.jit
def _attend_keys(
    top, total, acc, q, last_visible, cache, pages, start, end, scale,
    WIDTH: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
):  # fmt: skip
    for first in range(start, end, KEYS):
        position = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        live = position < end if CAUSAL else tl.full((KEYS,), True, tl.int1)
        at = tile_offsets(pages, first, live, PAGE, PAGE_STRIDE, ROW)
        keys = load_part(cache + at, live, q.dtype, 0, WIDTH, q.shape[1])
        values = load_part(cache + at, live, q.dtype, 1, WIDTH, q.shape[1])
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if CAUSAL:
            scores = tl.where(position[None, :] <= last_visible[:, None], scores, -float("inf"))
        top, total, acc = update_softmax(top, total, acc, scores, scale, values)
    return top, total, acc


@triton.jit(do_not_specialize=["table_stride"])
def _gqa_attention(
    source, cache, rope, q_gain, k_gain, eps, positions, slots, out, out_lses, partials, partial_lses, items,
    arrivals, page_table, table_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, ROW: tl.constexpr,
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
            token_qkv, slot = source + first_token * (HEADS + 2 * KV_HEADS) * WIDTH, tl.load(slots + first_token)
            angles = rope + tl.load(positions + first_token) * WIDTH
            q = load_rotated(token_qkv + head * WIDTH, live, q_gain, eps, angles, WIDTH, BLOCK)
            q = q.to(source.dtype.element_ty)
            if (end > position) & (slot >= 0):
                one = tl.zeros((1,), tl.int32)
                to = head_cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW) + one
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
                WIDTH, ROW, PAGE, PAGE_STRIDE, KEYS, False,
            )  # fmt: skip
            start = clear
        top, total, acc = _attend_keys(
            top, total, acc, q, last_visible, head_cache, pages, start, end, scale,
            WIDTH, ROW, PAGE, PAGE_STRIDE, KEYS, True,
        )  # fmt: skip
        finish_item(
            out, out_lses, partials, partial_lses, arrivals, item, kv_head, top, total, acc,
            GROUP, HEADS, WIDTH, LIVE_ROWS,
        )  # fmt: skip


def _constants(cache: Tensor, spec: GqaSpec) -> dict[str, int]:
    width = spec.rope.shape[1]
    sizes = {"HEADS": spec.heads, "KV_HEADS": cache.shape[1], "WIDTH": width, "BLOCK": padded(width)}
    return sizes | row_constants(cache) | {"HEAD_STRIDE": cache.stride(1)}


def _rotation(spec: GqaSpec, step: Step) -> tuple:
    q, k = spec.q_norm, spec.k_norm
    return spec.rope, *((q.weight, k.weight, q.eps) if q and k else (None, None, 0.0)), step.positions, step.slots


def _no_slots(step: Step) -> Tensor:
    return torch.full_like(step.slots, -1)


def gqa_write(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step, queries: Tensor | None = None) -> None:
    launch(
        _rotate_and_cache, (len(qkv),), qkv, queries, cache, *_rotation(spec, step), **_constants(cache, spec), ROWS=8
    )


def _attend(
    source: Tensor, cache: Tensor, spec: GqaSpec, step: Step, out: Tensor, lses: Tensor | None, decode: bool
) -> None:
    constants, kv_heads, processors = _constants(cache, spec), cache.shape[1], hardware().processors
    group, row_bytes = spec.heads // kv_heads, constants["BLOCK"] * source.itemsize
    rotation = _rotation(spec, step)
    if step.has_drafts:  # Entries read each other's keys, so those go first, and the decodes then write nothing.
        gqa_write(source, cache, spec, step)
        rotation = *rotation[:-1], step.shared(_no_slots)
    if decode:
        rows, live_rows, warps = padded(group), padded(group, 1), 4
        cut = Cut(1, 1, 1, kv_heads, max(2 * processors // kv_heads, 1), shortest_part=256)
    else:
        rows = live_rows = max(128 if row_bytes <= 256 else 32, padded(group))
        warps, cut = 8, Cut(2, UNBOUNDED, rows // group, kv_heads, max(processors // kv_heads, 1), shortest_part=1024)
    work, keys = step.shared(plan_work, cut), 64 if row_bytes <= 256 else 32
    launch(
        _gqa_attention, (len(work.items) * kv_heads,), source, cache, *rotation, out, lses,
        *split_scratch(cut, live_rows, constants["BLOCK"], out.device), *work, step.page_table,
        step.page_table.stride(0), spec.scale * LOG2_E, **constants, DECODE=decode, ROWS=rows, LIVE_ROWS=live_rows,
        KEYS=keys, num_warps=warps, num_stages=paged_stages(2 * keys * row_bytes, rows * row_bytes),
    )  # fmt: skip


def gqa_attention(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> Tensor:
    out = qkv.new_empty(len(qkv), spec.heads * spec.rope.shape[1])
    if step.shape.prefills:
        queries = torch.empty_like(out)
        gqa_write(qkv, cache, spec, step, queries)
        _attend(queries, cache, spec, step, out, None, decode=False)
    if step.shape.decodes:
        _attend(qkv, cache, spec, step, out, None, decode=True)
    return out


def gqa_decode_part(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty(len(qkv), spec.heads, spec.rope.shape[1])
    lses = qkv.new_full(out.shape[:2], -torch.inf, dtype=torch.float32)
    _attend(qkv, cache, spec, step, out, lses, decode=True)
    return out, lses
