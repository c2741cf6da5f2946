"""Paged grouped-query attention, with QK-norm, RoPE, the cache write, sinks and the output gate fused in.

`gqa_write` has the first three, and describes a token's row of `qkv`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import (
    LN_2,
    LOG2_E,
    add_sinks,
    load_columns,
    slot_offset,
    start_softmax,
    tile_pages,
    tile_pointers,
    tile_rows,
    update_softmax,
)
from headrace.backends.triton.cache_rows import (
    is_fp8,
    load_unscaled,
    load_values,
    part_scales,
    queries_for_fp8,
)
from headrace.backends.triton.gqa_write import (
    HEADS_AT_ONCE,
    cache_token,
    gqa_write,
    layer_arguments,
    load_heads,
    load_token,
    norm_and_rotate,
)
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.split_kv import (
    ITEM_WORDS,
    UNBOUNDED,
    SplitKV,
    item_keys,
    item_queries,
    item_rope_position,
    item_split,
    plan_work,
)
from headrace.backends.triton.split_results import allocate_results, finish_item, merge_splits
from headrace.backends.triton.tiles import attention as tiles
from headrace.ops.attention import GqaSpec
from headrace.ops.step import Step


@triton.jit
def _attend_keys(
    row_max, row_sum, acc, q, q_scales, visible, cache, pages, page, start, stop, end, scale,
    WIDTH: tl.constexpr, ROW: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr, WINDOW: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add the keys from `start` to `stop` to the softmax. Without MASKED they are whole tiles that every query sees.

    Each tile's `page` is read a turn early, up to the item's `end`, so the loads of keys never wait for it.
    `visible` has the first key that any query sees, and the first and the last that each one sees.
    """
    first_key, first_visible, last_visible = visible
    for first in range(start, stop, KEYS):
        position = tl.multiple_of(first, KEYS) + tl.arange(0, KEYS)
        live = position < stop if MASKED else tl.full((KEYS,), True, tl.int1)
        if MASKED and WINDOW > 0:
            live &= position >= first_key  # The pages of earlier keys may be gone.
        rows = tile_pointers(cache, page, first, KEYS, PAGE, PAGE_STRIDE, ROW)
        page = tile_pages(pages, first + KEYS, end, KEYS, PAGE)
        keys = load_unscaled(rows, live, q.dtype, 0, WIDTH, q.shape[1])
        values = load_values(rows, live, q.dtype, 1, WIDTH, q.shape[1])
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        value_scales = None
        if q_scales is not None:
            scores *= q_scales[:, None] * part_scales(rows, live, 0)[None, :]
            value_scales = part_scales(rows, live, 1)
        if MASKED:
            is_seen = position[None, :] <= last_visible[:, None]
            if WINDOW > 0:
                is_seen &= position[None, :] >= first_visible[:, None]
            scores = tl.where(is_seen, scores, -float("inf"))
        row_max, row_sum, acc = update_softmax(row_max, row_sum, acc, scores, scale, values, value_scales)
    return row_max, row_sum, acc, page


