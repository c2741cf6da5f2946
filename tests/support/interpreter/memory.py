"""Checks each access of a launch: that it stays within the arguments, and that it waits for the kernel before."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

# No launch writes these, so a kernel may read them while the one before it still runs.
# So it may any argument whose name ends in "weight".
WEIGHTS = {"scales", "zeros", "bias", "rope"}
# This kernel reaches the other caches by their distances from the first.
UNBOUNDED_KERNELS = {"_transpose_blocks"}

_NOT_KERNELS = (str(Path(triton.__file__).parent), str(Path(__file__).parent))


class KernelFault(AssertionError):
    """A kernel did something whose outcome on a GPU is undefined."""


class Extent(NamedTuple):
    """The addresses from an argument's first element to its last."""

    name: str
    start: int
    end: int
    storage: int


def extents_of(name, argument):
    if isinstance(argument, TensorDescriptor):
        return extents_of(name, argument.base)
    if isinstance(argument, tuple):
        names = getattr(argument, "_fields", [name] * len(argument))
        return [extent for field in zip(names, argument) for extent in extents_of(*field)]
    if not isinstance(argument, torch.Tensor) or not argument.numel():
        return []
    last = sum((size - 1) * stride for size, stride in zip(argument.shape, argument.stride()))
    start = argument.data_ptr()
    end = start + (last + 1) * argument.itemsize
    return [Extent(name, start, end, storage=argument.untyped_storage().data_ptr())]


def kernel_line():
    """Where in a kernel's source the interpreter is."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_NOT_KERNELS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"


class Memory:
    """What one launch may touch."""

    def __init__(self, kernel: str, arguments: dict):
        self._is_bounded = kernel not in UNBOUNDED_KERNELS
        self._extents = [extent for item in arguments.items() for extent in extents_of(*item)]

    def check(self, kind: str, addresses: np.ndarray, *, itemsize: int, has_waited: bool) -> int:
        """Raise if the access is not allowed. Returns the address of the storage that it falls in."""
        low = int(addresses.min())
        high = int(addresses.max()) + itemsize
        owners = [extent for extent in self._extents if extent.start <= low and high <= extent.end]
        if self._is_bounded and not owners:
            raise KernelFault(f"{kind} out of bounds at {kernel_line()}")
        if low % itemsize:
            raise KernelFault(f"misaligned {kind} at {kernel_line()}")
        if not has_waited:
            is_weight = any(owner.name in WEIGHTS or owner.name.endswith("weight") for owner in owners)
            if kind != "load" or not is_weight:
                raise KernelFault(f"{kind} before the wait at {kernel_line()}")
        return owners[0].storage if self._is_bounded else 0
