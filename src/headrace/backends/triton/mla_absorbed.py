import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import (
    LOG2_E,
    finish_item,
    load_columns,
    paged_stages,
    slot_offset,
    split_scratch,
    start_softmax,
    tile_offsets,
    tile_rows,
    update_softmax,
)
from headrace.backends.triton.cache_rows import load_part, rest_of, row_constants
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.work_list import ITEM_WORDS, UNBOUNDED, Cut, item_keys, item_queries, plan_work
from headrace.ops.mla_preprocess import MlaQueries
from headrace.ops.step import Step


@triton.jit(do_not_specialize=["table_stride"])
def _absorbed_attention(
    q_latent, q_rope, cache, chosen, out, out_lses, partials, partial_lses, items, arrivals, page_table,
    table_stride, scale,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr, TOP_K: tl.constexpr,
    GROUP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One load of a latent serves every head of the tile, as key and as value."""
    HEAD_TILES: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    wait_for_inputs(PDL)
    item, head_tile = items + tl.program_id(0) // HEAD_TILES * ITEM_WORDS, tl.program_id(0) % HEAD_TILES
    tokens, request, first_token, position = item_queries(item)
    if tokens > 0:
        start, end = item_keys(item)
        token, head, live = tile_rows(head_tile, tokens, ROWS, GROUP, HEADS)
        row = (first_token + token) * HEADS + head
        queries = load_columns(q_latent + row * LATENT, live, LATENT, LATENT_BLOCK)
        rotated_queries = load_columns(q_rope + row * ROPE, live, ROPE, ROPE_BLOCK)
        last_visible = tl.minimum(position + token, end - 1)
        top, total, acc = start_softmax(ROWS, LATENT_BLOCK)
        for first in range(start, end, KEYS):
            key = first + tl.arange(0, KEYS)
            if chosen is None:
                real = key < end
                at = tile_offsets(page_table + request * table_stride, first, real, PAGE, PAGE_STRIDE, ROW)
            else:
                slot = tl.load(chosen + first_token * TOP_K + key, key < end, other=-1)
                real, at = slot >= 0, slot_offset(slot, PAGE, PAGE_STRIDE, ROW)
            latents = load_part(cache + at, real, queries.dtype, 0, LATENT, LATENT_BLOCK)
            rotated_keys = load_columns(rest_of(cache + at, rotated_queries.dtype, LATENT), real, ROPE, ROPE_BLOCK)
            scores = tl.dot(rotated_queries, tl.trans(rotated_keys), input_precision="ieee")
            scores = tl.dot(queries, tl.trans(latents), scores, input_precision="ieee")
            scores = tl.where(
                key[None, :] <= last_visible[:, None] if chosen is None else real[None, :], scores, -float("inf")
            )
            top, total, acc = update_softmax(top, total, acc, scores, scale, latents)
        finish_item(
            out,
            out_lses,
            partials,
            partial_lses,
            arrivals,
            item,
            head_tile,
            top,
            total,
            acc,
            GROUP,
            HEADS,
            LATENT,
            ROWS,
        )


def absorbed_attention(
    q: MlaQueries,
    cache: Tensor,
    scale: float,
    step: Step,
    requests: int,
    chosen: Tensor | None,
    lses: Tensor | None = None,
) -> Tensor:
    (tokens, heads, latent), rope = q.absorbed.shape, q.rope.shape[2]
    out, processors, block = q.absorbed.new_empty(tokens, heads, latent), hardware().processors, padded(latent)
    top_k, row_bytes = UNBOUNDED if chosen is None else chosen.shape[1], (block + padded(rope)) * out.itemsize
    # The tallest tile whose queries leave room in shared memory for two tiles of keys.
    tall = 64 if 192 * row_bytes <= hardware().shared_memory else 16

    def attend(fewest: int, most: int, rows: int) -> None:
        group = min(heads, rows)
        head_tiles, tile_tokens = cdiv(heads, group), rows // group if most > 1 and chosen is None else 1
        cut = Cut(fewest, most, tile_tokens, head_tiles, max(processors // head_tiles, 1), 256, top_k, requests)
        work, keys = step.shared(plan_work, cut), 32 if out.itemsize == 2 else 16
        launch(
            _absorbed_attention, (len(work.items) * head_tiles,), q.absorbed, q.rope, cache, chosen, out, lses,
            *split_scratch(cut, rows, block, out.device), *work, step.page_table, step.page_table.stride(0),
            scale * LOG2_E, HEADS=heads, LATENT=latent, ROPE=rope, LATENT_BLOCK=block, ROPE_BLOCK=padded(rope),
            **row_constants(cache), TOP_K=top_k, GROUP=group, ROWS=rows, KEYS=keys,
            num_warps=8, num_stages=paged_stages(keys * row_bytes, rows * row_bytes),
        )  # fmt: skip

    if step.shape.decodes:
        # Few decodes fill the GPU better as short tiles, which are also quicker to merge.
        attend(1, 1, 16 if heads <= 16 or step.shape.decodes * heads <= 16 * processors else tall)
    if requests > step.shape.decodes:
        attend(2, UNBOUNDED, 16 if heads <= 16 and chosen is not None else tall)
    return out