@triton.jit(do_not_specialize=["table_stride"])
def _gqa_attention(
    source, cache, rope, q_norm_weight, k_norm_weight, eps, slots, sinks, gates,
    out, out_lses, partials, partial_lses, items, arrivals, page_table, table_stride, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROTARY: tl.constexpr, QUERY_STRIDE: tl.constexpr, QKV_WIDTH: tl.constexpr, WINDOW: tl.constexpr,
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
    start, end = item_keys(item, KEYS)
    angles = rope + item_rope_position(item) * ROTARY
    if tokens > 0:
        row = tl.arange(0, ROWS)
        if not DECODE and GROUP & (GROUP - 1) != 0:
            # This adds 0, which the compiler cannot know. To save dividing by GROUP again for the output,
            # it would otherwise keep the quotients in registers that the loop needs.
            row += tl.minimum(request, 0).to(tl.int32)
        token, head, live = tile_rows(row, kv_head, tokens, GROUP, HEADS)
        pages = page_table + request * table_stride
        head_cache = cache + kv_head.to(tl.int64) * HEAD_STRIDE
        # The item gives the address of every load before the keys', so they can be in flight together.
        page = tile_pages(pages, start, end, KEYS, PAGE)
        if DECODE:
            token_qkv = source + first_token * QKV_WIDTH
            token_keys = token_qkv + HEADS * QUERY_STRIDE
            # Were it not volatile, ptxas would move this load down to its use.
            slot = tl.load(slots + first_token, volatile=True) + tl.zeros((1,), tl.int32)
            heads = load_heads(token_qkv + head * QUERY_STRIDE, live, q_norm_weight, angles, WIDTH, ROTARY, BLOCK)
            own_head = kv_head + tl.zeros((1,), tl.int32)
            keys, values = load_token(token_keys, own_head, k_norm_weight, angles, KV_HEADS, WIDTH, ROTARY, BLOCK)
            destination = head_cache + slot_offset(slot, PAGE, PAGE_STRIDE, ROW)
            writes = (end > position) & (slot >= 0)  # Only the last split holds the new key.
            cache_token(destination, writes, keys, values, k_norm_weight, eps, WIDTH, ROTARY)
            q = norm_and_rotate(heads, q_norm_weight, eps, WIDTH, ROTARY).to(source.dtype.element_ty)
            tl.debug_barrier()  # The loop reads that key back.
        else:
            q = load_columns(source + ((first_token + token) * HEADS + head) * WIDTH, live, WIDTH, BLOCK)
        q_scales = None
        if cache.dtype.element_ty == tl.uint8:
            q, q_scales = queries_for_fp8(q)

        row_max, row_sum, acc = start_softmax(ROWS, BLOCK)
        first_key = position - WINDOW + 1
        visible = (first_key, first_key + token, tl.minimum(position + token, end - 1))
        if not DECODE:
            unmasked_end = tl.maximum(tl.minimum(position + 1, end) // KEYS * KEYS, start)
            if WINDOW > 0:  # The last query's window starts later than the first one's.
                unmasked_start = tl.cdiv(tl.maximum(first_key + tokens - 1, start), KEYS) * KEYS
                unmasked_start = tl.minimum(unmasked_start, unmasked_end)
                row_max, row_sum, acc, page = _attend_keys(
                    row_max, row_sum, acc, q, q_scales, visible, head_cache, pages, page,
                    start, unmasked_start, end, scale, WIDTH, ROW, PAGE, PAGE_STRIDE, KEYS, WINDOW, MASKED=True,
                )  # fmt: skip
                start = unmasked_start
            row_max, row_sum, acc, page = _attend_keys(
                row_max, row_sum, acc, q, q_scales, visible, head_cache, pages, page,
                start, unmasked_end, end, scale, WIDTH, ROW, PAGE, PAGE_STRIDE, KEYS, WINDOW, MASKED=False,
            )  # fmt: skip
            start = unmasked_end
        row_max, row_sum, acc, page = _attend_keys(
            row_max, row_sum, acc, q, q_scales, visible, head_cache, pages, page,
            start, end, end, scale, WIDTH, ROW, PAGE, PAGE_STRIDE, KEYS, WINDOW, MASKED=True,
        )  # fmt: skip

        if sinks is not None:  # They count once, in the first split.
            split, _, _ = item_split(item)
            sink_scores = tl.load(sinks + head, live & (split == 0), other=-float("inf")) / LN_2
            row_max, row_sum, acc = add_sinks(row_max, row_sum, acc, sink_scores)
        if gates is not None:  # The merge is a weighted sum, so each split can be gated on its own.
            gate_rows = gates + (first_token + token) * QKV_WIDTH + head * QUERY_STRIDE
            acc *= tl.sigmoid(load_columns(gate_rows, live, WIDTH, BLOCK).to(tl.float32))
        finish_item(
            out, out_lses, partials, partial_lses, arrivals, item, kv_head, row_max, row_sum, acc,
            GROUP, HEADS, WIDTH, LIVE_ROWS,
        )  # fmt: skip


@triton.jit
def _gate_outputs(
    out, gates,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, QKV_WIDTH: tl.constexpr, ROWS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each token and ROWS of its heads."""
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    d = tl.arange(0, BLOCK)[None, :]
    live = head < HEADS
    rows = out + (token * HEADS + head) * WIDTH
    gate = load_columns(gates + token * QKV_WIDTH + head * QUERY_STRIDE, live, WIDTH, BLOCK)
    gated = load_columns(rows, live, WIDTH, BLOCK) * tl.sigmoid(gate.to(tl.float32))
    tl.debug_barrier()  # Several threads may read a value that one of them overwrites.
    tl.store(rows[:, None] + d, gated, live[:, None] & (d < WIDTH))


def gqa_attention(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> Tensor:
    heads = spec.split(qkv, cache)
    out = qkv.new_empty(heads.queries.shape)
    if step.shape.prefills:
        # A prefill's tokens read each other's keys, so those are written in a launch of their own.
        queries = torch.empty_like(out)
        gqa_write(qkv, cache, spec, step, queries=queries)
        _attend(qkv, cache, spec, step, out=out, queries=queries)
        # A prefill's tile has no registers left for its gates. The decodes' rows are overwritten below.
        if heads.gates is not None:
            _gate(out, heads.gates)
    if step.shape.decodes:
        _attend(qkv, cache, spec, step, out=out)
    return out.flatten(1)


def gqa_decode_part(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    out = qkv.new_empty(spec.split(qkv, cache).queries.shape)
    lses = qkv.new_full(out.shape[:2], -torch.inf, dtype=torch.float32)
    _attend(qkv, cache, spec, step, out=out, lses=lses)
    return out, lses


def _attend(
    qkv: Tensor,
    cache: Tensor,
    spec: GqaSpec,
    step: Step,
    *,
    out: Tensor,
    lses: Tensor | None = None,
    queries: Tensor | None = None,
) -> None:
    """Launch attention for the step's decodes, or for its prefills if their rotated `queries` are given."""
    decode = queries is None
    heads = spec.split(qkv, cache)
    slots = step.slots
    if step.has_drafts:  # Entries read each other's keys, so those go first, and the decodes then write nothing.
        gqa_write(qkv, cache, spec, step)
        slots = step.shared(_no_slots)

    kv_heads = cache.shape[1]
    group = spec.heads // kv_heads
    block = padded(heads.width)
    head_bytes = block * qkv.itemsize
    tile = tiles.gqa_tile(
        decode=decode, heads_per_kv_head=group, width=block, itemsize=qkv.itemsize, is_fp8=is_fp8(cache)
    )
    live_rows = padded(group, least=1) if decode else tile.rows
    split = SplitKV(
        min_query_len=1 if decode else 2,
        max_query_len=1 if decode else UNBOUNDED,
        tokens_per_item=1 if decode else tile.rows // group,
        keys_per_tile=tile.keys,
        head_tiles=kv_heads,
        target_items=max(tile.programs_per_sm * hardware().num_sms // kv_heads, 1),
        min_split_keys=tile.min_split_keys,
        window=spec.window or UNBOUNDED,
    )
    work = step.shared(plan_work, split)
    results = allocate_results(out, lses, split, live_rows=live_rows)
    launch(
        _gqa_attention,
        (len(work.items) * kv_heads,),
        source=qkv if decode else queries,
        slots=slots,
        sinks=spec.sinks,
        gates=heads.gates if decode else None,
        **results._asdict(),
        items=work.items,
        arrivals=None if tile.merges_apart else work.arrivals,
        page_table=step.page_table,
        table_stride=step.page_table.stride(0),
        scale=spec.scale * LOG2_E,
        **layer_arguments(heads, cache, spec),
        WINDOW=spec.window,
        DECODE=decode,
        ROWS=tile.rows,
        LIVE_ROWS=live_rows,
        KEYS=tile.keys,
        num_warps=tile.num_warps,
        maxnreg=255 if block >= 256 else None,  # Shared memory limits occupancy, so ptxas gains nothing by spilling.
        num_stages=tiles.num_stages(tile, key_bytes=2 * head_bytes, other_bytes=tile.rows * head_bytes),
    )
    if tile.merges_apart:
        merge_splits(results, work, group=group)


def _gate(out: Tensor, gates: Tensor) -> None:
    num_tokens, num_heads, width = out.shape
    launch(
        _gate_outputs,
        (num_tokens, cdiv(num_heads, HEADS_AT_ONCE)),
        out=out,
        gates=gates,
        HEADS=num_heads,
        WIDTH=width,
        BLOCK=padded(width),
        QUERY_STRIDE=2 * width,
        QKV_WIDTH=gates.stride(0),
        ROWS=HEADS_AT_ONCE,
    )


def _no_slots(step: Step) -> Tensor:
    return torch.full_like(step.slots, -1)
