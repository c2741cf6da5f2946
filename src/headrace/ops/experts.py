"""The experts' gated MLPs, from grouping tokens by expert to the weighted sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.projection import linear, pack_weight
from headrace.ops.routing import Routes


class ExpertWeights(NamedTuple):
    """A matrix for each expert: one tensor, or a list where a CPU has packed them."""

    gate_up: Tensor | list[Tensor]  # [experts, 2 * width, hidden]
    down: Tensor | list[Tensor]  # [experts, hidden, width]


def pack_experts(weights: Tensor) -> Tensor | list[Tensor]:
    packed = [pack_weight(matrix) for matrix in weights]
    return packed if packed[0].is_mkldnn else weights


@Op
def run_experts(
    x: Tensor, norm: Norm | None, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    """`residual + scale * sum(weight * expert(norm(x)))` over each token's routes."""
    x = rms_norm.definition(x, norm) if norm else x
    experts, order = routes.experts.flatten().sort(stable=True)
    experts, counts = experts.unique_consecutive(return_counts=True)
    tokens, outputs = order // routes.experts.shape[1], []
    for expert, rows in zip(experts.tolist(), x.index_select(0, tokens).split_with_sizes(counts.tolist())):
        if expert < 0:
            outputs.append(torch.zeros_like(rows))
        else:
            hidden = linear.definition(rows, weights.gate_up[expert], gated=True)
            outputs.append(linear.definition(hidden, weights.down[expert]))
    total = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual.to(torch.float32, copy=True)
    if outputs:
        total.index_add_(0, tokens, torch.cat(outputs) * routes.weights.flatten()[order, None], alpha=scale)
    return total.to(x.dtype)
