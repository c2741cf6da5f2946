"""Grouped-query attention on a paged cache of [pages, KV heads, page size, key | value]."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.attention_parts import (
    attend,
    context_slots,
    first_visible,
    read_cache,
    read_spans,
    write_cache,
)
from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.rope import rotate
from headrace.ops.step import Step


class GqaHeads(NamedTuple):
    """Views of a projection's output, each as [tokens, heads, width]."""

    queries: Tensor
    gates: Tensor | None
    keys: Tensor
    values: Tensor

    @property
    def width(self) -> int:
        return self.keys.shape[2]


class GqaSpec(NamedTuple):
    heads: int
    scale: float
    rope: Tensor  # A table that is narrower than a head rotates only the head's first columns.
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    window: int = 0  # A query sees this many keys, its own among them, or with 0 all of them.
    sinks: Tensor | None = None  # [heads] in fp32: the score of one more key, whose value is 0
    output_gate: bool = False  # Each query is followed by a gate, whose sigmoid scales that head's output.

    def split(self, qkv: Tensor, cache: Tensor) -> GqaHeads:
        """The heads of [tokens, q | k | v]. The cache says how many keys and values there are."""
        kv_heads = cache.shape[1]
        query_parts = 2 * self.heads if self.output_gate else self.heads
        parts = qkv.unflatten(1, (query_parts + 2 * kv_heads, -1))
        queries, keys, values = parts.split([query_parts, kv_heads, kv_heads], dim=1)
        if self.output_gate:
            return GqaHeads(queries[:, 0::2], gates=queries[:, 1::2], keys=keys, values=values)
        return GqaHeads(queries, gates=None, keys=keys, values=values)


@Op
def gqa_attention(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> Tensor:
    """QK-norm, RoPE, the cache write and causal attention: [tokens, q | k | v] -> [tokens, heads * width].

    Keys behind the window of a request's first query are never read, and their entries in the page table may be junk.
    """
    out, _ = _write_and_attend(qkv, cache, spec, step)
    return out.flatten(1)


@Op
def gqa_decode_part(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    """The same for decodes against part of their keys, perhaps none: [tokens, heads, width], and the log-sum-exps."""
    return _write_and_attend(qkv, cache, spec, step)


@Op
def gqa_write(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> None:
    """The keys' norm and RoPE, and the cache write, without attention."""
    heads = spec.split(qkv, cache)
    k = rotate(_norm_heads(heads.keys, spec.k_norm), spec.rope, step.positions)
    write_cache(cache, step.slots, torch.cat([k, heads.values], 2), heads.width, heads.width)


def _write_and_attend(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    gqa_write(qkv, cache, spec, step)
    heads = spec.split(qkv, cache)
    q = rotate(_norm_heads(heads.queries, spec.q_norm), spec.rope, step.positions)
    out = q.new_empty(q.shape)
    lses = q.new_empty(q.shape[:2], dtype=torch.float32)
    for span in read_spans(step):
        first_key = first_visible(span.start, spec.window)
        slots = context_slots(cache, step, span, first_key)
        keys, values = read_cache(cache, slots, q.dtype, heads.width, heads.width).chunk(2, dim=2)
        attended, lse = attend(
            q[span.tokens], keys, values, scale=spec.scale, position=span.start - first_key, window=spec.window
        )
        if spec.sinks is not None:
            attended *= torch.sigmoid(lse - spec.sinks)[..., None]  # the keys' share of the softmax
            lse = torch.logaddexp(lse, spec.sinks)
        if heads.gates is not None:
            attended *= heads.gates[span.tokens].float().sigmoid()
        out[span.tokens] = attended
        lses[span.tokens] = lse
    return out, lses


def _norm_heads(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return rms_norm(x.flatten(0, 1), norm).view(x.shape)
