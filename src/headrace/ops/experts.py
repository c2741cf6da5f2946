"""The experts' gated MLPs, from grouping tokens by expert to the weighted sum."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.activation import SWIGLU, Activation
from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.projection import linear
from headrace.ops.quantized import Matrix
from headrace.ops.routing import Routes


class ExpertWeights(NamedTuple):
    gate_up: Matrix  # [experts, 2 * width, hidden]
    down: Matrix  # [experts, hidden, width]
    gate_up_bias: Tensor | None = None  # [experts, 2 * width]
    down_bias: Tensor | None = None  # [experts, hidden]
    activation: Activation = SWIGLU


@Op
def run_experts(
    x: Tensor, norm: Norm | None, weights: ExpertWeights, routes: Routes, scale: float, residual: Tensor | None
) -> Tensor:
    """`residual + scale * sum(weight * expert(norm(x)))` over each token's routes."""
    if norm:
        x = rms_norm(x, norm)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in routes.experts[routes.experts >= 0].unique().tolist():
        tokens, choices = torch.where(routes.experts == expert)
        gate_up_bias = _bias_of(weights.gate_up_bias, expert)
        inner = linear(x[tokens], weights.gate_up[expert], gate_up_bias, gated=True, activation=weights.activation)
        output = linear(inner, weights.down[expert], _bias_of(weights.down_bias, expert))
        total[tokens] += output * routes.weights[tokens, choices, None]  # A token chooses an expert only once.
    total *= scale
    if residual is not None:
        total += residual
    return total.to(x.dtype)


def _bias_of(biases: Tensor | None, expert: int) -> Tensor | None:
    return None if biases is None else biases[expert]
