"""Gated DeltaNet, the linear attention of Qwen3-Next and Qwen3.5. Tensor ranks split its key heads."""

from itertools import accumulate

import torch
from torch import Tensor

from headrace import ops
from headrace.kv_cache.field import CacheField
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.parallel import Shard


class GatedDeltaNet:
    def __init__(self, weights: Weights, config: ModelConfig, *, interleaved: bool) -> None:
        """An `interleaved` checkpoint has two input projections, whose rows go by key head. Others have four."""
        hidden = config.hidden_size
        heads = weights.mesh.tp.shard(config.linear_num_key_heads)
        shape = ops.DeltaNetShape(
            group=config.linear_num_value_heads // config.linear_num_key_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        value_heads = heads.times(shape.group)
        values = value_heads.times(shape.value_dim)
        weights.backend.expect(ops.gated_delta_net)
        self.shape = shape
        self.interleaved = interleaved

        # The gates are few, and an error in a decay compounds, so they are never run quantized.
        if interleaved:
            qkvz = heads.times(shape.channels + shape.group * shape.value_dim)
            self.qkvz = Linear.load(weights, {"in_proj_qkvz": qkvz}, hidden)
            self.ba = Linear.load(weights.for_tensors(), {"in_proj_ba": value_heads.times(2)}, hidden)
        else:
            qkv = _channel_shards(heads, shape)
            self.qkvz = Linear.load(weights, {"in_proj_qkv": qkv, "in_proj_z": values}, hidden)
            self.ba = Linear.load(weights.for_tensors(), {"in_proj_b": value_heads, "in_proj_a": value_heads}, hidden)
        self.out = Linear.load(weights, {"out_proj": hidden}, values)
        self.weights = ops.DeltaNetWeights(
            conv=_load_conv(weights, heads, shape),
            decay_rates=weights.take("A_log", value_heads, dtype=torch.float32).exp_().view(-1, shape.group),
            dt_bias=weights.take("dt_bias", value_heads, dtype=torch.float32).view(-1, shape.group),
            # Unlike the model's other norms, this one adds no 1 to its weight.
            norm=ops.Norm(weights.take("norm.weight", shape.value_dim, dtype=torch.float32), config.rms_norm_eps),
        )
        self.state = CacheField(heads.size, shape.row_width, torch.float32, group="state")
        self.cache_fields = [self.state]

    def __call__(self, residual: Residual, step: ops.Step) -> None:
        qkvz = self.qkvz(residual.x, norm=residual.norm)
        ba = self.ba(residual.x, norm=residual.norm)
        inputs = ops.DeltaNetInputs.split(qkvz, ba, self.shape, interleaved=self.interleaved)
        residual.add_projection(self.out, ops.gated_delta_net(inputs, self.state.pages, self.weights, step))


def _channel_shards(heads: Shard, shape: ops.DeltaNetShape) -> list[Shard]:
    """These heads' rows in a tensor that holds all the queries, then all the keys, and then all the values."""
    parts = [heads.times(width) for width in shape.channel_widths]
    starts = accumulate((part.whole for part in parts), initial=0)
    whole = heads.whole * shape.channels
    return [Shard(start + part.start, start + part.stop, whole) for start, part in zip(starts, parts)]


def _load_conv(weights: Weights, heads: Shard, shape: ops.DeltaNetShape) -> Tensor:
    """[key heads, taps, channels]"""
    conv = weights.empty(heads.size, shape.taps, shape.channels, dtype=torch.float32)
    for rows, target in zip(_channel_shards(heads, shape), conv.split(shape.channel_widths, 2)):
        stored = weights.take("conv1d.weight", rows, 1, shape.taps, dtype=torch.float32)
        target.copy_(stored.view(heads.size, -1, shape.taps).mT)
    return conv
