"""Matrices of 8-bit or 4-bit values with scales: weights, and the activations that meet them on tensor cores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
INT4_ZERO = 8
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
WEIGHT_GROUP = 32  # of `quantize_weights`
# For each width, the integers that a group's largest weight is tried at. It gets the negative end, which is the longer.
PEAK_TARGETS = {4: (-7.0, -7.5, -8.0, -8.5, -9.0), 8: (-127.0,)}
LEAST_IMPORTANCE = 2.0  # A weight's error counts by its own square, plus this many of its group's mean square.
FP8_MAX = 448
_INT8_MAX = 127
FP32_EXPONENT_BITS = 0x7F800000


@dataclass(frozen=True)
class Quantized:
    """A weight is `scale * (value - zero)`. Every row has scales of its own, so rows can be cut and stacked freely.

    Values are FP8, int8, or 4-bit codes, two to a uint8 with the earlier column in the lower half. A code is a number
    from 0 to 15, or with `is_fp4` an index into FP4_VALUES.
    """

    values: Tensor  # [..., rows, stored columns], or half as many with 4 bits
    scales: Tensor  # [..., rows, groups] in fp32, bf16 or fp16
    group: int  # stored columns that share a scale; the last group may be short
    zeros: Tensor | None = None  # int8 [..., rows, groups]; without them the zero is INT4_ZERO for int4, and else 0
    is_fp4: bool = False
    # With activation order, each stored column belongs to the input column that `order` names. There may be more
    # stored columns than `columns`: the extra ones have weights of 0, and name any column.
    order: Tensor | None = None  # int32 [..., stored columns]
    columns: int | None = None  # of the matrix, if that is not the number stored

    @property
    def bits(self) -> int:
        return 4 if self.values.dtype is torch.uint8 else 8

    @property
    def stored_columns(self) -> int:
        return self.values.shape[-1] * 8 // self.bits

    @property
    def is_weights_only(self) -> bool:
        """Whether a GPU leaves its inputs unquantized. Only FP8 and W8A8, whose scales are in fp32, are not."""
        is_plain = self.zeros is None and self.order is None and self.columns is None
        if self.bits == 4 or not is_plain or self.scales.dtype != torch.float32:
            return True
        if self.group == WHOLE_ROW:
            return False
        return self.values.dtype != FP8 or self.group not in (NARROWEST_GROUP, 64, WIDEST_GROUP)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.values.shape[:-1], self.columns or self.stored_columns))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> "Quantized":
        """Some rows of a matrix, or some matrices of a stack."""
        part = self.map_rows(lambda rows: rows[index])
        if self.order is not None and (self.values.dim() > 2 or index is None):
            return replace(part, order=self.order[index])
        return part

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, values=change(self.values), scales=change(self.scales), zeros=zeros)


Matrix = Tensor | Quantized | PackedMatrix


def dequantize(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """Any kind of matrix as an ordinary tensor. `dtype` applies only to one that is quantized."""
    if isinstance(matrix, PackedMatrix):
        matrix = matrix.unpack()
    if isinstance(matrix, Tensor):
        return matrix
    groups = _grouped(_numbers(matrix), matrix.group)
    if matrix.zeros is not None:
        groups -= matrix.zeros[..., None]
    elif matrix.bits == 4 and not matrix.is_fp4:
        groups -= INT4_ZERO
    weights = groups.mul_(matrix.scales[..., None]).flatten(-2)[..., : matrix.stored_columns]
    if matrix.order is not None:
        places = matrix.order.long()[..., None, :].expand_as(weights)
        weights = weights.new_zeros(matrix.shape).scatter_add_(-1, places, weights)
    return weights[..., : matrix.shape[-1]].to(dtype)


def _numbers(matrix: Quantized) -> Tensor:
    """The stored values in fp32."""
    if matrix.bits == 8:
        return matrix.values.float()
    codes = unpack_codes(matrix.values)
    if matrix.is_fp4:
        return torch.tensor(FP4_VALUES, device=codes.device)[codes.int()]
    return codes.float()


def pack_codes(codes: Tensor) -> Tensor:
    """Put 4-bit codes two to a uint8."""
    if codes.shape[-1] % 2:
        codes = F.pad(codes, (0, 1))
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_codes(values: Tensor) -> Tensor:
    return torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)


def map_rows(matrix: Matrix, change: Callable[[Tensor], Tensor]) -> Matrix:
    """Apply `change` to a matrix and to its scales. It may do anything that leaves each row whole."""
    if isinstance(matrix, Tensor):
        return change(matrix)
    assert isinstance(matrix, Quantized), "a matrix is packed only once its rows are final"
    return matrix.map_rows(change)


def join_rows(matrices: list[Matrix], dtype: torch.dtype) -> Matrix:
    """Stack matrices one above another. Unless all are quantized alike, the result is in `dtype`."""
    parts = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
    if len(parts) < len(matrices) or not all(_has_same_order(part, parts[0]) for part in parts[1:]):
        return torch.cat([dequantize(matrix, dtype) for matrix in matrices])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return replace(
        parts[0],
        values=torch.cat([part.values for part in parts]),
        scales=torch.cat([part.scales for part in parts]),
        zeros=torch.cat(zeros) if zeros else None,
    )


def _has_same_order(one: Quantized, other: Quantized) -> bool:
    if one.order is None or other.order is None:
        return one.order is other.order
    return one.order.is_meta or torch.equal(one.order, other.order)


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


@Op
def quantize_weights(weights: Tensor, bits: int) -> Quantized:
    """Rounds weights to int8 or int4, with a bf16 scale for each 32. An odd number of columns is padded.

    A few roundings of each group are tried, each with the scale that fits it best, and the closest is kept. Large
    weights count for more in the fit, since clipping them harms a model more than their squared error says.
    """
    columns = weights.shape[-1]
    stored = columns + columns % 2 if bits == 4 else columns
    groups = _grouped(F.pad(weights.float(), (0, stored - columns)), WEIGHT_GROUP)
    limit = 2 ** (bits - 1)

    def rounded(scales: Tensor) -> Tensor:
        return (groups / scales).nan_to_num_(0, 0, 0).round_().clamp_(-limit, limit - 1)

    lowest, highest = groups.aminmax(dim=-1, keepdim=True)
    peaks = torch.where(highest > -lowest, highest, lowest)
    scales = peaks / PEAK_TARGETS[bits][0]  # It stays as it is for zeros, and for weights that are not finite.
    best_fits = torch.zeros_like(peaks)
    squares = groups.square()
    importance = squares + LEAST_IMPORTANCE * squares.mean(-1, keepdim=True)
    for target in PEAK_TARGETS[bits]:
        values = rounded(peaks / target)
        products = (importance * values * groups).sum(-1, keepdim=True)
        fitted = products / (importance * values.square()).sum(-1, keepdim=True)
        fits = fitted * products  # The error is a constant less this.
        scales = torch.where(fits > best_fits, fitted, scales)
        best_fits = torch.maximum(fits, best_fits)
    scales = scales.bfloat16()

    values = rounded(scales.float()).flatten(-2)[..., :stored].to(torch.int8)
    if bits == 4:
        values = pack_codes((values + INT4_ZERO).view(torch.uint8))
    return Quantized(values, scales[..., 0], WEIGHT_GROUP, columns=None if stored == columns else columns)


def _power_of_two_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & FP32_EXPONENT_BITS).view(torch.float32)


def _grouped(x: Tensor, group: int) -> Tensor:
    """[..., columns] -> [..., groups, group], with zeros to fill the last group."""
    group = min(group, x.shape[-1])
    if missing := -x.shape[-1] % group:
        x = F.pad(x, (0, missing))
    return x.unflatten(-1, (-1, group))
