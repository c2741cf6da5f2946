"""What surrounds multi-head latent attention (MLA), whose cache is [pages, 1, page size, latent | rope key]."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.attention_parts import write_cache
from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.projection import linear
from headrace.ops.quantized import Matrix
from headrace.ops.rope import rotate
from headrace.ops.step import Step


class MlaWeights(NamedTuple):
    """Laid out at load: projections of one input are stacked, and RoPE rows are in half-split order."""

    down: Matrix  # rows: query latent (or the queries, if there is none) | latent | rope key | indexer's
    down_bias: Tensor | None
    q_norm: Norm | None
    q_up: Matrix | None  # rows: each head's nope and rope | indexer's
    kv_norm: Norm
    key_up: Tensor  # [heads, latent, nope]
    value_up: Tensor  # [heads, value, latent]
    rope: Tensor
    index_down: Tensor | None = None  # the indexer's rows, where a quantized `down` cannot hold them


class MlaQueries(NamedTuple):
    absorbed: Tensor  # [absorbed tokens, heads, latent]
    nope: Tensor  # [tokens, heads, nope]
    rope: Tensor  # [tokens, heads, rope]
    index_queries: Tensor  # what the indexer's rows of `q_up` made of the query latent
    index_inputs: Tensor  # what its rows of `down` made of the input


def project_down_and_up(h: Tensor, norm: Norm | None, weights: MlaWeights) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries as [tokens, heads, nope | rope], [tokens, latent | rope key], and the indexer's two."""
    (heads, latent, nope), rope = weights.key_up.shape, weights.rope.shape[1]
    down, width = linear(h, weights.down, weights.down_bias, norm=norm), heads * (nope + rope)
    first = len(weights.q_norm.weight) if weights.q_norm else width
    up = down[:, :first] if weights.q_up is None else linear(down[:, :first], weights.q_up, norm=weights.q_norm)
    last = first + latent + rope
    index_inputs = down[:, last:] if weights.index_down is None else linear(h, weights.index_down, norm=norm)
    return up[:, :width].unflatten(1, (heads, -1)), down[:, first:last], up[:, width:], index_inputs


@Op
def mla_preprocess(
    h: Tensor, norm: Norm | None, weights: MlaWeights, cache: Tensor, step: Step, absorbed: int
) -> MlaQueries:
    """All that comes before attention: projections, norms, RoPE, absorption and the cache write."""
    q, kv, *for_indexer = project_down_and_up(h, norm, weights)
    _, latent, nope = weights.key_up.shape
    key = rotate(kv[:, None, latent:], weights.rope, step)[:, 0]
    write_cache(cache, step, torch.cat([rms_norm.reference(kv[:, :latent], weights.kv_norm), key], 1), latent)
    q_latent = h.new_empty(absorbed, len(weights.key_up), latent)
    head_linear.reference(q[:absorbed, :, :nope], weights.key_up, q_latent)
    return MlaQueries(q_latent, q[..., :nope], rotate(q[..., nope:], weights.rope, step), *for_indexer)


@Op
def head_linear(x: Tensor, weight: Tensor, out: Tensor) -> None:
    """A matrix for each head: [tokens, heads, in] and [heads, out, in] -> [tokens, heads, out]."""
    out.copy_(torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1))
