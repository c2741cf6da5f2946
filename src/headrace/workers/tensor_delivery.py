"""Brings tensors from the engine's process to ranks in other processes."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from headrace.control import Control, LoadFiles, LoadPieces, Piece

_PIECE_BYTES = 2**24


def deliver(tensors: Mapping[str, Tensor], control: Callable[[Control], object], *, is_one_machine: bool) -> None:
    """On one machine they go through a file, of which each rank reads only its shard."""
    # safetensors refuses tensors that share memory.
    own = {name: each.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, each in tensors.items()}
    if is_one_machine:
        with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
            file = Path(folder, "update.safetensors")
            safetensors.torch.save_file(own, file)
            control(LoadFiles({str(file): set()}, {name: name for name in own}))
        return
    data = safetensors.torch.save(own)
    for start in range(0, len(data), _PIECE_BYTES):
        control(Piece(start, data[start : start + _PIECE_BYTES]))
    control(LoadPieces())
