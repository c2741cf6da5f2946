"""The one layout of a weight matrix, for every batch size.

Rows are cut into panels of 64, and a panel into four strips of 16. A strip is stored column by column; in bf16, two
neighbouring columns are interleaved, as the dot-product instruction takes them. The first strips of all panels come
first, then the second ones, and so on. A product so reads four long streams, which a core fetches faster than one.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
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
    depth: int  # columns, with their padding
    coding: Coding


class Paneled(PackedMatrix):
    """A matrix in panels, or a stack of them whose panels follow one another.

    A gated matrix is gate rows and then up rows. Each of its panels holds 32 gate rows and their 32 up rows.
    """

    def __init__(self, shape: torch.Size, *, gated: bool, panels: int) -> None:
        self._shape = shape
        self.gated = gated
        self.matrices = math.prod(shape[:-2])
        self.panels_per_matrix = panels // self.matrices

    @property
    def shape(self) -> torch.Size:
        return self._shape

    def __getitem__(self, index: int | slice) -> "Paneled":
        if isinstance(index, int):
            assert len(self.shape) == 3 and 0 <= index < len(self)
            first = index * self.panels_per_matrix
            return self._part(first, first + self.panels_per_matrix, torch.Size(self.shape[1:]))
        start, stop, step = index.indices(len(self))
        assert start == 0 and step == 1 and len(self.shape) == 2 and not self.gated
        return self._part(0, -(-stop // PANEL), torch.Size((stop, self.shape[1])))

    @abstractmethod
    def _part(self, first: int, stop: int, shape: torch.Size) -> "Paneled":
        """These panels, as a matrix of that shape."""


class PanelMatrix(Paneled):
    """`strips` is [4, panels, padded columns, 16], apart from the interleaving, or with a `coding` their 12 bits."""

    def __init__(self, strips: Tensor, shape: torch.Size, *, gated: bool, coding: Coding | None = None) -> None:
        super().__init__(shape, gated=gated, panels=strips.shape[1])
        self.strips = strips
        self.coding = coding
        self.panels = Panels(
            strips=strips,
            strip_stride=strips.stride(0) * strips.itemsize,
            depth=round_up(shape[-1], DEPTH_MULTIPLE),
            coding=coding or _NOT_CODED,
        )

    @classmethod
    def pack(cls, matrix: Tensor, arena: Arena, *, gated: bool, encoder: Launcher | None = None) -> "PanelMatrix":
        """With an `encoder`, which must be for bf16, weights take 12 bits if that gains."""
        halves = in_whole_panels(matrix, gated=gated, column_multiple=DEPTH_MULTIPLE)
        if encoder and (encoded := twelve_bits.encode(encoder, halves, arena)):
            strips, coding = encoded
            return cls(strips, matrix.shape, gated=gated, coding=coding)
        depth = halves.shape[3]
        strips = arena.empty(STRIPS, halves.numel() // (PANEL * depth), depth, LANES, dtype=matrix.dtype)
        rows = in_row_order(strips, matrices=len(halves), gated=gated)
        rows.copy_(_as_units(halves).view(rows.shape))
        return cls(strips, matrix.shape, gated=gated)

    def unpack(self) -> Tensor:
        strips = self.strips
        if self.coding:
            strips = twelve_bits.decode(strips, self.coding)
        units = in_row_order(strips, matrices=self.matrices, gated=self.gated)
        return from_whole_panels(units.contiguous().view(strips.dtype), self.shape)

    def _part(self, first: int, stop: int, shape: torch.Size) -> "PanelMatrix":
        coding = self.coding and self.coding.of_panels(first, stop)
        return PanelMatrix(self.strips[:, first:stop], shape, gated=self.gated, coding=coding)


def in_whole_panels(matrix: Tensor, *, gated: bool, column_multiple: int) -> Tensor:
    """[matrices, halves, rows, columns], contiguous and padded with zeros. Only a gated matrix has two halves."""
    *_, rows, columns = matrix.shape
    num_halves = 2 if gated else 1
    halves = matrix.reshape(-1, num_halves, rows // num_halves, columns)
    padding = (0, -columns % column_multiple, 0, -rows % PANEL // num_halves)
    if any(padding):
        halves = F.pad(halves, padding)
    return halves.contiguous()


def from_whole_panels(halves: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `in_whole_panels`. The rows may come as several dimensions."""
    *_, rows, columns = shape
    return halves.flatten(2, -2)[:, :, : rows // halves.shape[1], :columns].reshape(*shape)


def in_row_order(strips: Tensor, *, matrices: int, gated: bool) -> Tensor:
    """A view as [matrix, half, panel, strip, row, column]."""
    units = _as_units(strips.flatten(2)).unflatten(2, (-1, LANES)).unflatten(1, (matrices, -1))
    return units.unflatten(0, (2 if gated else 1, -1)).permute(2, 0, 3, 1, 5, 4)


def _as_units(tensor: Tensor) -> Tensor:
    """A bf16 pair moves as one word."""
    return tensor.view(torch.int32) if tensor.dtype is torch.bfloat16 else tensor
