"""Expanded MLA. Each round gathers a bounded number of latents, expands them with cuBLAS, and attends to them."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.copies import upload
from headrace.backends.triton.attention_parts import (
    LN_2,
    LOG2_E,
    end_softmax,
    load_columns,
    start_softmax,
    update_softmax,
)
from headrace.backends.triton.cache_rows import cache_constants, load_unscaled, part_scales, rest_of
from headrace.backends.triton.launch import cdiv, hardware, launch, padded, wait_for_inputs
from headrace.backends.triton.tiles import attention as tiles
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights
from headrace.ops.step import Span, Step

_GATHERED_KEYS = 16  # by one program


class _Segment(NamedTuple):
    """A request's queries, and one range of its keys with their place in the workspace."""

    request: int
    first_token: int  # counted from the first expanded one
    num_tokens: int
    position: int
    first_key: int
    num_keys: int
    offset: int
    unused: int = 0  # keeps every round's table aligned


_SEGMENT_WORDS = tl.constexpr(len(_Segment._fields))
_REQUEST = tl.constexpr(_Segment._fields.index("request"))
_FIRST_TOKEN = tl.constexpr(_Segment._fields.index("first_token"))
_NUM_TOKENS = tl.constexpr(_Segment._fields.index("num_tokens"))
_POSITION = tl.constexpr(_Segment._fields.index("position"))
_FIRST_KEY = tl.constexpr(_Segment._fields.index("first_key"))
_NUM_KEYS = tl.constexpr(_Segment._fields.index("num_keys"))
_OFFSET = tl.constexpr(_Segment._fields.index("offset"))


def _plan_rounds(step: Step, first: int, chunk: int) -> list[tuple[list[_Segment], Tensor]]:
    """Packs all the keys into rounds of at most `chunk`, with one upload for the whole step.

    A request's segments fall in successive rounds, so each can carry on from the one before.
    """
    rounds: list[list[_Segment]] = []
    used = chunk
    first_token = 0
    for span in list(step.spans())[first:]:
        first_key = 0
        while first_key < span.end:
            if used == chunk:
                rounds.append([])
                used = 0
            segment = _Segment(
                request=span.request,
                first_token=first_token,
                num_tokens=span.end - span.start,
                position=span.start,
                first_key=first_key,
                num_keys=min(span.end - first_key, chunk - used),
                offset=used,
            )
            rounds[-1].append(segment)
            first_key += segment.num_keys
            used += segment.num_keys
        first_token += span.end - span.start
    table = torch.tensor([segment for segments in rounds for segment in segments], dtype=torch.int32)
    tables = upload(table, step.slots.device).split([len(segments) for segments in rounds])
    return list(zip(rounds, tables))


