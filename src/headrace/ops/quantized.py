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
WIDEST_GROUP = 128  # A group is one step of a kernel's loop,
NARROWEST_GROUP = 32  # and an 8-bit product on tensor cores needs this many columns.
LEAST_PEAK = 2.0**-64  # keeps the scale of a group of zeros above zero
FP8_MAX = 448
_INT8_MAX = 127
FP32_EXPONENT_BITS = 0x7F800000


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
    """Any kind of matrix as an ordinary tensor. `dtype` applies only to one that is quantized."""
    if isinstance(matrix, Tensor):
        return matrix
    if isinstance(matrix, PackedMatrix):
        return matrix.unpack()
    groups = _grouped(matrix.values.float(), matrix.group).mul_(matrix.scales[..., None])
    return groups.flatten(-2)[..., : matrix.shape[-1]].to(dtype)


def map_rows(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Apply `change` to a matrix and to its scales. It may do anything that leaves each row whole."""
    if isinstance(matrix, Tensor):
        return change(matrix)
    assert isinstance(matrix, Quantized), "a matrix is packed only once its rows are final"
    return Quantized(change(matrix.values), change(matrix.scales), matrix.group)


def join_rows(matrices: list[Matrix], dtype: torch.dtype) -> Matrix:
    """Stack matrices one above another. Unless all are quantized, the result is in `dtype`."""
    parts = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if len(parts) < len(matrices):
        return torch.cat([dequantize(matrix, dtype) for matrix in matrices])
    return Quantized(
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        group=parts[0].group,
    )


@Op
def quantize(x: Tensor, dtype: torch.dtype, group: int) -> Quantized:
    """Rounds to nearest. A group that holds a NaN or an infinity gets a scale that is not finite.

    FP8 scales are powers of two. That costs a floating type no precision, and a value then rounds alike whatever
    shares its group, short of underflow.
    """
    groups = _grouped(x.float(), group)
    peaks = groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)
    if dtype == FP8:
        scales = _power_of_two_below(peaks * (2 / FP8_MAX))
        values = groups / scales
    else:
        scales = peaks * (1 / _INT8_MAX)
        values = (groups / scales).round_()
    values = values.flatten(-2)[..., : x.shape[-1]]
    return Quantized(values.to(dtype), scales[..., 0], group)


def _power_of_two_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & FP32_EXPONENT_BITS).view(torch.float32)


def _grouped(x: Tensor, group: int) -> Tensor:
    """[..., columns] -> [..., groups, group], with zeros to fill the last group."""
    group = min(group, x.shape[-1])
    if missing := -x.shape[-1] % group:
        x = F.pad(x, (0, missing))
    return x.unflatten(-1, (-1, group))
