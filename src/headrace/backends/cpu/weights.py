"""The one layout of a weight matrix, for every batch size.

Rows are cut into panels of 64, and a panel into four strips of 16. A strip is stored column by column; in bf16, two
neighbouring columns are interleaved, as the dot-product instruction takes them. The first strips of all panels come
first, then the second ones, and so on. A product so reads four long streams, which a core fetches faster than one.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.backends.cpu import twelve_bits
from headrace.backends.cpu.arguments import Bytes
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.memory import Arena
from headrace.backends.cpu.target import DEPTH_MULTIPLE, LANES, PANEL, STRIPS, round_up
from headrace.backends.cpu.twelve_bits import Coding
from headrace.ops.packed import PackedMatrix

_NOT_CODED = Coding(None, None, None)


class Panels(NamedTuple):
    """A `PanelMatrix` as kernels take it."""

    strips: Bytes
    strip_stride: int  # in bytes
    per_matrix: int
    depth: int  # columns, with their padding
    coding: Coding


class PanelMatrix(PackedMatrix):
    """A matrix, or a stack of them whose panels follow one another.

    `strips` is [4, panels, padded columns, 16], apart from the interleaving. With a `coding` it is their 12-bit form.
    A gated matrix is gate rows and then up rows. Each of its panels holds 32 gate rows and their 32 up rows.
    """

    def __init__(self, strips: Tensor, shape: torch.Size, *, gated: bool, coding: Coding | None = None) -> None:
        self.strips = strips
        self.gated = gated
        self.coding = coding
        self._shape = shape
        self.panels = Panels(
            strips=strips,
            strip_stride=strips.stride(0) * strips.itemsize,
            per_matrix=strips.shape[1] // math.prod(shape[:-2]),
            depth=round_up(shape[-1], DEPTH_MULTIPLE),
            coding=coding or _NOT_CODED,
        )

    @classmethod
    def pack(cls, matrix: Tensor, arena: Arena, *, gated: bool, encoder: Launcher | None = None) -> "PanelMatrix":
        """With an `encoder`, which must be for bf16, weights take 12 bits if that gains."""
        halves = _in_whole_panels(matrix, gated)
        if encoder and (encoded := twelve_bits.encode(encoder, halves, arena)):
            strips, coding = encoded
            return cls(strips, matrix.shape, gated=gated, coding=coding)
        depth = halves.shape[3]
        strips = arena.empty(STRIPS, halves.numel() // (PANEL * depth), depth, LANES, dtype=matrix.dtype)
        in_row_order = _in_row_order(strips, matrices=len(halves), gated=gated)
        in_row_order.copy_(_as_units(halves).view(in_row_order.shape))
        return cls(strips, matrix.shape, gated=gated)

    @property
    def shape(self) -> torch.Size:
        return self._shape

    def __getitem__(self, index: int | slice) -> "PanelMatrix":
        if isinstance(index, int):
            assert len(self.shape) == 3 and 0 <= index < len(self)
            first = index * self.panels.per_matrix
            return self._part(first, first + self.panels.per_matrix, self.shape[1:])
        start, stop, step = index.indices(len(self))
        assert start == 0 and step == 1 and len(self.shape) == 2 and not self.gated
        return self._part(0, -(-stop // PANEL), torch.Size((stop, self.shape[1])))

    def unpack(self) -> Tensor:
        *stack, rows, columns = self.shape
        strips = self.strips
        if self.coding:
            strips = twelve_bits.decode(strips, self.coding)
        units = _in_row_order(strips, matrices=math.prod(stack), gated=self.gated)
        matrices, num_halves = units.shape[:2]
        halves = units.contiguous().flatten().view(strips.dtype).view(matrices, num_halves, -1, self.panels.depth)
        return halves[:, :, : rows // num_halves, :columns].reshape(self.shape)

    def _part(self, first: int, stop: int, shape: torch.Size) -> "PanelMatrix":
        coding = self.coding and self.coding.of_panels(first, stop)
        return PanelMatrix(self.strips[:, first:stop], shape, gated=self.gated, coding=coding)


def _in_whole_panels(matrix: Tensor, gated: bool) -> Tensor:
    """[matrices, halves, rows, columns], contiguous and padded with zeros. Only a gated matrix has two halves."""
    *_, rows, columns = matrix.shape
    num_halves = 2 if gated else 1
    halves = matrix.reshape(-1, num_halves, rows // num_halves, columns)
    padding = (0, -columns % DEPTH_MULTIPLE, 0, -rows % PANEL // num_halves)
    if any(padding):
        halves = F.pad(halves, padding)
    return halves.contiguous()


def _as_units(tensor: Tensor) -> Tensor:
    """A bf16 pair moves as one word."""
    return tensor.view(torch.int32) if tensor.dtype is torch.bfloat16 else tensor


def _in_row_order(strips: Tensor, *, matrices: int, gated: bool) -> Tensor:
    """A view as [matrix, half, panel, strip, row, column]."""
    units = _as_units(strips.flatten(2)).unflatten(2, (-1, LANES)).unflatten(1, (matrices, -1))
    return units.unflatten(0, (2 if gated else 1, -1)).permute(2, 0, 3, 1, 5, 4)
