"""Host memory to load weights into."""

import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE_BYTES = 2**21
_SPARE_MAPPINGS = 4  # the matrices of one layer


class HostMemory:
    """Large tensors get mappings of their own, on huge pages, so freeing one leaves no hole in the heap.

    A back end that packs a matrix frees the tensor that it was read into. The next layer reuses that memory, since
    faulting in new pages takes longer than filling them.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=_SPARE_MAPPINGS)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _HUGE_PAGE_BYTES:
            return torch.empty(tuple(shape), dtype=dtype)
        mapping = self._mapping(size)
        view = memoryview(mapping)  # The tensor's storage keeps this alive.
        weakref.finalize(view, self._spare.append, mapping)
        return torch.frombuffer(view, dtype=dtype).view(*shape)

    def release(self) -> None:
        """Give back what was kept for reuse."""
        self._spare.clear()

    def _mapping(self, size: int) -> mmap.mmap:
        for spare in list(self._spare):
            if len(spare) == size:
                self._spare.remove(spare)
                return spare
        return map_huge_pages(size)


def map_huge_pages(size: int) -> mmap.mmap:
    """Private memory that is taken only as it is written."""
    mapping = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Only Linux has this advice, and not in every build.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def discard_pages(address: int, size: int) -> None:
    """Give back the whole pages within a range of private memory. They keep their addresses, and lose their values."""
    start = address + -address % mmap.PAGESIZE
    length = (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
