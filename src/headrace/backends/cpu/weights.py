"""The one layout of a weight matrix, for every batch size.

Rows are cut into panels of 64, and a panel is stored column by column, so a product reads it as one stream.
In bf16 two neighbouring columns are interleaved, as the dot-product instruction takes them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.backends.cpu.memory import Arena
from headrace.backends.cpu.target import PANEL
from headrace.ops.packed import PackedMatrix


class PanelMatrix(PackedMatrix):
    """`panels` is [panels, columns padded to an even number, 64], apart from the interleaving.

    A gated matrix is gate rows and then up rows. Each of its panels holds 32 gate rows and their 32 up rows.
    """

    def __init__(self, panels: Tensor, rows: int, columns: int, gated: bool) -> None:
        self.panels = panels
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
        count = halves.shape[1] // rows_per_half
        panels = arena.empty(count, halves.shape[2], PANEL, dtype=matrix.dtype)
        source = _as_units(halves.contiguous()).unflatten(1, (count, rows_per_half))  # [half, panel, row, column]
        _units_by_half(panels, gated).copy_(source.permute(1, 3, 0, 2))
        return cls(panels, rows, columns, gated)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.rows, self.columns))

    def __getitem__(self, rows: slice) -> "PanelMatrix":
        start, stop, step = rows.indices(self.rows)
        assert start == 0 and step == 1 and not self.gated
        return PanelMatrix(self.panels[: -(-stop // PANEL)], stop, self.columns, gated=False)

    def unpack(self) -> Tensor:
        units = _units_by_half(self.panels, self.gated).permute(2, 0, 3, 1)
        halves = units.flatten(1, 2).contiguous().flatten().view(self.panels.dtype)
        halves = halves.view(len(units), -1, self.panels.shape[1])
        return halves[:, : self.rows // len(halves), : self.columns].flatten(0, 1)


def _as_units(tensor: Tensor) -> Tensor:
    """A bf16 pair moves as one word."""
    return tensor.view(torch.int32) if tensor.dtype is torch.bfloat16 else tensor


def _units_by_half(panels: Tensor, gated: bool) -> Tensor:
    """[panel, column, half, row]"""
    halves = 2 if gated else 1
    return _as_units(panels.flatten(1)).view(len(panels), -1, halves, PANEL // halves)
