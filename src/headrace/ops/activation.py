"""The gated activations, as the constants of one formula."""

import math
from typing import NamedTuple

from torch import Tensor


class Activation(NamedTuple):
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset)`, once the two are clamped."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf  # of the gate from above, and of `up` from both sides
    up_offset: float = 0.0


SWIGLU = Activation()
# GELU's tanh approximation, since (1 + tanh(x)) / 2 is sigmoid(2x).
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
GEGLU = Activation(slope=_GELU_SLOPE, cubic=0.044715 * _GELU_SLOPE)


def apply_gate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    slope, cubic, limit, up_offset = activation
    gate = gate.float().clamp(max=limit)
    activated = gate * (gate * (slope + cubic * gate * gate)).sigmoid()
    return activated.to(up.dtype) * (up.float().clamp(-limit, limit) + up_offset).to(up.dtype)
