"""Linear layers and the gated MLP."""

from typing import Any, Self

from torch import Tensor

from headrace import ops
from headrace.layers.weights import Weights


class Projection:
    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.weight, self.bias = ops.pack_weight(weight), bias

    @classmethod
    def load(cls, weights: Weights, outputs: dict[str, int], inputs: int, bias: bool = False) -> Self:
        """One projection whose outputs are those of the named linear layers, side by side."""
        matrix = weights.stack({f"{name}.weight": size for name, size in outputs.items()}, inputs)
        return cls(matrix, weights.stack({f"{name}.bias": size for name, size in outputs.items()}) if bias else None)

    def __call__(self, x: Tensor, **fused: Any) -> Tensor:
        """`ops.linear` lists what can be fused."""
        return ops.linear(x, self.weight, self.bias, **fused)


class GatedMlp:
    def __init__(self, weights: Weights, hidden: int, width: int, bias: bool = False) -> None:
        self.gate_up = Projection.load(weights, {"gate_proj": width, "up_proj": width}, hidden, bias)
        self.down = Projection.load(weights, {"down_proj": hidden}, width, bias)

    def __call__(self, h: Tensor, norm: ops.Norm, scale: float, step: ops.Step) -> Tensor:
        return self.down(self.gate_up(h, norm=norm, gated=True), residual=h, scale=scale)
