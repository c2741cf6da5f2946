"""Grouped-query attention."""

import torch
from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.parallel import Shard


class Attention:
    """`qk_norm` normalizes each head, and `joint_qk_norm` all heads together. `ops.GqaSpec` explains the rest.

    Without a `scale`, scores are divided by the square root of a head's width.
    """

    def __init__(
        self,
        weights: Weights,
        config: ModelConfig,
        rope: Tensor,
        *,
        scale: float | None = None,
        qk_norm: bool = False,
        joint_qk_norm: bool = False,
        qkv_bias: bool = False,
        out_bias: bool = False,
        window: int = 0,
        sinks: bool = False,
        output_gate: bool = False,
    ) -> None:
        hidden = config.hidden_size
        head_dim = config.head_dim
        all_heads = config.num_attention_heads
        all_kv_heads = config.num_key_value_heads
        if all_heads % all_kv_heads:
            raise UserError(f"num_key_value_heads ({all_kv_heads}) does not divide num_attention_heads ({all_heads})")
        if sinks and weights.mesh.context.size > 1:
            raise UserError("context parallelism does not support a model with attention sinks")
        self._tp = weights.mesh.tp
        heads = self._tp.shard(all_heads)
        kv_heads = weights.mesh.shard_map(all_kv_heads).heads
        q_width = heads.times(head_dim)
        kv_width = Shard(kv_heads.start, kv_heads.stop, all_kv_heads).times(head_dim)

        outputs = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        if output_gate:
            outputs["q_proj"] = q_width.times(2)
        self.qkv = Linear.load(weights, outputs, hidden, bias=qkv_bias)
        self.out = Linear.load(weights, {"o_proj": hidden}, q_width, bias=out_bias)
        if scale is None:
            scale = head_dim**-0.5
        self.spec = ops.GqaSpec(heads=heads.size, scale=scale, rope=rope, window=window, output_gate=output_gate)
        if sinks:
            self.spec = self.spec._replace(sinks=weights.take("sinks", heads, dtype=torch.float32))
        if qk_norm:
            self.spec = self.spec._replace(
                q_norm=weights.norm("q_norm", head_dim, config.rms_norm_eps),
                k_norm=weights.norm("k_norm", head_dim, config.rms_norm_eps),
            )
        self.joint_norm: ops.JointNorm | None = None
        if joint_qk_norm:
            weight = weights.stack({"q_norm.weight": q_width, "k_norm.weight": kv_width})
            self.joint_norm = ops.JointNorm(weight, q_width=q_width.size, eps=config.rms_norm_eps, ranks=self._tp.size)
        self.cache = weights.cache_field(len(kv_heads), head_dim, head_dim, window=window)
        self.cache_fields = [self.cache]

    def __call__(self, residual: Residual, step: ops.Step) -> None:
        residual.add_projection(self.out, self.attend(residual, step))

    def attend(self, residual: Residual, step: ops.Step) -> Tensor:
        """The input of the output projection."""
        qkv = self.qkv(residual.x, norm=residual.norm)
        if self.joint_norm:
            mean_squares = self._tp.all_reduce(ops.qk_mean_squares(qkv, self.joint_norm))
            qkv = ops.joint_qk_norm(qkv, mean_squares, self.joint_norm)
        if self.spec.window:
            assert step.window is not None
            step = step.window
        return step.context.gqa_attention(qkv, self.cache.pages, self.spec, step)
