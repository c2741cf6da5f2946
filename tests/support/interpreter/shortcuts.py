"""Spares the interpreter work that changes no result. It is most of a small kernel's time."""

import dataclasses
import functools

import triton.language as tl
from triton.runtime import interpreter


def install(patch):
    builder = interpreter.interpreter_builder
    # It repeats each int32 operation in int64, for an assertion that is then dropped.
    patch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    patch.setattr(interpreter, "_get_np_dtype", _numpy_dtype)
    patch.setattr(tl.block_type, "__init__", _remembered_block_type)
    # The original patches the whole language again at each call of a helper.
    patch.setattr(interpreter.InterpretedFunction, "__call__", _call_helper)


def _call_helper(helper, *args, **kwargs):
    return helper.rewrite()(*args, **kwargs)


_look_up_numpy_dtype = functools.cache(interpreter._get_np_dtype)
_init_block_type = tl.block_type.__init__
_block_types = {}


def _numpy_dtype(dtype):
    scalar = dtype.scalar
    return _look_up_numpy_dtype(tl.uint64 if scalar.is_ptr() else scalar)


def _remembered_block_type(self, element_ty, shape):
    """Every operation on a block makes its type anew, and checks and prints it as it does."""
    key = (element_ty.name, *shape)
    fields = _block_types.get(key)
    if fields is None:
        _init_block_type(self, element_ty, shape)
        _block_types[key] = dict(vars(self))
    else:
        vars(self).update(fields)
