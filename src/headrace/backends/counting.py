"""Counts the memory that tensors without data stand for, and sizes a cache by those counts."""

import gc
import weakref
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headrace.backends.platform import CudaPlatform, Download, Place, Platform, Work


def tensors_in(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def storage_of(tensor: Tensor) -> int:
    """The same for all views of one storage, with data or without."""
    return tensor.untyped_storage()._cdata


def held_bytes() -> int:
    """The bytes that this process's tensors without data stand for."""
    gc.collect()
    tensors = [each for each in gc.get_objects() if type(each) is Tensor and each.is_meta]
    return sum({storage_of(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


class QuickMode(TorchDispatchMode):
    """Passes each of PyTorch's elementary ops to `dispatch`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, ops such as `reshape` and `pad` arrive whole, and would hide what they allocate.
        with self:
            result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            return self.dispatch(op, args, kwargs)
        return result

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)


class Peak(QuickMode):
    """The most bytes that the tensors made within it take at once."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        self._live: dict[int, int] = {}

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if op.is_view or op._schema.is_mutable:
            return result
        given = set(map(storage_of, tensors_in(args, kwargs)))
        for tensor in tensors_in(result):
            if tensor.is_meta and storage_of(tensor) not in given:
                self._live[storage_of(tensor)] = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._live.pop, storage_of(tensor), None)
                self.bytes = max(self.bytes, sum(self._live.values()))
        return result


class CountedGpu(CudaPlatform):
    """A card of `total_bytes` that nothing else uses. Fragments and the driver's memory are left to the margin."""

    def __init__(self, place: Place, total_bytes: int) -> None:
        super().__init__(place)
        self._total_bytes = total_bytes
        self._held_before = held_bytes()

    def select(self) -> AbstractContextManager:
        return nullcontext()

    def synchronize(self) -> None:
        pass

    def release_memory(self) -> None:
        pass

    def download(self, tensors: Iterable[Tensor]) -> Download:
        return Download([torch.zeros(tensor.shape, dtype=tensor.dtype) for tensor in tensors])

    def peak_bytes(self, run: Work) -> int:
        with Peak() as peak:
            run()
        return peak.bytes

    def spare_bytes(self, utilization: float) -> int:
        return int(self._total_bytes * utilization) - (held_bytes() - self._held_before)


class CountedCpu(Platform):
    """This machine, as it would be with the counted tensors in its memory."""

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self._held_before = held_bytes()

    def resident_bytes(self) -> int:
        return super().resident_bytes() + held_bytes() - self._held_before
