"""Rotary position embedding, pairing dimension i with i + half. A table is [positions, cos | sin] in fp32."""

import torch
from torch import Tensor


def rotate(x: Tensor, table: Tensor, positions: Tensor) -> Tensor:
    """Rotate [tokens, heads, width] in fp32. Dimensions past the table's width stay as they are."""
    half = table.shape[1] // 2
    cos, sin = table[positions, None].chunk(2, dim=2)
    first, second, rest = x.float().tensor_split([half, 2 * half], dim=2)
    rotated = [first * cos - second * sin, second * cos + first * sin, rest]
    return torch.cat(rotated, dim=2).to(x.dtype)
