"""The gated MLP."""

from headrace import ops
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig


class GatedMlp:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        hidden = config.hidden_size
        width = weights.mesh.tp.shard(config.intermediate_size)
        bias = config.mlp_bias
        self.gate_up = Linear.load(weights, {"gate_proj": width, "up_proj": width}, hidden, bias=bias, gated=True)
        self.down = Linear.load(weights, {"down_proj": hidden}, width, bias=bias)

    def __call__(self, residual: Residual, step: ops.Step) -> None:
        inner = self.gate_up(residual.x, norm=residual.norm)
        residual.add_projection(self.down, inner)
