"""Grouped-query attention."""

from typing import Any

from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.layers.projection import Projection
from headrace.layers.residual import Residual
from headrace.layers.weights import Dim, Weights


class Attention:
    def __init__(
        self,
        weights: Weights,
        config: Any,
        rope: Tensor,
        *,
        scale: float | None,
        qk_norm: bool,
        qkv_bias: bool,
        out_bias: bool,
    ) -> None:
        hidden, heads, kv_heads = config.hidden_size, config.num_attention_heads, config.num_key_value_heads
        width = rope.shape[1]
        if heads % kv_heads:
            raise UserError(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})")
        q, kv = (weights.mesh.tp.shard(count) for count in (heads, kv_heads))
        outputs: dict[str, Dim] = {"q_proj": q.times(width), "k_proj": kv.times(width), "v_proj": kv.times(width)}
        self.qkv = Projection.load(weights, outputs, hidden, qkv_bias)
        self.out = Projection.load(weights, {"o_proj": hidden}, q.times(width), out_bias)
        norms = [weights.norm(name, width, config.rms_norm_eps) for name in ("q_norm", "k_norm") if qk_norm]
        self.spec = ops.GqaSpec(q.size, scale or width**-0.5, rope, *norms)
        self.cache = weights.cache_field(kv.size, width, width)
        self.cache_fields = [self.cache]

    def __call__(self, stream: Residual, step: ops.Step) -> None:
        qkv = ops.linear(stream.x, *self.qkv, norm=stream.norm)
        stream.add_projection(step.context.gqa_attention(qkv, self.cache.pages, self.spec, step), *self.out)
