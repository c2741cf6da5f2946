"""Grouped-query attention on a paged cache of [pages, KV heads, page size, key | value]."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.attention_parts import attend, context_slots, read_cache, read_spans, write_cache
from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.rope import rotate
from headrace.ops.step import Step


class GqaSpec(NamedTuple):
    heads: int
    scale: float
    rope: Tensor
    q_norm: Norm | None = None
    k_norm: Norm | None = None


@Op
def gqa_attention(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> Tensor:
    """QK-norm, RoPE, the cache write and causal attention: [tokens, q | k | v] -> [tokens, heads * width]."""
    out, _ = _write_and_attend(qkv, cache, spec, step)
    return out.flatten(1)


@Op
def gqa_decode_part(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    """The same for decodes against part of their keys, perhaps none: [tokens, heads, width], and the log-sum-exps."""
    return _write_and_attend(qkv, cache, spec, step)


@Op
def gqa_write(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> None:
    """The keys' norm and RoPE, and the cache write, without attention."""
    _, k, v = _split_heads(qkv, spec)
    k = rotate(_norm_heads(k, spec.k_norm), spec.rope, step.positions)
    width = k.shape[2]
    write_cache(cache, step.slots, torch.cat([k, v], 2), width, width)


def _write_and_attend(qkv: Tensor, cache: Tensor, spec: GqaSpec, step: Step) -> tuple[Tensor, Tensor]:
    gqa_write(qkv, cache, spec, step)
    q, _, _ = _split_heads(qkv, spec)
    q = rotate(_norm_heads(q, spec.q_norm), spec.rope, step.positions)
    width = q.shape[2]
    out = q.new_empty(q.shape)
    lses = q.new_empty(q.shape[:2], dtype=torch.float32)
    for span in read_spans(step):
        slots = context_slots(cache, step, span)
        keys, values = read_cache(cache, slots, q.dtype, width, width).chunk(2, dim=2)
        out[span.tokens], lses[span.tokens] = attend(
            q[span.tokens], keys, values, scale=spec.scale, position=span.start
        )
    return out, lses


def _split_heads(qkv: Tensor, spec: GqaSpec) -> tuple[Tensor, Tensor, Tensor]:
    """The queries, keys and values, each as [tokens, heads, width]."""
    heads = qkv.unflatten(1, (-1, spec.rope.shape[1]))
    k, v = heads[:, spec.heads :].chunk(2, dim=1)
    return heads[:, : spec.heads], k, v


def _norm_heads(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return rms_norm(x.flatten(0, 1), norm).view(x.shape)
