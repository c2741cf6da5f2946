"""What an idle engine asks of every rank, to sleep, to wake and to change its weights."""

from typing import Literal

from msgspec import Struct

Memory = Literal["weights", "kv_cache"]


class Sleep(Struct, tag=True):
    memory: Memory
    keep_values: bool


class Wake(Struct, tag=True):
    memory: Memory


class DescribeWeights(Struct, tag=True):
    """Asks which of a checkpoint's tensors the rank reads."""


class LoadFiles(Struct, tag=True):
    files: dict[str, set[str]]  # safetensors files, each with the tensors that an index assigns to it
    stored_names: dict[str, str]  # the tensors to replace, each with its name in those files


class Piece(Struct, tag=True):
    """Some bytes of a safetensors file, for ranks that cannot read the engine's disk."""

    start: int
    data: bytes


class LoadPieces(Struct, tag=True):
    """Replace the tensors that the pieces hold."""


class ControlResult(Struct):
    shapes: dict[str, tuple[int, ...]] = {}
    is_tied: bool = False  # The head is the embedding.


Control = Sleep | Wake | DescribeWeights | LoadFiles | Piece | LoadPieces