@triton.jit(do_not_specialize=["table_stride"])
def _gather_latents(
    cache, segments, page_table, table_stride, out,
    LATENT: tl.constexpr, ROPE: tl.constexpr, LATENT_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr,
    KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Copy KEYS of a segment's cache rows to the workspace, dequantized."""
    DTYPE: tl.constexpr = out.dtype.element_ty
    wait_for_inputs(PDL)
    segment = segments + tl.program_id(1) * _SEGMENT_WORDS
    key = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    d = tl.arange(0, LATENT_BLOCK)[None, :]
    r = tl.arange(0, ROPE_BLOCK)[None, :]
    live = key < tl.load(segment + _NUM_KEYS)
    pages = page_table + tl.load(segment + _REQUEST).to(tl.int64) * table_stride
    positions = tl.load(segment + _FIRST_KEY) + key
    page = tl.load(pages + positions // PAGE, live, other=0)
    rows = cache + page.to(tl.int64) * PAGE_STRIDE + positions % PAGE * ROW
    destination = out + (tl.load(segment + _OFFSET) + key)[:, None] * (LATENT + ROPE)
    latents = load_unscaled(rows, live, tl.float32, 0, LATENT, LATENT_BLOCK)
    if cache.dtype.element_ty == tl.uint8:
        latents *= part_scales(rows, live, 0)[:, None]
    tl.store(destination + d, latents, live[:, None] & (d < LATENT))
    rope_keys = load_columns(rest_of(rows, DTYPE, LATENT), live, ROPE, ROPE_BLOCK)
    tl.store(destination + LATENT + r, rope_keys, live[:, None] & (r < ROPE))


@triton.jit
def _attend_keys(
    row_max, row_sum, acc, q_nope, q_rope, last_visible, nope_keys, rope_keys, values, start, end, scale,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Add a range of keys to the softmax. Without MASKED it is whole tiles, which every query sees."""
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < end if MASKED else tl.full((KEYS,), True, tl.int1)
        k_nope = load_columns(nope_keys + key * NOPE, live, NOPE, q_nope.shape[1])
        k_rope = load_columns(rope_keys + key * (LATENT + ROPE), live, ROPE, q_rope.shape[1])
        scores = tl.dot(q_rope, tl.trans(k_rope), input_precision="ieee")
        scores = tl.dot(q_nope, tl.trans(k_nope), scores, input_precision="ieee")
        if MASKED:
            scores = tl.where(key[None, :] <= last_visible[:, None], scores, -float("inf"))
        v = load_columns(values + key * VALUE, live, VALUE, acc.shape[1])
        row_max, row_sum, acc = update_softmax(row_max, row_sum, acc, scores, scale, v, None)
    return row_max, row_sum, acc


@triton.jit(do_not_specialize=["workspace_keys", "num_splits", "split_rows"])
def _expanded_attention(
    q_nope, q_rope, latents, nope_keys, values, out, lses, segments,
    workspace_keys, num_splits, split_rows, scale,
    HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr,
    NOPE_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for ROWS queries of one head of one segment, and one split of their keys.

    Each split has `split_rows` rows of its own in `out` and `lses`, which carry its softmax from round to round.
    """
    wait_for_inputs(PDL)
    segment = segments + tl.program_id(2) * _SEGMENT_WORDS
    head = tl.program_id(1).to(tl.int64)
    num_tokens = tl.load(segment + _NUM_TOKENS)
    first_key = tl.load(segment + _FIRST_KEY)
    offset = tl.load(segment + _OFFSET)
    split = tl.program_id(0) % num_splits
    # Late tiles have the most keys, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) // num_splits * ROWS
    position = tl.load(segment + _POSITION) + first_row - first_key  # counted from the segment's first key
    end = tl.minimum(tl.load(segment + _NUM_KEYS), position + tl.minimum(num_tokens - first_row, ROWS))
    if (first_row < num_tokens) & (end > 0):
        split_keys = tl.cdiv(end, num_splits * KEYS) * KEYS
        start = split * split_keys
        end = tl.minimum(end, start + split_keys)
        lane = tl.arange(0, ROWS)
        d = tl.arange(0, VALUE_BLOCK)[None, :]
        token = (tl.load(segment + _FIRST_TOKEN) + first_row + lane).to(tl.int64)
        live = first_row + lane < num_tokens
        row = token * HEADS + head
        nope = load_columns(q_nope + token * TOKEN_STRIDE + head * (NOPE + ROPE), live, NOPE, NOPE_BLOCK)
        rope = load_columns(q_rope + row * ROPE, live, ROPE, ROPE_BLOCK)

        row_max, row_sum, acc = start_softmax(ROWS, VALUE_BLOCK)
        keys_start = (head * workspace_keys + offset) * NOPE
        values_start = (head * workspace_keys + offset) * VALUE
        rope_keys = latents + offset * (LATENT + ROPE) + LATENT
        last_visible = tl.minimum(position + lane, end - 1)
        unmasked_end = tl.maximum(tl.minimum(position + 1, end), start) // KEYS * KEYS
        head_keys = nope_keys + keys_start
        head_values = values + values_start
        row_max, row_sum, acc = _attend_keys(
            row_max, row_sum, acc, nope, rope, last_visible, head_keys, rope_keys, head_values,
            start, unmasked_end, scale, NOPE, ROPE, VALUE, LATENT, KEYS, MASKED=False,
        )  # fmt: skip
        row_max, row_sum, acc = _attend_keys(
            row_max, row_sum, acc, nope, rope, last_visible, head_keys, rope_keys, head_values,
            unmasked_end, end, scale, NOPE, ROPE, VALUE, LATENT, KEYS, MASKED=True,
        )  # fmt: skip

        # The earlier rounds join last. Were `acc` to start from a branch, ptxas would wait for every wgmma in turn.
        out_row = split * split_rows + row
        if first_key > 0:
            earlier_lse = tl.load(lses + out_row, live, other=0.0)
            earlier = load_columns(out + out_row * VALUE, live, VALUE, VALUE_BLOCK).to(tl.float32)
            new_max = tl.maximum(row_max, earlier_lse)
            rescale = tl.exp2(row_max - new_max)
            weight = tl.exp2(earlier_lse - new_max)
            acc = acc * rescale[:, None] + earlier * weight[:, None]
            row_sum = row_sum * rescale + weight
            row_max = new_max
            tl.debug_barrier()  # Every thread has read what is overwritten.
        result, lse = end_softmax(row_max, row_sum, acc)
        tl.store(out + out_row[:, None] * VALUE + d, result, live[:, None] & (d < VALUE))
        tl.store(lses + out_row, lse, live)


def _expand(latents: Tensor, weights: MlaWeights) -> tuple[Tensor, Tensor]:
    """Rebuild every head's keys and values: [keys, latent] -> [heads, keys, nope] and [heads, keys, value]."""
    assert isinstance(weights.key_up, Tensor) and isinstance(weights.value_up, Tensor)  # Only a CPU packs them.
    shared = latents.expand(len(weights.key_up), -1, -1)
    return torch.bmm(shared, weights.key_up), torch.bmm(shared, weights.value_up.mT)


def _count_splits(spans: list[Span], heads: int, tile: tiles.AttentionTile) -> int:
    """Into how many splits to cut the keys, so that a few queries on a long context use every SM."""
    programs = heads * sum(cdiv(span.end - span.start, tile.rows) for span in spans)
    longest = max(span.end for span in spans)
    to_fill = tile.programs_per_sm * hardware().num_sms // programs
    return max(min(to_fill, longest // tile.min_split_keys), 1)


def expanded_attention(
    q: MlaQueries, cache: Tensor, weights: MlaWeights, scale: float, step: Step, first: int, chunk: int, out: Tensor
) -> None:
    heads, latent, nope = weights.key_up.shape
    rope = q.rope.shape[2]
    value = out.shape[2]
    tile = tiles.expanded_tile(value_width=value, itemsize=out.itemsize)
    key_bytes = (padded(nope) + padded(rope)) * out.itemsize
    value_bytes = padded(value) * out.itemsize
    num_stages = tiles.num_stages(tile, key_bytes=key_bytes + value_bytes, other_bytes=tile.rows * key_bytes)

    spans = list(step.spans())[first:]
    tokens = slice(spans[0].tokens.start, spans[-1].tokens.stop)
    num_splits = _count_splits(spans, heads, tile)
    parts = out[None, tokens]
    if num_splits > 1:
        parts = out.new_empty(num_splits, *parts.shape[1:])
    lses = parts.new_empty(parts.shape[:3], dtype=torch.float32)

    for segments, table in step.shared(_plan_rounds, first, chunk):
        most_keys = max(segment.num_keys for segment in segments)
        most_tokens = max(segment.num_tokens for segment in segments)
        latents = out.new_empty(sum(segment.num_keys for segment in segments), latent + rope)
        launch(
            _gather_latents,
            (cdiv(most_keys, _GATHERED_KEYS), len(segments)),
            cache=cache,
            segments=table,
            page_table=step.page_table,
            table_stride=step.page_table.stride(0),
            out=latents,
            LATENT=latent,
            ROPE=rope,
            LATENT_BLOCK=padded(latent),
            ROPE_BLOCK=padded(rope),
            **cache_constants(cache),
            KEYS=_GATHERED_KEYS,
            num_warps=8,
        )
        nope_keys, values = _expand(latents[:, :latent], weights)
        launch(
            _expanded_attention,
            (cdiv(most_tokens, tile.rows) * num_splits, heads, len(segments)),
            q_nope=q.nope[tokens],
            q_rope=q.rope[tokens],
            latents=latents,
            nope_keys=nope_keys,
            values=values,
            out=parts,
            lses=lses,
            segments=table,
            workspace_keys=len(latents),
            num_splits=num_splits,
            split_rows=lses[0].numel(),
            scale=scale * LOG2_E,
            HEADS=heads,
            NOPE=nope,
            ROPE=rope,
            VALUE=value,
            LATENT=latent,
            NOPE_BLOCK=padded(nope),
            ROPE_BLOCK=padded(rope),
            VALUE_BLOCK=padded(value),
            TOKEN_STRIDE=q.nope.stride(0),
            ROWS=tile.rows,
            KEYS=tile.keys,
            num_warps=tile.num_warps,
            num_stages=num_stages,
        )
        del nope_keys, values  # or else two rounds' would be held at once
    if num_splits > 1:
        shares = torch.softmax(lses * LN_2.value, dim=0)
        out[tokens] = (parts * shares[..., None]).sum(0)
