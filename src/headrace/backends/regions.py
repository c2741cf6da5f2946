"""GPU memory that can be given back and taken again at the same address, so that graphs outlive a sleep.

PyTorch's allocator promises no address, so these regions come from the driver's calls for virtual memory.
"""

import ctypes
import math
import weakref
from collections.abc import Iterable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

_ALIGNMENT = 512  # as PyTorch's allocator gives
# From cuda.h.
_PINNED = 1
_ON_DEVICE = 1
_READ_WRITE = 3
_OUT_OF_MEMORY = 2
_NO_FLAGS = c_uint64(0)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("windows_metadata", c_void_p),
        ("flags", ctypes.c_ubyte * 8),
    )


class _Access(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


class Driver:
    """CUDA's calls for one device, which must be the calling thread's current one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._library = ctypes.CDLL("libcuda.so.1")
        location = _Location(_ON_DEVICE, device.index)
        self._properties = _Properties(type=_PINNED, location=location)
        self._access = _Access(location, _READ_WRITE)
        granularity = c_size_t()
        self._call("cuMemGetAllocationGranularity", byref(granularity), byref(self._properties), c_int(0))
        self.granularity = granularity.value

    def reserve(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAddressReserve", byref(address), c_size_t(size), c_size_t(0), c_uint64(0), _NO_FLAGS)
        return address.value

    def map(self, address: int, size: int) -> None:
        handle = c_uint64()
        self._call("cuMemCreate", byref(handle), c_size_t(size), byref(self._properties), _NO_FLAGS)
        try:
            self._call("cuMemMap", c_uint64(address), c_size_t(size), c_size_t(0), handle, _NO_FLAGS)
        finally:
            self._call("cuMemRelease", handle)  # The memory then lives for as long as it is mapped.
        self._call("cuMemSetAccess", c_uint64(address), c_size_t(size), byref(self._access), c_size_t(1))

    def unmap(self, address: int, size: int) -> None:
        with torch.cuda.device(self._device):  # The garbage collector may call this on any thread.
            torch.cuda.synchronize()
            self._call("cuMemUnmap", c_uint64(address), c_size_t(size))

    def free(self, address: int, size: int) -> None:
        self._call("cuMemAddressFree", c_uint64(address), c_size_t(size))

    def bytes_of(self, region: "Region") -> Tensor:
        """A tensor whose storage keeps the region alive."""
        return torch.as_tensor(region, device=self._device)

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"{self._device} has too little free memory for the weights and the cache")
        if status:
            raise RuntimeError(f"{name} failed with CUDA error {status}")


class Region:
    """A range of addresses, with memory behind it except while it sleeps."""

    def __init__(self, driver: Driver, size: int) -> None:
        self.size = _round_up(max(size, 1), driver.granularity)
        self.address = driver.reserve(self.size)
        self._driver = driver
        self._saved: Tensor | None = None
        self._unmap: weakref.finalize | None = None
        self._free = weakref.finalize(self, driver.free, self.address, self.size)
        self._free.atexit = False
        self.restore()

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self.address, False), "version": 2}

    @property
    def is_mapped(self) -> bool:
        return self._unmap is not None and self._unmap.alive

    def release(self, keep_values: bool) -> None:
        if not keep_values:
            self._saved = None
        elif self.is_mapped:
            self._saved = self._driver.bytes_of(self).to("cpu", copy=True)
        if self._unmap:
            self._unmap()

    def restore(self) -> None:
        if not self.is_mapped:
            self._driver.map(self.address, self.size)
            # The newest finalizer runs first, so memory is unmapped before its addresses are freed.
            self._unmap = weakref.finalize(self, self._driver.unmap, self.address, self.size)
            self._unmap.atexit = False
        if self._saved is not None:
            self._driver.bytes_of(self).copy_(self._saved)
            self._saved = None


class Regions:
    """All of one device's regions. Each lives for as long as a tensor in it does."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._by_address: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()

    @property
    def mapped_bytes(self) -> int:
        return sum(region.size for region in self._by_address.values() if region.is_mapped)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        region = Region(self._driver, size)
        self._by_address[region.address] = region
        return self._driver.bytes_of(region)[:size].view(dtype).view(*shape)

    def move_in(self, tensors: Sequence[Tensor]) -> None:
        """Move these tensors into one new region. Those that share memory still do."""
        storages = {_address_of(tensor): tensor.untyped_storage() for tensor in tensors}
        starts = {}
        size = 0
        for address, storage in storages.items():
            starts[address] = size
            size += _round_up(storage.nbytes(), _ALIGNMENT)
        memory = self.empty([size], torch.uint8)
        for address, storage in storages.items():
            stored = memory.new_empty(0).set_(storage)
            memory[starts[address] :][: len(stored)].copy_(stored)
        for tensor in tensors:
            offset = starts[_address_of(tensor)] // tensor.itemsize + int(tensor.storage_offset())
            tensor.set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())

    def holding(self, tensors: Iterable[Tensor]) -> set[Region]:
        return {self._by_address[_address_of(tensor)] for tensor in tensors}


def _address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
