"""bf16 weights in 12 bits, with no loss. Decoding is bound by reading weights, so it gains what they shrink.

A weight's low byte is stored as it is. Its high byte, the sign and seven bits of the exponent, takes few values, and
is stored as a 4-bit code into a table of 16 that each panel has. A weight whose high byte is not in the table is an
outlier, and a list says how to correct it.

A strip is stored in chunks of 64 weights: their 64 low bytes, and then 32 bytes of codes. Byte i of the codes holds
that of low byte i in its lower half, and that of low byte 32 + i in its upper half. Among each 32 weights the second
and third eight change places, which lets x86 join the bytes without moving any across a register's halves.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.backends.cpu.arguments import Bytes, Elements, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.memory import Arena
from headrace.backends.cpu.target import LANES, PANEL, STRIPS, Target
from headrace.errors import UserError

BITS_VARIABLE = "HEADRACE_CPU_WEIGHT_BITS"
CODES = 16  # in a table
CHUNK = 64  # weights
HALF_CHUNK = CHUNK // 2
CHUNK_DEPTHS = CHUNK // LANES
CHUNK_BYTES = CHUNK * 12 // 8
STORED_ORDER = [*range(8), *range(16, 24), *range(8, 16), *range(24, 32)]  # It is its own inverse.

# An outlier is an int32: its place in the panel, and then a byte to XOR with the table's. Places count through the low
# bytes of one chunk of each strip in turn, so that they ascend with depth.
_MAX_DEPTH = 2**23 // PANEL
_WEIGHTS_PER_OUTLIER = 256  # at least, or correcting them would take the time that the shorter read saves


class Coding(NamedTuple):
    """All that is needed, beside the strips, to restore the weights."""

    tables: Bytes  # [panels, 16]
    outlier_starts: Ints  # [panels + 1]
    outliers: Ints

    def of_panels(self, first: int, stop: int) -> "Coding":
        return Coding(self.tables[first:stop], self.outlier_starts[first : stop + 1], self.outliers)


class PanelRows(NamedTuple):
    """Contiguous matrices of whole panels, before they are packed."""

    first: Elements
    halves: int  # of each matrix: 2 if it is gated, and otherwise 1
    panels_per_matrix: int
    depth: int


class ChooseCodes(NamedTuple):
    """An item is a panel. Its table gets its commonest high bytes."""

    tables: Bytes
    outlier_counts: Ints
    rows: PanelRows


class EncodePanels(NamedTuple):
    """An item is a panel."""

    strips: Bytes
    strip_stride: int
    coding: Coding
    rows: PanelRows


def is_wanted(target: Target) -> bool:
    bits = os.environ.get(BITS_VARIABLE) or "12"
    if bits not in ("12", "16"):
        raise UserError(f"{BITS_VARIABLE} must be 12 or 16, not {bits!r}")
    return bits == "12" and target.reads_twelve_bits


def encode(launcher: Launcher, halves: Tensor, arena: Arena) -> tuple[Tensor, Coding] | None:
    """[matrices, halves, rows, depth] -> the strips and their coding, or None if that would gain nothing."""
    matrices, num_halves, half_rows, depth = halves.shape
    if depth > _MAX_DEPTH:
        return None
    rows = PanelRows(halves, halves=num_halves, panels_per_matrix=num_halves * half_rows // PANEL, depth=depth)
    panels = matrices * rows.panels_per_matrix
    tables = torch.empty(panels, CODES, dtype=torch.uint8)
    counts = torch.zeros(panels + 1, dtype=torch.int32)
    launcher.launch(ChooseCodes(tables, counts[1:], rows), panels)
    num_outliers = int(counts.sum())
    if num_outliers * _WEIGHTS_PER_OUTLIER > halves.numel():
        return None

    coding = Coding(
        tables=tables,
        outlier_starts=counts.cumsum(0, dtype=torch.int32),
        outliers=torch.empty(num_outliers, dtype=torch.int32),
    )
    strips = arena.empty(STRIPS, panels, depth // CHUNK_DEPTHS, CHUNK_BYTES, dtype=torch.uint8)
    launcher.launch(EncodePanels(strips, strip_stride=strips.stride(0), coding=coding, rows=rows), panels)
    return strips, coding


def decode(strips: Tensor, coding: Coding) -> Tensor:
    """The same strips in bf16. This is plain PyTorch, which the references use and the kernels are tested against."""
    low, packed_codes = strips.split(CHUNK, dim=3)
    codes = torch.cat([packed_codes & 15, packed_codes >> 4], dim=3)
    panels = torch.arange(len(coding.tables))
    high = coding.tables[panels[:, None, None], codes.int()]

    outliers = coding.outliers[coding.outlier_starts[0] : coding.outlier_starts[-1]]
    owners = panels.repeat_interleave(coding.outlier_starts.diff())
    places = outliers >> 8
    chunks = places // CHUNK
    high[chunks % STRIPS, owners, chunks // STRIPS, places % CHUNK] ^= outliers.byte()

    both = torch.stack([low, high], dim=4).unflatten(3, (-1, HALF_CHUNK))[..., STORED_ORDER, :]
    return both.contiguous().view(torch.bfloat16).view(STRIPS, len(panels), -1, LANES)
