"""Expanded MLA: each head's keys and values are rebuilt from the latents, which pays if many queries share them."""

import torch
from torch import Tensor

from headrace.ops.attention_parts import attend, context_slots, read_cache, read_spans
from headrace.ops.dispatch import Op
from headrace.ops.merge import merge_parts
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights
from headrace.ops.quantized import dequantize
from headrace.ops.step import Step


@Op
def expanded_attention(
    q: MlaQueries, cache: Tensor, weights: MlaWeights, scale: float, step: Step, first: int, chunk: int, out: Tensor
) -> None:
    """Fills `out`, [tokens, heads, value], for the requests from `first` on, expanding `chunk` keys at a time."""
    latent = weights.key_up.shape[1]
    for span in read_spans(step)[first:]:
        queries = torch.cat([q.nope[span.tokens], q.rope[span.tokens]], dim=2)
        slots = context_slots(cache, step, span)
        merged = torch.zeros_like(out[span.tokens], dtype=torch.float32)
        merged_lse = merged.new_full(merged.shape[:2], -torch.inf)
        for start in range(0, span.end, chunk):
            rows = read_cache(cache, slots[start : start + chunk], out.dtype, latent)
            keys, values = _keys_and_values(rows[:, 0], weights)
            part, part_lse = attend(queries, keys, values, scale=scale, position=span.start - start)
            lses = torch.stack([merged_lse, part_lse])
            merged = merge_parts(torch.stack([merged, part]), lses)
            merged_lse = lses.logsumexp(0)
        out[span.tokens] = merged


def _keys_and_values(rows: Tensor, weights: MlaWeights) -> tuple[Tensor, Tensor]:
    """Expand cache rows in fp32: [keys, latent | rope] -> [keys, heads, nope | rope] and [keys, heads, value]."""
    num_heads, latent, _ = weights.key_up.shape
    latents = rows[:, :latent].float()
    nope_keys = torch.einsum("sc,hcd->shd", latents, dequantize(weights.key_up, rows.dtype).float())
    values = torch.einsum("sc,hdc->shd", latents, dequantize(weights.value_up, rows.dtype).float())
    rope_keys = rows[:, None, latent:].float().expand(-1, num_heads, -1)
    return torch.cat([nope_keys, rope_keys], dim=2), values
