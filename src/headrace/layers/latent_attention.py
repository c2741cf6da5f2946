"""DeepSeek's multi-head latent attention, dense or sparse."""

import math
from typing import Any

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.indexer import Indexer
from headrace.layers.projection import Projection
from headrace.layers.residual import Residual
from headrace.layers.rope import to_half_split
from headrace.layers.weights import Dim, Weights

LATENT_EPS = 1e-6  # transformers' value, whatever rms_norm_eps says


class LatentAttention:
    def __init__(
        self, weights: Weights, config: Any, rope: Tensor, interleaved: bool, top_k: int | None, indexer: Indexer | None
    ) -> None:
        """A sparse layer without an indexer uses the choice of the last layer that has one."""
        self.indexer, self.top_k = indexer, top_k
        self.weights = _lay_out(weights, config, rope, interleaved, indexer)
        _, value, latent = self.weights.value_up.shape
        values = weights.mesh.tp.shard(config.num_attention_heads).times(value)
        self.out = Projection.load(weights, {"o_proj": config.hidden_size}, values, config.attention_bias)
        self.scale = _softmax_scale(config)
        self.widths = latent, config.qk_nope_head_dim + value
        self.chunk = weights.backend.platform.expanded_keys
        self.cache = weights.cache_field(1, latent, rest=rope.shape[1])
        self.cache_fields = [self.cache, indexer.cache] if indexer else [self.cache]

    def __call__(self, stream: Residual, step: ops.Step) -> None:
        x, weights, cache = stream.x, self.weights, step.context.open_cache(self.cache.pages)
        absorbed = step.shared(ops.choose_absorbed, *self.widths, self.top_k)
        q = ops.mla_preprocess(x, stream.norm, weights, cache, step, absorbed.tokens)
        step.context.commit_cache(cache, self.cache.pages, step)
        if self.indexer:
            step.chosen = self.indexer(q, step, absorbed)
        values = x.new_empty(len(x), *weights.value_up.shape[:2])
        if absorbed.tokens:
            latents = step.context.absorbed_attention(q, cache, step, scale=self.scale, requests=absorbed.requests)
            ops.head_linear(latents, weights.value_up, values[: absorbed.tokens])
        if absorbed.tokens < len(x):
            ops.expanded_attention(q, cache, weights, self.scale, step, absorbed.requests, self.chunk, values)
        stream.add_projection(values.flatten(1), *self.out)


def _softmax_scale(config: Any) -> float:
    rope, scale = config.rope_parameters, (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return scale


def _lay_out(weights: Weights, config: Any, rope: Tensor, interleaved: bool, indexer: Indexer | None) -> ops.MlaWeights:
    hidden, heads, q_rank = config.hidden_size, weights.mesh.tp.shard(config.num_attention_heads), config.q_lora_rank
    latent, nope, rope_width = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim

    def reordered(rows: Tensor, head_width: int) -> Tensor:
        return to_half_split(rows, head_width, head_width - rope_width, rope_width) if interleaved else rows

    def with_rope(name: str, rows: Dim, columns: int, head_width: int) -> ops.Matrix:
        return ops.map_rows(weights.matrix({name: rows}, columns), lambda stored: reordered(stored, head_width))

    query_name = "q_b_proj.weight" if q_rank else "q_proj.weight"
    queries = with_rope(query_name, heads.times(nope + rope_width), q_rank or hidden, nope + rope_width)
    down = [
        weights.matrix({"q_a_proj.weight": q_rank}, hidden) if q_rank else queries,
        with_rope("kv_a_proj_with_mqa.weight", latent + rope_width, hidden, latent + rope_width),
    ]
    up, index_down = [queries], None
    if indexer:
        index_down, index_up = indexer.projections(weights / "indexer", config)
        up.append(index_up)
        if isinstance(down[0], Tensor):
            down, index_down = [*down, index_down], None
    bias = None
    if config.attention_bias:
        biases = [weights.empty(len(rows)).zero_() for rows in down]
        biases[0] = weights.take("q_a_proj.bias", q_rank) if q_rank else biases[0]
        biases[1] = reordered(weights.take("kv_a_proj_with_mqa.bias", latent + rope_width), latent + rope_width)
        bias = torch.cat(biases)
    kv_up = weights.take("kv_b_proj.weight", heads.times(nope + config.v_head_dim), latent).unflatten(
        0, (heads.size, -1)
    )
    return ops.MlaWeights(
        down=weights.backend.pack_weight(ops.join_rows(down, weights.dtype)),
        down_bias=bias,
        q_norm=weights.norm("q_a_layernorm", q_rank, LATENT_EPS) if q_rank else None,
        q_up=weights.backend.pack_weight(ops.join_rows(up, weights.dtype)) if q_rank else None,
        kv_norm=weights.norm("kv_a_layernorm", latent, LATENT_EPS),
        key_up=kv_up[:, :nope].mT.clone(memory_format=torch.contiguous_format),
        value_up=kv_up[:, nope:].clone(memory_format=torch.contiguous_format),
        rope=rope,
        index_down=None if index_down is None else weights.backend.pack_weight(index_down),
    )
