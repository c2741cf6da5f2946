"""Grouped-query attention on a paged cache of [pages, kv heads, page size, key | value]."""

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.attention_parts import attend
from headrace.ops.cache_rows import decode_rows, encode_rows
from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.rope import rotate
from headrace.ops.step import Span, Step

_QUERY_TILE = 256  # bounds the mask of an extend


class GqaSpec(NamedTuple):
    heads: int
    scale: float
    rope: Tensor
    q_norm: Norm | None = None
    k_norm: Norm | None = None


class _Geometry(NamedTuple):
    """A cache's strides, counted in rows of one key and value. They are the same in every layer."""

    page_stride: int
    head_stride: int
    heads: int
    page_size: int


@Op
def gqa_attention(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> Tensor:
    """QK-norm, RoPE, the cache write and causal attention: [tokens, q | k | v] -> [tokens, heads * width]."""
    q, matrix, geometry = _rotate_and_cache(qkv, cache, spec, step)
    kv_heads, (tokens, _, width) = geometry.heads, q.shape
    groups, out = step.shared(_decode_groups, geometry, q.dtype), None
    if step.shape.prefills or len(groups) > 1:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    for requests, rows, mask in groups:
        queries = (q if out is None else q[requests]).view(len(requests), kv_heads, -1, width)
        keys, values = _keys_and_values(matrix, rows, q, len(requests), kv_heads)
        result = F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale)
        if out is None:
            return result.reshape(tokens, -1)
        out[requests] = result.reshape(-1, spec.heads, width)
    assert out is not None
    for span, rows in step.shared(_prompt_rows, geometry):
        keys, values = _keys_and_values(matrix, rows, q, kv_heads)
        out[span.tokens] = _causal_attention(q[span.tokens], keys, values, spec.scale)
    return out.view(tokens, -1)


@Op
def gqa_write(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> None:
    """The cache write alone."""
    _rotate_and_cache(qkv, cache, spec, step)


@Op
def gqa_decode_part(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    """Decodes against part of their keys, perhaps none: [tokens, heads, width], and the log-sum-exps."""
    q, matrix, geometry = _rotate_and_cache(qkv, cache, spec, step)
    out, lses = torch.empty_like(q), q.new_full(q.shape[:2], -torch.inf, dtype=torch.float32)
    for span in step.spans():
        if span.end:
            rows = _context_rows(step, geometry, [span.request], torch.arange(span.end, device=q.device)[None])
            keys, values = _keys_and_values(matrix, rows, q, geometry.heads)
            # The heads of a group stand in for tokens, and all of them see every key.
            grouped = q[span.request].unflatten(0, (geometry.heads, -1)).transpose(0, 1)
            result, lse = attend(grouped, keys, values, spec.scale, span.end)
            out[span.request], lses[span.request] = result.transpose(0, 1).flatten(0, 1), lse.T.flatten()
    return out, lses


def _rotate_and_cache(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor, _Geometry]:
    """Returns the queries, and the cache as one matrix: a CPU reads and writes that fastest, by row number."""
    (pages, kv_heads, page_size, pair), width = cache.shape, spec.rope.shape[1]
    qk, v = qkv.view(len(qkv), -1, width).split_with_sizes([spec.heads + kv_heads, kv_heads], 1)
    if spec.q_norm and spec.k_norm:
        q, k = qk.split_with_sizes([spec.heads, kv_heads], 1)
        qk = torch.cat([rms_norm.reference(q, spec.q_norm), rms_norm.reference(k, spec.k_norm)], 1)
    q, k = rotate(qk, spec.rope, step).split_with_sizes([spec.heads, kv_heads], 1)
    geometry = _Geometry(cache.stride(0) // pair, cache.stride(1) // pair, kv_heads, page_size)
    height = (pages - 1) * geometry.page_stride + (kv_heads - 1) * geometry.head_stride + page_size
    matrix, new = cache.as_strided((height, pair), (pair, 1)), step.stored(torch.cat([k, v], -1))
    matrix.index_copy_(0, step.shared(_written_rows, geometry), encode_rows(new, cache, width, width).view(-1, pair))
    return q, matrix, geometry


def _keys_and_values(matrix: Tensor, rows: Tensor, q: Tensor, *leading: int) -> tuple[Tensor, ...]:
    """Each [*leading, length, width]."""
    width = q.shape[2]
    return decode_rows(matrix.index_select(0, rows), q.dtype, width, width).view(*leading, -1, 2 * width).chunk(2, -1)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The last queries of one sequence, [tokens, heads, width], against its [kv heads, length, width]."""

    def tile(queries: Tensor, end: int, mask: Tensor | None) -> Tensor:
        operands = queries.transpose(0, 1)[None], k[None, :, :end], v[None, :, :end]
        out = F.scaled_dot_product_attention(*operands, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        return out[0].transpose(0, 1)

    end, parts = k.shape[1] - len(q), []
    if end == 0:
        return tile(q, len(q), None)
    for queries in q.split(_QUERY_TILE):
        start, end = end, end + len(queries)
        parts.append(tile(queries, end, q.new_full((len(queries), end), -torch.inf).triu_(start + 1)))
    return torch.cat(parts)


def _rows(geometry: _Geometry, pages: Tensor, positions: Tensor) -> Tensor:
    """[n, positions] -> the matrix rows of every head, in the order [n, heads, positions]."""
    first = pages.long() * geometry.page_stride + positions % geometry.page_size
    heads = torch.arange(geometry.heads, device=pages.device) * geometry.head_stride
    return (first[:, None] + heads[:, None]).flatten()


def _written_rows(step: Step, geometry: _Geometry) -> Tensor:
    slots = step.stored(step.slots)[:, None]
    return _rows(geometry, slots // geometry.page_size, slots)


def _context_rows(step: Step, geometry: _Geometry, requests: list[int], positions: Tensor) -> Tensor:
    return _rows(geometry, step.page_table[requests].gather(1, positions // geometry.page_size), positions)


def _decode_groups(step: Step, geometry: _Geometry, dtype: torch.dtype) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    """Decodes of similar length run as one padded batch: its requests, cache rows and mask."""
    similar, groups, device = defaultdict(list), [], step.slots.device
    for request, start in enumerate(step.starts[: step.shape.decodes]):
        similar[max(start, 255).bit_length()].append(request)
    for requests in similar.values():
        starts = [step.starts[request] for request in requests]
        positions, last = torch.arange(max(starts) + 1, device=device), step.positions[requests, None]
        mask = None
        if min(starts) < max(starts):
            mask = torch.where(positions > last, -torch.inf, 0.0).to(dtype)[:, None, None]
        # Padding repeats the last real row: unwritten memory may hold NaN, which a mask does not hide.
        rows = _context_rows(step, geometry, requests, positions.minimum(last))
        groups.append((torch.tensor(requests, device=device), rows, mask))
    return groups


def _prompt_rows(step: Step, geometry: _Geometry) -> list[tuple[Span, Tensor]]:
    spans = list(step.spans())[step.shape.decodes :]
    positions = [torch.arange(span.end, device=step.slots.device)[None] for span in spans]
    return [(span, _context_rows(step, geometry, [span.request], at)) for span, at in zip(spans, positions)]
