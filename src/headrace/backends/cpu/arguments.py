"""How a kernel's arguments reach it.

Each kernel takes one NamedTuple, whose class also names it. The launcher fills the tuple with tensors, numbers and
other such tuples. The kernel reads the same tuple, with a pointer in place of each tensor.
"""

import struct
from collections.abc import Iterator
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
    BYTES = auto()  # of a tensor of any dtype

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
    """For each field: `int`, `bool`, `float`, the class of a nested tuple, or the dtype that it points to."""
    types = []
    for annotation in arguments.__annotations__.values():
        if hasattr(annotation, "__metadata__"):
            types.append(annotation.__metadata__[0].dtype(target))
        else:
            types.append(annotation)
    return types


def is_nested(field_type: Any) -> bool:
    return isinstance(field_type, type) and issubclass(field_type, tuple)


class Packer:
    """Packs one kernel's arguments, a 64-bit word each. A nested tuple's fields stand in its place."""

    def __init__(self, arguments: type, target: Target) -> None:
        types = list(_flat_types(arguments, target))
        self._struct = struct.Struct("".join("d" if each is float else "q" for each in types))
        self._pointers = [(index, each) for index, each in enumerate(types) if isinstance(each, torch.dtype)]

    def pack(self, arguments: tuple) -> bytes:
        words = _flat_values(arguments)
        for index, dtype in self._pointers:
            tensor = words[index]
            if tensor is None:
                words[index] = 0
            elif tensor.dtype is dtype or dtype is torch.uint8:
                words[index] = tensor.data_ptr()
            else:
                raise TypeError(f"word {index} of {type(arguments).__name__} is {tensor.dtype}, not {dtype}")
        return self._struct.pack(*words)


def _flat_types(arguments: type, target: Target) -> Iterator[Any]:
    for each in field_types(arguments, target):
        if is_nested(each):
            yield from _flat_types(each, target)
        else:
            yield each


def _flat_values(arguments: tuple) -> list[Any]:
    values = []
    for each in arguments:
        if isinstance(each, tuple):
            values += _flat_values(each)
        else:
            values.append(each)
    return values
