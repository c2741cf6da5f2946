"""Tile sizes for Gated DeltaNet."""

from typing import NamedTuple

import torch

from headrace.backends.triton.tiles.tunable import Tunable


class DeltaTile(NamedTuple):
    """A prefill's chunks, and the part of a matrix that one program carries through them."""

    chunk: int  # tokens
    columns: int
    num_warps: int = 4
    num_stages: int = 2


DELTA_DECODE_WARPS = 8  # which hold one whole matrix in their registers
DELTA_ROWS = 16  # tokens for a program of the convolution or of the norm

_DELTA_PREFILL = DeltaTile(chunk=64, columns=32)
_DELTA_PREFILL_NARROW = _DELTA_PREFILL._replace(columns=16)
_DELTA_PREFILL_SMALL = DeltaTile(chunk=32, columns=32, num_stages=1)
DELTA_PREFILL = Tunable(
    "delta_prefill",
    _DELTA_PREFILL,
    # The default spills registers on all but Hopper.
    families={
        "ampere": _DELTA_PREFILL_NARROW,
        "ada": _DELTA_PREFILL_NARROW,
        "blackwell": _DELTA_PREFILL_NARROW,
        "other": _DELTA_PREFILL._replace(num_stages=1),
    },
)


def delta_prefill_tile(dtype: torch.dtype) -> DeltaTile:
    if dtype is torch.float32:
        return _DELTA_PREFILL_SMALL
    return DELTA_PREFILL.get()
