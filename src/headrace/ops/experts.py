"""The experts' gated MLPs, from grouping tokens by expert to the weighted sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.projection import linear
from headrace.ops.quantized import FEW_TOKENS, WIDEST_GROUP, Matrix, Quantized, dequantize, rounded
from headrace.ops.routing import Routes


class ExpertWeights(NamedTuple):
    """A matrix for each expert: one tensor, or a list where a CPU has packed them."""

    gate_up: Matrix | list[Matrix]  # [experts, 2 * width, hidden]
    down: Matrix | list[Matrix]  # [experts, hidden, width]


def inner_group(down: Quantized) -> int:
    """The SwiGLU's output is quantized tile by tile as it is made, so there a whole row cannot share a scale."""
    return min(down.group, WIDEST_GROUP)


@Op
def run_experts(
    x: Tensor, norm: Norm | None, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    """`residual + scale * sum(weight * expert(norm(x)))` over each token's routes."""
    x = rms_norm.reference(x, norm) if norm else x
    experts, order = routes.experts.flatten().sort(stable=True)
    experts, counts = experts.unique_consecutive(return_counts=True)
    tokens, outputs = order // routes.experts.shape[1], []
    for expert, rows in zip(experts.tolist(), x.index_select(0, tokens).split_with_sizes(counts.tolist())):
        if expert < 0:
            outputs.append(torch.zeros_like(rows))
        else:
            for matrix, gated in (weights.gate_up[expert], True), (weights.down[expert], False):
                if isinstance(matrix, Quantized):
                    if len(x) > FEW_TOKENS:  # The whole step decides, not this expert's share of it.
                        rows = rounded(rows, matrix.values.dtype, matrix.group if gated else inner_group(matrix))
                    matrix = dequantize(matrix, x.dtype)
                rows = linear(rows, matrix, gated=gated)
            outputs.append(rows)
    total = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual.to(torch.float32, copy=True)
    if outputs:
        total.index_add_(0, tokens, torch.cat(outputs) * routes.weights.flatten()[order, None], alpha=scale)
    return total.to(x.dtype)
