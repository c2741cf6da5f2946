"""Matrices of 8-bit values with scales: weights, and the activations that meet them on tensor cores."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.dispatch import Op
from headrace.ops.packed import PackedMatrix

FP8 = torch.float8_e4m3fn
WHOLE_ROW = 2**30  # as a group: one scale for the row
WIDEST_GROUP, NARROWEST_GROUP = 128, 32  # A group is one step of a kernel's loop, and an 8-bit product needs 32.
FEW_TOKENS = 32  # Up to here a product waits on its weights, so rounding the activations would gain nothing.
LEAST_PEAK = 2.0**-64  # keeps the scale of a group of zeros above zero


@dataclass(frozen=True)
class Quantized:
    """Every row has scales of its own, so rows can be cut, stacked and reordered freely."""

    values: Tensor  # [..., rows, columns] in FP8 or int8
    scales: Tensor  # [..., rows, groups] in fp32
    group: int  # columns that share a scale; the last group may be short

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> "Quantized":
        return Quantized(self.values[rows], self.scales[rows], self.group)


Matrix = Tensor | Quantized | PackedMatrix


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix
    if isinstance(matrix, PackedMatrix):
        return matrix.unpack()
    groups = _grouped(matrix.values.float(), matrix.group).mul_(matrix.scales[..., None])
    return groups.flatten(-2)[..., : matrix.shape[-1]].to(dtype)


def map_rows(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """`change` may do anything that leaves each row whole."""
    if isinstance(matrix, Tensor):
        return change(matrix)
    assert isinstance(matrix, Quantized), "a matrix is packed only once its rows are final"
    return Quantized(change(matrix.values), change(matrix.scales), matrix.group)


def join_rows(matrices: list[Matrix], dtype: torch.dtype) -> Matrix:
    """One above another. Unless all are quantized, the result is in `dtype`."""
    parts = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if len(parts) < len(matrices):
        return torch.cat([dequantize(matrix, dtype) for matrix in matrices])
    return Quantized(torch.cat([p.values for p in parts]), torch.cat([p.scales for p in parts]), parts[0].group)


@Op
def quantize(x: Tensor, dtype: torch.dtype, group: int) -> Quantized:
    """Rounds to nearest. A group that holds a NaN or an infinity gets a scale that is not finite.

    FP8 scales are powers of two. That costs a floating type no precision, and a value then rounds alike whatever
    shares its group, short of underflow.
    """
    groups = _grouped(x.float(), group)
    peaks = groups.abs().amax(-1, keepdim=True).clamp_(min=LEAST_PEAK)
    if dtype == FP8:
        scales = ((peaks * (2 / 448)).view(torch.int32) & 0x7F800000).view(torch.float32)
        values = groups / scales
    else:
        scales = peaks * (1 / 127)
        values = (groups / scales).round_()
    return Quantized(values.flatten(-2)[..., : x.shape[-1]].to(dtype), scales[..., 0], group)


def rounded(x: Tensor, dtype: torch.dtype, group: int) -> Tensor:
    """For definitions: the values that 8-bit tensor cores would see."""
    return dequantize(quantize.reference(x, dtype, group), x.dtype)


def _grouped(x: Tensor, group: int) -> Tensor:
    group = min(group, x.shape[-1])
    short = -x.shape[-1] % group
    return (F.pad(x, (0, short)) if short else x).unflatten(-1, (-1, group))
