"""What surrounds multi-head latent attention (MLA), whose cache is [pages, 1, page size, latent | rope key]."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.attention_parts import write_cache
from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.projection import linear
from headrace.ops.quantized import Matrix, dequantize
from headrace.ops.rope import rotate
from headrace.ops.step import Step


class MlaWeights(NamedTuple):
    """Laid out at load: projections of one input are stacked, and RoPE rows are in half-split order."""

    down: Matrix  # rows: query latent (or the queries, if there is none) | latent | rope key | indexer's
    down_bias: Tensor | None
    q_norm: Norm | None
    q_up: Matrix | None  # rows: each head's nope and rope | indexer's
    kv_norm: Norm
    key_up: Matrix  # [heads, latent, nope]
    value_up: Matrix  # [heads, value, latent]
    rope: Tensor
    index_down: Matrix | None = None  # the indexer's rows, where a quantized `down` cannot hold them


class MlaQueries(NamedTuple):
    absorbed: Tensor  # [absorbed tokens, heads, latent]
    nope: Tensor  # [tokens, heads, nope]
    rope: Tensor  # [tokens, heads, rope]
    index_queries: Tensor  # what the indexer's rows of `q_up` made of the query latent
    index_inputs: Tensor  # what its rows of `down` made of the input


class MlaProjections(NamedTuple):
    q: Tensor  # [tokens, heads, nope | rope]
    kv: Tensor  # [tokens, latent | rope key]
    index_queries: Tensor
    index_inputs: Tensor


def project_down_and_up(h: Tensor, norm: Norm | None, weights: MlaWeights) -> MlaProjections:
    """Run the stacked projections, and cut their outputs apart."""
    num_heads, latent, nope = weights.key_up.shape
    rope = weights.rope.shape[1]
    q_width = num_heads * (nope + rope)
    kv_start = len(weights.q_norm.weight) if weights.q_norm else q_width

    down = linear(h, weights.down, weights.down_bias, norm=norm)
    q, kv, index_inputs = down.tensor_split([kv_start, kv_start + latent + rope], dim=1)
    if weights.q_up is not None:
        q = linear(q, weights.q_up, norm=weights.q_norm)
    if weights.index_down is not None:
        index_inputs = linear(h, weights.index_down, norm=norm)
    return MlaProjections(
        q=q[:, :q_width].unflatten(1, (num_heads, -1)),
        kv=kv,
        index_queries=q[:, q_width:],
        index_inputs=index_inputs,
    )


@Op
def mla_preprocess(
    h: Tensor, norm: Norm | None, weights: MlaWeights, cache: Tensor, step: Step, absorbed: int
) -> MlaQueries:
    """All that comes before attention: projections, norms, RoPE, absorption and the cache write."""
    num_heads, latent, nope = weights.key_up.shape
    projected = project_down_and_up(h, norm, weights)

    latents = rms_norm(projected.kv[:, :latent], weights.kv_norm)[:, None]
    rope_keys = rotate(projected.kv[:, None, latent:], weights.rope, step.positions)
    write_cache(cache, step.slots, torch.cat([latents, rope_keys], dim=2), latent)

    q_nope = projected.q[..., :nope]
    q_absorbed = h.new_empty(absorbed, num_heads, latent)
    if absorbed:
        head_linear(q_nope[:absorbed], weights.key_up, q_absorbed)
    return MlaQueries(
        absorbed=q_absorbed,
        nope=q_nope,
        rope=rotate(projected.q[..., nope:], weights.rope, step.positions),
        index_queries=projected.index_queries,
        index_inputs=projected.index_inputs,
    )


@Op
def head_linear(x: Tensor, weight: Matrix, out: Tensor) -> None:
    """Apply a matrix to each head: [tokens, heads, in] and [heads, out, in] -> [tokens, heads, out]."""
    out.copy_(torch.einsum("thi,hoi->tho", x, dequantize(weight, x.dtype)))
