from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.copies import upload
from headrace.backends.triton.attention_parts import (
    LOG2_E,
    cache_offsets,
    end_softmax,
    load_columns,
    start_softmax,
    update_softmax,
)
from headrace.backends.triton.cache_rows import load_part, rest_of, row_constants
from headrace.backends.triton.launch import cdiv, launch, padded, stages_that_fit, wait_for_inputs
from headrace.ops.mla_expanded import expand
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights
from headrace.ops.step import Step

_GATHERED = 16  # keys that one program copies


class _Segment(NamedTuple):
    """A request's queries, and one range of its keys with their place in the workspace."""

    request: int
    first_token: int
    tokens: int
    position: int
    first_key: int
    keys: int
    offset: int
    unused: int = 0  # keeps every round's table aligned


_SEGMENT_WORDS = tl.constexpr(len(_Segment._fields))


def _plan_rounds(step: Step, first: int, chunk: int) -> list[tuple[list[_Segment], Tensor]]:
    """Packs all the keys into rounds of at most `chunk`, with one upload for the whole step.

    A request's segments fall in successive rounds, so each can carry on from the one before.
    """
    rounds: list[list[_Segment]] = []
    used = chunk
    for span in list(step.spans())[first:]:
        done = 0
        while done < span.end:
            if used == chunk:
                rounds.append([])
                used = 0
            keys = min(span.end - done, chunk - used)
            rounds[-1].append(
                _Segment(span.request, span.tokens.start, span.end - span.start, span.start, done, keys, used)
            )
            done, used = done + keys, used + keys
    table = torch.tensor([segment for segments in rounds for segment in segments], dtype=torch.int32)
    table = upload(table, step.slots.device)
    return list(zip(rounds, table.split([len(segments) for segments in rounds])))


