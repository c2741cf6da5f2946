"""Linear layers."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from headrace import ops
from headrace.layers.weights import Dim, Rows, Weights, as_shard


@dataclass(frozen=True)
class Linear:
    weight: ops.Matrix
    bias: Tensor | None
    activation: ops.Activation | None  # With one, the outputs are a gate and an up projection, which it joins.

    @classmethod
    def load(
        cls,
        weights: Weights,
        outputs: Rows,
        inputs: Dim,
        *,
        bias: bool = False,
        activation: ops.Activation | None = None,
    ) -> Self:
        """One layer whose outputs are those of the checkpoint's named layers, side by side."""
        matrix = weights.matrix({f"{name}.weight": dim for name, dim in outputs.items()}, inputs)
        biases = None
        # Ranks that split the inputs sum their results, so only the first adds the bias.
        if bias and as_shard(inputs).start == 0:
            biases = weights.stack({f"{name}.bias": dim for name, dim in outputs.items()})
        return cls(weights.backend.pack_weight(matrix, gated=activation is not None), biases, activation)

    def __call__(
        self,
        x: Tensor,
        *,
        norm: ops.Norm | None = None,
        scale: float = 1.0,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`residual + scale * layer(norm(x))`"""
        return ops.linear(
            x,
            self.weight,
            self.bias,
            norm=norm,
            gated=self.activation is not None,
            activation=self.activation or ops.SWIGLU,
            scale=scale,
            residual=residual,
            out=out,
        )
