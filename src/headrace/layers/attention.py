"""Grouped-query attention."""

from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.weights import Dim, Weights
from headrace.model_config import ModelConfig
from headrace.parallel import Shard


class Attention:
    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        rope: Tensor,
        *,
        scale: float,
        qk_norm: bool,
        qkv_bias: bool,
        out_bias: bool,
    ) -> None:
        hidden = config.hidden_size
        head_dim = config.head_dim
        all_heads = config.num_attention_heads
        all_kv_heads = config.num_key_value_heads
        if all_heads % all_kv_heads:
            raise UserError(f"num_key_value_heads ({all_kv_heads}) does not divide num_attention_heads ({all_heads})")
        heads = weights.mesh.tp.shard(all_heads)
        kv_heads = weights.mesh.shard_map(all_kv_heads).heads
        q_width = heads.times(head_dim)
        kv_width = Shard(kv_heads.start, kv_heads.stop, all_kv_heads).times(head_dim)

        outputs: dict[str, Dim] = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        self.qkv = Linear.load(weights, outputs, hidden, bias=qkv_bias)
        self.out = Linear.load(weights, {"o_proj": hidden}, q_width, bias=out_bias)
        self.spec = ops.GqaSpec(heads=heads.size, scale=scale, rope=rope)
        if qk_norm:
            self.spec = self.spec._replace(
                q_norm=weights.norm("q_norm", head_dim, config.rms_norm_eps),
                k_norm=weights.norm("k_norm", head_dim, config.rms_norm_eps),
            )
        self.cache = weights.cache_field(len(kv_heads), head_dim, head_dim)
        self.cache_fields = [self.cache]

    def __call__(self, residual: Residual, step: ops.Step) -> None:
        qkv = self.qkv(residual.x, norm=residual.norm)
        attended = step.context.gqa_attention(qkv, self.cache.pages, self.spec, step)
        residual.add_projection(self.out, attended)
