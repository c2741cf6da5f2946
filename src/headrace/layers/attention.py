"""Grouped-query attention."""

from typing import Any

from torch import Tensor

from headrace import ops
from headrace.layers.cache_field import CacheField
from headrace.layers.projection import Projection
from headrace.layers.weights import Weights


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
            raise ValueError(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})")
        outputs = {"q_proj": heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
        self.qkv = Projection.load(weights, outputs, hidden, qkv_bias)
        self.out = Projection.load(weights, {"o_proj": hidden}, heads * width, out_bias)
        norms = [weights.norm(name, width, config.rms_norm_eps) for name in ("q_norm", "k_norm") if qk_norm]
        self.spec = ops.GqaSpec(heads, scale or width**-0.5, rope, *norms)
        self.cache = CacheField(kv_heads, 2 * width)
        self.cache_fields = [self.cache]

    def __call__(self, h: Tensor, norm: ops.Norm, scale: float, step: ops.Step) -> Tensor:
        attended = ops.gqa_attention(self.qkv(h, norm=norm), self.cache.pages, self.spec, step)
        return self.out(attended, residual=h, scale=scale)
