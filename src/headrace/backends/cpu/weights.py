"""The one layout of a weight matrix, for every batch size.

Rows are cut into panels of 64, and a panel into four strips of 16. A strip is stored column by column; in bf16, two
neighbouring columns are interleaved, as the dot-product instruction takes them. The first strips of all panels come
first, then the second ones, and so on. A product so reads four long streams, which a core fetches faster than one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.backends.cpu.memory import Arena
from headrace.backends.cpu.target import LANES, PANEL, STRIPS
from headrace.ops.packed import PackedMatrix


class PanelMatrix(PackedMatrix):
    """`strips` is [4, panels, columns padded to an even number, 16], apart from the interleaving.

    A gated matrix is gate rows and then up rows. Each of its panels holds 32 gate rows and their 32 up rows.
    """

    def __init__(self, strips: Tensor, rows: int, columns: int, gated: bool) -> None:
        self.strips = strips
        self.rows = rows
        self.columns = columns
        self.gated = gated

    @classmethod
    def pack(cls, matrix: Tensor, arena: Arena, *, gated: bool) -> "PanelMatrix":
        rows, columns = matrix.shape
        halves = matrix.unflatten(0, (2 if gated else 1, -1))
        rows_per_half = PANEL // len(halves)
        padding = (0, columns % 2, 0, -halves.shape[1] % rows_per_half)
        if any(padding):
            halves = F.pad(halves, padding)
        panels = halves.shape[1] // rows_per_half
        strips = arena.empty(STRIPS, panels, halves.shape[2], LANES, dtype=matrix.dtype)
        in_row_order = _in_row_order(strips, gated)
        in_row_order.copy_(_as_units(halves.contiguous()).view(in_row_order.shape))
        return cls(strips, rows, columns, gated)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.rows, self.columns))

    def __getitem__(self, rows: slice) -> "PanelMatrix":
        start, stop, step = rows.indices(self.rows)
        assert start == 0 and step == 1 and not self.gated
        return PanelMatrix(self.strips[:, : -(-stop // PANEL)], stop, self.columns, gated=False)

    def unpack(self) -> Tensor:
        units = _in_row_order(self.strips, self.gated)
        halves = units.contiguous().flatten().view(self.strips.dtype).view(len(units), -1, self.strips.shape[2])
        return halves[:, : self.rows // len(halves), : self.columns].flatten(0, 1)


def _as_units(tensor: Tensor) -> Tensor:
    """A bf16 pair moves as one word."""
    return tensor.view(torch.int32) if tensor.dtype is torch.bfloat16 else tensor


def _in_row_order(strips: Tensor, gated: bool) -> Tensor:
    """A view as [half, panel, strip, row, column]."""
    units = _as_units(strips.flatten(2)).unflatten(2, (-1, LANES))
    return units.unflatten(0, (2 if gated else 1, -1)).permute(0, 2, 1, 4, 3)
