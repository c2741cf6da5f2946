"""A mixture of experts. Shared experts are stored and run as experts that every token chooses."""

from typing import Self

from torch import Tensor

from headrace import ops
from headrace.layers.weights import Weights


class Experts:
    def __init__(self, router: Tensor, gate_up: Tensor, down: Tensor, gating: ops.Gating) -> None:
        experts, groups = len(router), gating.groups
        if experts % groups or not 0 < gating.top_k <= experts // groups * gating.top_groups:
            raise ValueError(
                f"num_experts_per_tok ({gating.top_k}) cannot be chosen from {gating.top_groups} of {groups} equal "
                f"groups of the {experts} experts"
            )
        self.router, self.gating = router, gating
        self.weights = ops.ExpertWeights(ops.pack_experts(gate_up), ops.pack_experts(down))

    @classmethod
    def load(cls, weights: Weights, experts: int, hidden: int, width: int, gating: ops.Gating) -> Self:
        """From a tensor for each expert's each projection, as DeepSeek, GLM and Qwen publish them."""
        gate_up = weights.empty(experts + gating.shared, 2, width, hidden)
        down = weights.empty(experts + gating.shared, hidden, width)
        for expert in range(experts):
            for name, out in zip(("gate", "up", "down"), (*gate_up[expert], down[expert])):
                weights.read_into(f"experts.{expert}.{name}_proj.weight", out)
        if shared := gating.shared:  # The file holds them as one wide MLP, whose sum splits by inner unit.
            wide = weights / "shared_experts"
            stacked = wide.stack({"gate_proj.weight": shared * width, "up_proj.weight": shared * width}, hidden)
            gate_up[experts:] = stacked.view(2, shared, width, hidden).transpose(0, 1)
            down[experts:] = (
                wide.take("down_proj.weight", hidden, shared * width).view(hidden, shared, width).transpose(0, 1)
            )
        return cls(weights.take("gate.weight", experts, hidden), gate_up.flatten(1, 2), down, gating)

    @classmethod
    def load_stacked(cls, weights: Weights, experts: int, hidden: int, width: int, gating: ops.Gating) -> Self:
        """From tensors that hold all the experts, as Granite publishes them."""
        gate_up = weights.take("input_linear.weight", experts, 2 * width, hidden)
        down = weights.take("output_linear.weight", experts, hidden, width)
        return cls(weights.take("router.layer.weight", experts, hidden), gate_up, down, gating)

    def __call__(self, h: Tensor, norm: ops.Norm, scale: float, step: ops.Step) -> Tensor:
        # For one token the norm is cheaper inside both products than as a launch of its own.
        x, pending = (h, norm) if len(h) == 1 else (ops.rms_norm(h, norm), None)
        routes = ops.route(x, pending, self.router, self.gating, step)
        return ops.run_experts(x, pending, self.weights, routes, scale, h)
