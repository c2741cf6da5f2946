"""Linear layers and the gated MLP."""

from typing import NamedTuple, Self

from torch import Tensor

from headrace import ops
from headrace.layers.residual import Residual
from headrace.layers.weights import Dim, Weights, as_shard


class Projection(NamedTuple):
    weight: ops.Matrix
    bias: Tensor | None

    @classmethod
    def load(
        cls, weights: Weights, outputs: dict[str, Dim], inputs: Dim, bias: bool = False, *, gated: bool = False
    ) -> Self:
        """One projection whose outputs are those of the named linear layers, side by side."""
        matrix = weights.backend.pack_weight(
            weights.matrix({f"{name}.weight": dim for name, dim in outputs.items()}, inputs), gated=gated
        )
        # Ranks that split the inputs sum their results, so only the first adds the bias.
        if not bias or as_shard(inputs).start:
            return cls(matrix, None)
        return cls(matrix, weights.stack({f"{name}.bias": dim for name, dim in outputs.items()}))


class GatedMlp:
    def __init__(self, weights: Weights, hidden: int, width: int, bias: bool = False) -> None:
        shard = weights.mesh.tp.shard(width)
        self.gate_up = Projection.load(weights, {"gate_proj": shard, "up_proj": shard}, hidden, bias, gated=True)
        self.down = Projection.load(weights, {"down_proj": hidden}, shard, bias)

    def __call__(self, stream: Residual, step: ops.Step) -> None:
        stream.add_projection(ops.linear(stream.x, *self.gate_up, norm=stream.norm, gated=True), *self.down)
