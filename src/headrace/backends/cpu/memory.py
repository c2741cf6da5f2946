"""Memory on huge pages, which spare a kernel most of its page faults and TLB misses."""

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.backends.host_memory import discard_pages, map_huge_pages

_CHUNK_BYTES = 256 * 2**20  # Only what is written takes memory.
_LINE_BYTES = 64


class Arena:
    """Hands out consecutive pieces of large mappings. A mapping is freed when none of its pieces is in use."""

    def __init__(self) -> None:
        self._free = memoryview(b"")

    def take(self, size: int) -> memoryview:
        size = -(-max(size, 1) // _LINE_BYTES) * _LINE_BYTES
        if size > len(self._free):
            self._free = memoryview(map_huge_pages(max(size, _CHUNK_BYTES)))
        taken = self._free[:size]
        self._free = self._free[size:]
        return taken

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Its memory is given back when it is freed, even if its neighbours are still in use."""
        piece = self.take(math.prod(shape) * dtype.itemsize)
        lease = piece[:]  # It lives as long as the tensor's storage does.
        weakref.finalize(lease, _discard, piece).atexit = False
        return _as_tensor(lease, shape, dtype)


class BufferPool:
    """Buffers for activations. One is reused as soon as no tensor refers to it, while it is still cached."""

    def __init__(self) -> None:
        self._arena = Arena()
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)  # by the logarithm of the size
        self._leases: dict[int, tuple[weakref.ref, int, memoryview]] = {}
        self._addresses: set[int] = set()  # of all its buffers
        self._ended: list[weakref.ref] = []

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        while self._ended:
            self._give_back(self._ended.pop())
        size_class = max(math.prod(shape) * dtype.itemsize - 1, _LINE_BYTES).bit_length()
        free = self._free[size_class]
        buffer = free.pop() if free else self._take(1 << size_class)
        lease = buffer[:]  # It lives as long as the tensor's storage does.
        watch = weakref.ref(lease, self._ended.append)  # A callback in Python could swallow a Ctrl-C.
        self._leases[id(watch)] = (watch, size_class, buffer)
        return _as_tensor(lease, shape, dtype)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._addresses

    def _take(self, size: int) -> memoryview:
        buffer = self._arena.take(size)
        self._addresses.add(_address_of(buffer))
        return buffer

    def _give_back(self, watch: weakref.ref) -> None:
        _, size_class, buffer = self._leases.pop(id(watch))
        self._free[size_class].append(buffer)


def unowned(tensor: Tensor) -> Tensor:
    """A view of a pool's buffer that does not keep the buffer from being reused."""
    storage = tensor.untyped_storage()
    memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(memory, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _discard(piece: memoryview) -> None:
    discard_pages(_address_of(piece), len(piece))


def _as_tensor(memory: memoryview, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    flat = torch.frombuffer(memory, dtype=dtype)
    strides = [1] * len(shape)
    for index in range(len(shape) - 1, 0, -1):
        strides[index - 1] = strides[index] * shape[index]
    return flat.as_strided(shape, strides)
