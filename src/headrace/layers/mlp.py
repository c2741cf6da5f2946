"""The gated MLP."""

from headrace import ops
from headrace.errors import UserError
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig

_ACTIVATIONS = {"silu": ops.SWIGLU, "swish": ops.SWIGLU, "gelu_pytorch_tanh": ops.GEGLU, "gelu_new": ops.GEGLU}


def activation_of(config: ModelConfig) -> ops.Activation:
    if config.hidden_act not in _ACTIVATIONS:
        raise UserError(f"hidden_act {config.hidden_act!r} is not supported; these are: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[config.hidden_act]


def load_projections(
    weights: Weights, *, hidden: int, width: int, activation: ops.Activation, bias: bool = False
) -> tuple[Linear, Linear]:
    """This rank's shard of an MLP: its gate and up projections as one, and its down projection."""
    inner = weights.mesh.tp.shard(width)
    gate_up = Linear.load(weights, {"gate_proj": inner, "up_proj": inner}, hidden, bias=bias, activation=activation)
    return gate_up, Linear.load(weights, {"down_proj": hidden}, inner, bias=bias)


class GatedMlp:
    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self.gate_up, self.down = load_projections(
            weights,
            hidden=config.hidden_size,
            width=config.intermediate_size,
            activation=activation_of(config),
            bias=config.mlp_bias,
        )

    def __call__(self, residual: Residual, step: ops.Step) -> None:
        inner = self.gate_up(residual.x, norm=residual.norm)
        residual.add_projection(self.down, inner)
