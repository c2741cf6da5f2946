"""Rotary position embedding, pairing dimension i with i + half. A table is [positions, cos | sin] in fp32."""

import torch
from torch import Tensor

from headrace.ops.step import Step


def rotate(x: Tensor, table: Tensor, step: Step) -> Tensor:
    """For x of [tokens, heads, width]."""
    cos, sin = step.shared(_angles, table, x.dtype)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def _angles(step: Step, table: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    cos, sin = table.index_select(0, step.positions).to(dtype)[:, None].chunk(2, -1)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
