"""Quantizes activations to FP8 or int8, exactly as the reference does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.ops.quantized import LEAST_PEAK, Quantized

_BLOCK = 2048  # values that a program handles at a time
_LEAST_PEAK = tl.constexpr(LEAST_PEAK)


@triton.jit
def magnitudes(x):
    """Absolute values as integers, which order as the floats do, except that a NaN wins a maximum."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _power_of_two_below(x):
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def row_scales(sizes, DTYPE: tl.constexpr):
    """[rows, columns] of `magnitudes` -> a scale for each row."""
    peaks = tl.max(sizes, 1).to(tl.float32, bitcast=True)
    peaks = tl.where(peaks < _LEAST_PEAK, _LEAST_PEAK, peaks)
    if DTYPE.is_int():
        scales = peaks * (1 / 127)
    else:
        scales = _power_of_two_below(peaks * (2 / 448))
    return scales


@triton.jit
def quantize_rows(x, scales, DTYPE: tl.constexpr):
    """Divide each row by its scale, and round it to DTYPE.

    Adding and subtracting a large number does the rounding, so that the cast is exact, in Triton's interpreter too.
    """
    x *= (1 / scales)[:, None]
    if DTYPE.is_int():
        large = 1.5 * 2**23
    else:  # FP8 keeps three bits below the leading one, which is never taken to be under 2**-6.
        large = tl.maximum(_power_of_two_below(x), 2**-6) * (1.5 * 2**20)
    return (x + large - large).to(DTYPE)


@triton.jit
def _quantize(
    x, values, scales,
    K: tl.constexpr, X_STRIDE: tl.constexpr, GROUP: tl.constexpr,
    GROUPS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes GROUPS groups of one row, and reads them twice: for their peaks, and to round them."""
    DTYPE: tl.constexpr = values.dtype.element_ty
    ROW_GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    wait_for_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    first = group[:, None] * GROUP + tl.arange(0, BLOCK)[None, :]

    sizes = tl.zeros((GROUPS, BLOCK), tl.int32)
    for offset in range(0, GROUP, BLOCK):
        block = tl.load(x + row * X_STRIDE + first + offset, first + offset < K, other=0.0).to(tl.float32)
        sizes = tl.maximum(sizes, magnitudes(block))
    scale = row_scales(sizes, DTYPE)
    tl.store(scales + row * ROW_GROUPS + group, scale, group < ROW_GROUPS)

    for offset in range(0, GROUP, BLOCK):
        block = tl.load(x + row * X_STRIDE + first + offset, first + offset < K, other=0.0).to(tl.float32)
        tl.store(values + row * K + first + offset, quantize_rows(block, scale, DTYPE), first + offset < K)


def empty_quantized(rows: int, k: int, *, dtype: torch.dtype, group: int, device: torch.device) -> Quantized:
    return Quantized(
        values=torch.empty(rows, k, dtype=dtype, device=device),
        scales=torch.empty(rows, cdiv(k, group), dtype=torch.float32, device=device),
        group=group,
    )


def quantize(x: Tensor, dtype: torch.dtype, group: int) -> Quantized:
    rows, k = x.shape
    out = empty_quantized(rows, k, dtype=dtype, group=group, device=x.device)
    groups_per_program = max(_BLOCK // group, 1)
    launch(
        _quantize,
        (rows, cdiv(k, groups_per_program * group)),
        x=x,
        values=out.values,
        scales=out.scales,
        K=k,
        X_STRIDE=x.stride(0),
        GROUP=min(group, k),
        GROUPS=groups_per_program,
        BLOCK=min(padded(min(group, k)), _BLOCK),
    )
    return out
