"""The experts that every token takes, and how they run when they cannot join the routed ones."""

from typing import NamedTuple, Protocol

from torch import Tensor

from headrace import ops
from headrace.layers.expert_layouts import PROJECTIONS, ExpertSlot
from headrace.layers.mlp import load_projections
from headrace.layers.weights import Weights


class SharedMlp(Protocol):
    def __call__(self, x: Tensor, step: ops.Step, *, scale: float, residual: Tensor) -> Tensor:
        """`residual + scale * mlp(x)`"""


class SharedExperts(NamedTuple):
    """A layer's shared experts, which a checkpoint holds as one MLP."""

    weights: Weights
    width: int  # of them all together, or 0 if there are none
    gate: Tensor | None = None  # [1, hidden]: the sigmoid of its product weighs their output

    def can_join(self, *, width: int, is_quantized: bool) -> bool:
        """Whether they can be stored among routed experts of this width, which are quantized or not."""
        if not self.width:
            return True
        are_quantized = all(self.weights.is_quantized(f"{name}.weight") for name in PROJECTIONS)
        return self.width % width == 0 and are_quantized == is_quantized

    def load_apart(self, *, hidden: int, activation: ops.Activation) -> SharedMlp:
        if self.gate is None:
            return _PlainMlp(self.weights, hidden=hidden, width=self.width, activation=activation)
        return _MlpWithGate(self.weights, self.gate, width=self.width, activation=activation)


class _PlainMlp:
    def __init__(self, weights: Weights, *, hidden: int, width: int, activation: ops.Activation) -> None:
        self.gate_up, self.down = load_projections(weights, hidden=hidden, width=width, activation=activation)

    def __call__(self, x: Tensor, step: ops.Step, *, scale: float, residual: Tensor) -> Tensor:
        return self.down(self.gate_up(x), scale=scale, residual=residual)


class _MlpWithGate:
    """It runs as a mixture of one expert, with the gate for its router."""

    def __init__(self, weights: Weights, gate: Tensor, *, width: int, activation: ops.Activation) -> None:
        hidden = gate.shape[1]
        inner = weights.mesh.tp.shard(width)
        stack = ExpertSlot(
            gate_up=weights.matrix({"gate_proj.weight": inner, "up_proj.weight": inner}, hidden)[None],
            down=weights.matrix({"down_proj.weight": hidden}, inner)[None],
            width=inner,
        )
        self.router = weights.backend.pack_weight(gate)
        self.weights = stack.pack(weights.backend, activation)

    def __call__(self, x: Tensor, step: ops.Step, *, scale: float, residual: Tensor) -> Tensor:
        routes = ops.route(x, None, self.router, ops.Gating(top_k=1, sigmoid=True), step)
        return ops.run_experts(x, None, self.weights, routes, scale=scale, residual=residual)
