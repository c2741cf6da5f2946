"""How a kernel's arguments reach it.

Each kernel takes one NamedTuple, whose class also names it. The launcher fills the tuple with tensors and numbers.
The kernel reads the same tuple, with a pointer in place of each tensor.
"""

import struct
from enum import Enum, auto
from typing import Annotated, Any

import torch

from headrace.backends.cpu.target import Target


class PointsTo(Enum):
    ELEMENTS = auto()  # of the model's dtype
    OPERANDS = auto()  # of the type that a matrix product takes on its left
    FLOATS = auto()
    INTS = auto()
    WORDS = auto()
    BYTES = auto()

    def dtype(self, target: Target) -> torch.dtype:
        return {
            PointsTo.ELEMENTS: target.dtype,
            PointsTo.OPERANDS: target.operand_dtype,
            PointsTo.FLOATS: torch.float32,
            PointsTo.INTS: torch.int32,
            PointsTo.WORDS: torch.int64,
            PointsTo.BYTES: torch.uint8,
        }[self]


# Each may be None, which a kernel tests with `present`.
Elements = Annotated[Any, PointsTo.ELEMENTS]
Operands = Annotated[Any, PointsTo.OPERANDS]
Floats = Annotated[Any, PointsTo.FLOATS]
Ints = Annotated[Any, PointsTo.INTS]
Words = Annotated[Any, PointsTo.WORDS]
Bytes = Annotated[Any, PointsTo.BYTES]


def field_types(arguments: type, target: Target) -> list[Any]:
    """For each field: `int`, `bool`, `float`, or the dtype that it points to."""
    types = []
    for annotation in arguments.__annotations__.values():
        if annotation in (int, bool, float):
            types.append(annotation)
        else:
            types.append(annotation.__metadata__[0].dtype(target))
    return types


class Packer:
    """Packs one kernel's arguments, a 64-bit word each."""

    def __init__(self, arguments: type, target: Target) -> None:
        types = field_types(arguments, target)
        self._struct = struct.Struct("".join("d" if each is float else "q" for each in types))
        self._pointers = [(index, each) for index, each in enumerate(types) if isinstance(each, torch.dtype)]

    def pack(self, arguments: tuple) -> bytes:
        words = list(arguments)
        for index, dtype in self._pointers:
            tensor = words[index]
            if tensor is None:
                words[index] = 0
            elif tensor.dtype is dtype:
                words[index] = tensor.data_ptr()
            else:
                raise TypeError(f"argument {index} of {type(arguments).__name__} is {tensor.dtype}, not {dtype}")
        return self._struct.pack(*words)