@triton.jit(do_not_specialize=["table_stride"])
def _gather_latents(
    cache, segments, page_table, table_stride, out,
    LATENT: tl.constexpr, ROPE: tl.constexpr, LATENT_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, ROW: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    segment, first = segments + tl.program_id(1) * _SEGMENT_WORDS, tl.program_id(0) * KEYS
    key, d, r = first + tl.arange(0, KEYS), tl.arange(0, LATENT_BLOCK)[None, :], tl.arange(0, ROPE_BLOCK)[None, :]
    live, pages = key < tl.load(segment + 5), page_table + tl.load(segment).to(tl.int64) * table_stride
    rows = cache + cache_offsets(pages, tl.load(segment + 4) + key, live, PAGE, PAGE_STRIDE, ROW)
    to = out + (tl.load(segment + 6) + key)[:, None] * (LATENT + ROPE)
    tl.store(to + d, load_part(rows, live, out.dtype.element_ty, 0, LATENT, LATENT_BLOCK), live[:, None] & (d < LATENT))
    rope_keys = load_columns(rest_of(rows, out.dtype.element_ty, LATENT), live, ROPE, ROPE_BLOCK)
    tl.store(to + LATENT + r, rope_keys, live[:, None] & (r < ROPE))


@triton.jit
def _attend_keys(
    top, total, acc, q_nope, q_rope, last_visible, nope_keys, rope_keys, values, start, end, scale,
    NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr, KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
):  # fmt: skip
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        live = key < end if CAUSAL else tl.full((KEYS,), True, tl.int1)
        nope = load_columns(nope_keys + key * NOPE, live, NOPE, q_nope.shape[1])
        rope = load_columns(rope_keys + key * (LATENT + ROPE), live, ROPE, q_rope.shape[1])
        scores = tl.dot(q_rope, tl.trans(rope), input_precision="ieee")
        scores = tl.dot(q_nope, tl.trans(nope), scores, input_precision="ieee")
        if CAUSAL:
            scores = tl.where(key[None, :] <= last_visible[:, None], scores, -float("inf"))
        tile = load_columns(values + key * VALUE, live, VALUE, acc.shape[1])
        top, total, acc = update_softmax(top, total, acc, scores, scale, tile)
    return top, total, acc


@triton.jit(do_not_specialize=["workspace_keys"])
def _expanded_attention(
    q_nope, q_rope, latents, nope_keys, values, out, lses, segments, workspace_keys, scale,
    HEADS: tl.constexpr, NOPE: tl.constexpr, ROPE: tl.constexpr, VALUE: tl.constexpr, LATENT: tl.constexpr,
    NOPE_BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Merges with the earlier chunks by starting its softmax from their output and log-sum-exp."""
    wait_for_inputs(PDL)
    segment, head = segments + tl.program_id(2) * _SEGMENT_WORDS, tl.program_id(1).to(tl.int64)
    tokens, first_key, offset = tl.load(segment + 2), tl.load(segment + 4), tl.load(segment + 6)
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS  # Late tiles have the most keys.
    position = tl.load(segment + 3) + first_row - first_key
    end = tl.minimum(tl.load(segment + 5), position + tl.minimum(tokens - first_row, ROWS))
    if (first_row < tokens) & (end > 0):
        lane, d = tl.arange(0, ROWS), tl.arange(0, VALUE_BLOCK)[None, :]
        token, live = (tl.load(segment + 1) + first_row + lane).to(tl.int64), first_row + lane < tokens
        row = token * HEADS + head
        nope = load_columns(q_nope + token * TOKEN_STRIDE + head * (NOPE + ROPE), live, NOPE, NOPE_BLOCK)
        rope = load_columns(q_rope + row * ROPE, live, ROPE, ROPE_BLOCK)
        top, total, acc = start_softmax(ROWS, VALUE_BLOCK)
        if first_key > 0:
            top, total = tl.load(lses + row, live, other=0.0), total + 1
            acc = load_columns(out + row * VALUE, live, VALUE, VALUE_BLOCK).to(tl.float32)
        head_keys, head_values = (head * workspace_keys + offset) * NOPE, (head * workspace_keys + offset) * VALUE
        rope_keys, last_visible = latents + offset * (LATENT + ROPE) + LATENT, tl.minimum(position + lane, end - 1)
        clear = tl.maximum(tl.minimum(position + 1, end), 0) // KEYS * KEYS
        for causal in tl.static_range(2):
            top, total, acc = _attend_keys(
                top, total, acc, nope, rope, last_visible, nope_keys + head_keys, rope_keys, values + head_values,
                clear if causal else 0, end if causal else clear, scale, NOPE, ROPE, VALUE, LATENT, KEYS, causal,
            )  # fmt: skip
        result, lse = end_softmax(top, total, acc)
        tl.store(out + row[:, None] * VALUE + d, result, live[:, None] & (d < VALUE))
        tl.store(lses + row, lse, live)


def expanded_attention(
    q: MlaQueries, cache: Tensor, weights: MlaWeights, scale: float, step: Step, first: int, chunk: int, out: Tensor
) -> None:
    (heads, latent, nope), rope, value = weights.key_up.shape, q.rope.shape[2], out.shape[2]
    lses, key_block = out.new_empty(out.shape[:2], dtype=torch.float32), padded(nope) + padded(rope)
    rows, keys = (128, 64 if value <= 128 else 32) if out.itemsize == 2 else (32, 32)
    stages = stages_that_fit(3, keys * (key_block + padded(value)) * out.itemsize, rows * key_block * out.itemsize)
    for segments, table in step.shared(_plan_rounds, first, chunk):
        latents = out.new_empty(segments[-1].offset + segments[-1].keys, latent + rope)
        launch(
            _gather_latents, (cdiv(max(segment.keys for segment in segments), _GATHERED), len(segments)),
            cache, table, step.page_table, step.page_table.stride(0), latents, LATENT=latent, ROPE=rope,
            LATENT_BLOCK=padded(latent), ROPE_BLOCK=padded(rope), **row_constants(cache), KEYS=_GATHERED, num_warps=8,
        )  # fmt: skip
        launch(
            _expanded_attention, (cdiv(max(segment.tokens for segment in segments), rows), heads, len(segments)),
            q.nope, q.rope, latents, *expand(latents[:, :latent], weights), out, lses, table, len(latents),
            scale * LOG2_E, HEADS=heads, NOPE=nope, ROPE=rope, VALUE=value, LATENT=latent, NOPE_BLOCK=padded(nope),
            ROPE_BLOCK=padded(rope), VALUE_BLOCK=padded(value), TOKEN_STRIDE=q.nope.stride(0), ROWS=rows, KEYS=keys,
            num_warps=8, num_stages=stages,
        )  # fmt: skip
