"""Expanded MLA: each head's keys and values are rebuilt from the latents, which pays if many queries share them."""

import torch
from torch import Tensor

from headrace.ops.attention_parts import attend, read_cache
from headrace.ops.dispatch import Op
from headrace.ops.merge import merge_parts
from headrace.ops.mla_preprocess import MlaQueries, MlaWeights
from headrace.ops.step import Step


@Op
def expanded_attention(
    q: MlaQueries, cache: Tensor, weights: MlaWeights, scale: float, step: Step, first: int, chunk: int, out: Tensor
) -> None:
    """Fills `out`, [tokens, heads, value], for the requests from `first` on, expanding `chunk` keys at a time."""
    heads, latent, _ = weights.key_up.shape
    for span in list(step.spans())[first:]:
        queries, result = torch.cat([q.nope[span.tokens], q.rope[span.tokens]], 2), None
        for start in range(0, span.end, chunk):
            rows = read_cache(cache, step, span.request, start, min(start + chunk, span.end), out.dtype, latent)
            nope, values = expand(rows[:, :latent], weights)
            keys = torch.cat([nope, rows[:, latent:].expand(heads, -1, -1)], 2)
            part = attend(queries, keys, values, scale, span.start - start)
            if result is not None:
                outs, lses = (torch.stack(pair) for pair in zip(result, part))
                part = merge_parts.reference(outs, lses), lses.logsumexp(0)
            result = part
        assert result is not None
        out[span.tokens] = result[0]


def expand(latents: Tensor, weights: MlaWeights) -> tuple[Tensor, Tensor]:
    """[keys, latent] -> [heads, keys, nope] and [heads, keys, value]."""
    shared = latents.expand(len(weights.key_up), -1, -1)
    return torch.bmm(shared, weights.key_up), torch.bmm(shared, weights.value_up.mT)
