"""What a GPU leaves undefined is NaN here, or an integer too large to index anything.

Otherwise it is usually zero, which hides a missing mask or a buffer that was never filled.
"""

import functools

import torch
from triton.language.semantic import TritonSemantic

_NAN_BYTE = 0xFF  # in every float type, and in the bytes of an FP8 cache
_LARGE_BYTE = 0x7F  # -1 would pass for "none".
_LARGEST_POISONED = 2**28  # bytes; tests of 64-bit offsets reserve more than they may touch


def _poisoning(allocate):
    @functools.wraps(allocate)
    def allocate_poison(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        storage = tensor.untyped_storage()
        if tensor.is_cpu and storage.nbytes() <= _LARGEST_POISONED:
            holds_floats = tensor.is_floating_point() or tensor.dtype == torch.uint8
            storage.fill_(_NAN_BYTE if holds_floats else _LARGE_BYTE)
        return tensor

    return allocate_poison


def install(patch):
    for owner, name in (torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"):
        patch.setattr(owner, name, _poisoning(getattr(owner, name)))

    load = TritonSemantic._load_legacy

    def load_poison(semantic, pointers, mask, other, *options):
        if mask is not None and other is None:
            dtype = pointers.dtype.element_ty
            poison = float("nan") if dtype.is_floating() else dtype.get_int_max_value()
            other = semantic.to_tensor(poison)
        return load(semantic, pointers, mask, other, *options)

    patch.setattr(TritonSemantic, "_load_legacy", load_poison)
