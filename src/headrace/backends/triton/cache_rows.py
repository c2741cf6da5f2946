"""Reads and writes cache rows of either kind, given a pointer to each. `ops.cache_rows` has the FP8 layout."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.attention_parts import load_columns
from headrace.backends.triton.quantized import magnitudes, quantize_rows, row_scales
from headrace.ops.cache_rows import SCALE_BYTES

_SCALE_BYTES = tl.constexpr(SCALE_BYTES)


@triton.jit
def store_part(rows, live, x, PART: tl.constexpr, WIDTH: tl.constexpr):
    """Write a key, a value or a latent to each row. `x` is in fp32, and padded past WIDTH."""
    d = tl.arange(0, x.shape[1])[None, :]
    mask = live[:, None] & (d < WIDTH)
    if rows.dtype.element_ty == tl.uint8:
        scales = row_scales(tl.where(mask, magnitudes(x), 0), tl.float8e4nv)
        tl.store(rows.to(tl.pointer_type(tl.float32)) + PART, scales, live)
        values = quantize_rows(x, scales, tl.float8e4nv).to(tl.uint8, bitcast=True)
        tl.store(rows[:, None] + (_SCALE_BYTES + PART * WIDTH) + d, values, mask)
    else:
        tl.store(rows[:, None] + PART * WIDTH + d, x, mask)


@triton.jit
def load_part(rows, live, DTYPE: tl.constexpr, PART: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Read that part of each row, dequantized to DTYPE if the cache is in FP8."""
    if rows.dtype.element_ty == tl.uint8:
        scales = tl.load(rows.to(tl.pointer_type(tl.float32)) + PART, live, other=0.0)
        values = load_columns(rows + (_SCALE_BYTES + PART * WIDTH), live, WIDTH, BLOCK)
        values = values.to(tl.float8e4nv, bitcast=True).to(tl.float32)
        x = (values * scales[:, None]).to(DTYPE)
    else:
        x = load_columns(rows + PART * WIDTH, live, WIDTH, BLOCK)
    return x


@triton.jit
def rest_of(rows, DTYPE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to the unrounded values that follow a single part."""
    if rows.dtype.element_ty == tl.uint8:
        rest = (rows + (_SCALE_BYTES + WIDTH)).to(tl.pointer_type(DTYPE))
    else:
        rest = rows + WIDTH
    return rest


def cache_constants(cache: Tensor) -> dict[str, int]:
    """The arguments with which a kernel finds a slot's row."""
    return {"PAGE": cache.shape[2], "PAGE_STRIDE": cache.stride(0), "ROW": cache.shape[3]}
