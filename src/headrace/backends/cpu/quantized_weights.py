"""Quantized weights in the same panels and strips as plain ones, for integer dot products.

A strip holds a 32-bit word of each of its 16 rows in turn, which is four 8-bit values or eight 4-bit codes. 8-bit
values are stored plus 128, since x86 multiplies unsigned bytes by signed ones. Scales and zeros lie apart from the
strips, as [panel, group, 64].
"""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Bytes
from headrace.backends.cpu.memory import Arena
from headrace.backends.cpu.target import LANES, PANEL, STRIPS, round_up
from headrace.backends.cpu.weights import Paneled, from_whole_panels, in_row_order, in_whole_panels

SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SIGN_BITS = 0x80808080 - 2**32


class Kind(IntEnum):
    INT8 = 0
    INT4 = 1
    FP4 = 2
    MXFP4 = 3  # FP4 whose groups are wide enough for the longer step

    @classmethod
    def of(cls, matrix: ops.Quantized) -> "Kind":
        if matrix.bits == 8:
            return cls.INT8
        if not matrix.is_fp4:
            return cls.INT4
        return cls.FP4 if matrix.group % cls.MXFP4.step else cls.MXFP4

    @property
    def is_fp4(self) -> bool:
        return self in (Kind.FP4, Kind.MXFP4)

    @property
    def bits(self) -> int:
        return 8 if self is Kind.INT8 else 4

    @property
    def step(self) -> int:
        """The columns that are summed as integers, and whose inputs share a scale."""
        return 16 if self is Kind.FP4 else 32


# FP4's values become whole numbers from 0 to 24.
FP4_UNIT = 0.5
FP4_ZERO = 12
FP4_INTEGERS = tuple(int(value / FP4_UNIT) + FP4_ZERO for value in ops.FP4_VALUES)


class IntegerPanels(NamedTuple):
    """A `QuantizedPanels` as kernels take it. A weight is `unit * scale * (integer - zero - common_zero)`."""

    strips: Bytes
    strip_stride: int  # in bytes
    kind: int
    bits: int
    step: int
    depth: int  # stored columns, with their padding
    scales: Bytes
    scale_dtype: int  # an index into SCALE_DTYPES
    zeros: Bytes
    group: int
    groups: int
    common_zero: float
    unit: float


def has_kernel(matrix: ops.Quantized) -> bool:
    """Whether each step of a product lies within one group."""
    return matrix.group % Kind.of(matrix).step == 0 or matrix.group >= matrix.stored_columns


class QuantizedPanels(Paneled):
    """`stored` holds the laid-out tensors in place of the matrix's own, with panels as their first dimension."""

    def __init__(self, stored: ops.Quantized, shape: torch.Size, *, gated: bool, stored_columns: int) -> None:
        super().__init__(shape, gated=gated, panels=len(stored.scales))
        self.stored = stored
        self.kind = Kind.of(stored)
        self._stored_columns = stored_columns
        common_zero = {Kind.INT8: 128, Kind.INT4: ops.INT4_ZERO if stored.zeros is None else 0}
        self.panels = IntegerPanels(
            strips=stored.values,
            strip_stride=stored.values.stride(1),
            kind=self.kind,
            bits=self.kind.bits,
            step=self.kind.step,
            depth=round_up(stored_columns, self.kind.step),
            scales=stored.scales,
            scale_dtype=SCALE_DTYPES.index(stored.scales.dtype),
            zeros=stored.zeros,
            group=stored.group,
            groups=stored.scales.shape[1],
            common_zero=FP4_ZERO if stored.is_fp4 else common_zero[self.kind],
            unit=FP4_UNIT if stored.is_fp4 else 1.0,
        )

    @classmethod
    def pack(cls, matrix: ops.Quantized, arena: Arena, *, gated: bool) -> "QuantizedPanels":
        kind = Kind.of(matrix)
        halves = in_whole_panels(matrix.values, gated=gated, column_multiple=kind.step * kind.bits // 8)
        words = halves.view(torch.int32)
        depth = words.shape[3]
        strips = arena.empty(STRIPS, words.numel() // (PANEL * depth), depth, LANES, dtype=torch.int32)
        rows = in_row_order(strips, matrices=len(words), gated=gated)
        rows.copy_(words.view(rows.shape))
        if kind is Kind.INT8:
            strips ^= _SIGN_BITS

        def lay_out(by_group: Tensor) -> Tensor:
            halves = in_whole_panels(by_group, gated=gated, column_multiple=1)
            laid_out = arena.empty(strips.shape[1], halves.shape[3], PANEL, dtype=by_group.dtype)
            rows = _groups_in_row_order(laid_out, matrices=len(halves), gated=gated)
            rows.copy_(halves.view(rows.shape))
            return laid_out

        stored = replace(
            matrix,
            values=strips.view(matrix.values.dtype).transpose(0, 1),
            scales=lay_out(matrix.scales),
            zeros=None if matrix.zeros is None else lay_out(matrix.zeros),
            order=None if matrix.order is None else matrix.order.clone(memory_format=torch.contiguous_format),
        )
        return cls(stored, matrix.shape, gated=gated, stored_columns=matrix.stored_columns)

    def unpack(self) -> ops.Quantized:
        stored = self.stored
        strips = stored.values.transpose(0, 1).view(torch.int32)
        if self.kind is Kind.INT8:
            strips = strips ^ _SIGN_BITS
        values = in_row_order(strips, matrices=self.matrices, gated=self.gated).contiguous().view(stored.values.dtype)

        def restore(laid_out: Tensor) -> Tensor:
            rows = _groups_in_row_order(laid_out, matrices=self.matrices, gated=self.gated)
            return from_whole_panels(rows, (*self.shape[:-1], laid_out.shape[1]))

        return replace(
            stored,
            values=from_whole_panels(values, (*self.shape[:-1], self._stored_columns * stored.bits // 8)),
            scales=restore(stored.scales),
            zeros=None if stored.zeros is None else restore(stored.zeros),
        )

    def _part(self, first: int, stop: int, shape: torch.Size) -> "QuantizedPanels":
        stored = self.stored.map_rows(lambda panels: panels[first:stop])
        if stored.order is not None and len(shape) < len(self.shape):
            stored = replace(stored, order=stored.order[first // self.panels_per_matrix])
        return QuantizedPanels(stored, shape, gated=self.gated, stored_columns=self._stored_columns)


def _groups_in_row_order(laid_out: Tensor, *, matrices: int, gated: bool) -> Tensor:
    """A view as [matrix, half, panel, row, group]."""
    return laid_out.unflatten(2, (2 if gated else 1, -1)).unflatten(0, (matrices, -1)).permute(0, 3, 1, 4, 2)
