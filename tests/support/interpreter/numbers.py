"""A GPU's arithmetic. The plain interpreter truncates to bf16, and adds and multiplies its bits as integers."""

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceScanOpInterface, TensorHandle

_AS_BITS = (tl.bfloat16.name, tl.float8e4nv.name)  # NumPy has neither type.
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_FP8_MAX = 448
_BF16_NAN = 0x7FFF
_TF32_BITS = 0xFFFFE000


def values_of(handle: TensorHandle) -> np.ndarray:
    name = handle.dtype.scalar.name
    if name == tl.bfloat16.name:
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    if name == tl.float8e4nv.name:
        return _FP8_VALUES[handle.data]
    return handle.data


def rounded(values: np.ndarray, dtype: tl.dtype) -> TensorHandle:
    """To the nearest value of `dtype`, and of two to the even one. FP8 saturates."""
    if dtype.name == tl.bfloat16.name:
        bits = values.astype(np.float32).view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        data = np.where(np.isnan(values), _BF16_NAN, nearest).astype(np.uint16)
    elif dtype.name == tl.float8e4nv.name:
        clipped = np.clip(values.astype(np.float32), -_FP8_MAX, _FP8_MAX)
        data = torch.from_numpy(clipped).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    else:
        data = values.astype(interpreter._get_np_dtype(dtype))
    return TensorHandle(data, dtype)


def _cast(builder, source, target, rounding=None):
    assert rounding != ir.ROUNDING_MODE.RTZ, "rounding toward zero is not modelled"
    return rounded(values_of(source), target.scalar)


def _binary_op(builder, x, y, op):
    result = op(values_of(x), values_of(y))
    if result.dtype == bool:
        return TensorHandle(result, tl.int1)
    dtype = x.dtype.scalar
    if dtype.name in _AS_BITS or result.itemsize > x.data.itemsize:
        return rounded(result, dtype)
    return TensorHandle(result, dtype)


def _fma(builder, x, y, z):
    return rounded(values_of(x).astype(np.float64) * values_of(y) + values_of(z), z.dtype.scalar)


def _dot_operand(handle, precision):
    if handle.dtype.scalar.is_int():
        return handle.data.astype(np.float64)  # It is exact, and NumPy multiplies integers slowly.
    if handle.dtype.scalar.is_fp32() and precision == ir.INPUT_PRECISION.TF32:
        return (handle.data.view(np.uint32) & _TF32_BITS).view(np.float32)
    return values_of(handle).astype(np.float32, copy=False)


def _dot(builder, x, y, total, precision, max_num_imprecise_acc):
    product = _dot_operand(x, precision) @ _dot_operand(y, precision)
    return rounded(product + total.data, total.dtype.scalar)


def _mm(x, y, *, out_dtype=None, out=None, mm=torch.mm):
    """PyTorch has `out_dtype` only on a GPU."""
    if out_dtype is None:
        return mm(x, y, out=out)
    return mm(x.to(out_dtype), y.to(out_dtype), out=out)


def install(patch):
    patch.setattr(torch, "mm", _mm)
    check_reduced = ReduceScanOpInterface.check_tensor

    def refuse_to_reduce_bits(reduction, tensors):
        assert not any(each.dtype.name in _AS_BITS for each in tensors), "widen to fp32 before a reduction"
        check_reduced(reduction, tensors)

    patch.setattr(ReduceScanOpInterface, "check_tensor", refuse_to_reduce_bits)
    methods = {
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "binary_op": _binary_op,
        "create_fma": _fma,
        "create_dot": _dot,
        "get_bf16": lambda builder, value: rounded(np.array([value]), tl.bfloat16),
        # A GPU's maximum and minimum drop a NaN.
        "create_maxnumf": lambda builder, x, y: builder.binary_op(x, y, np.fmax),
        "create_minnumf": lambda builder, x, y: builder.binary_op(x, y, np.fmin),
    }
    for name, method in methods.items():
        patch.setattr(InterpreterBuilder, name, method, raising=name != "get_bf16")
