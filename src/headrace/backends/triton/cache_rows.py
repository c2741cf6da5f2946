"""Reads and writes cache rows of either kind, given a pointer to each. `ops.cache_rows` has the FP8 layout."""

import torch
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
def load_unscaled(rows, live, DTYPE: tl.constexpr, PART: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Read that part of each row in DTYPE. If the cache is in FP8, its `part_scales` are still to be applied."""
    if rows.dtype.element_ty == tl.uint8:
        stored = load_columns(rows + (_SCALE_BYTES + PART * WIDTH), live, WIDTH, BLOCK)
        x = stored.to(tl.float8e4nv, bitcast=True).to(tl.float32).to(DTYPE)
    else:
        x = load_columns(rows + PART * WIDTH, live, WIDTH, BLOCK)
    return x


@triton.jit
def load_values(rows, live, DTYPE: tl.constexpr, PART: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """`load_unscaled`, for a part that a product sums down its rows."""
    if rows.dtype.element_ty == tl.uint8:
        x = load_unscaled(rows, live, tl.float16, PART, WIDTH, BLOCK)
        # Triton would transpose the bytes one by one, and then widen them. It moves nothing past this sum of one term.
        x = tl.sum(tl.reshape(x, (x.shape[0], BLOCK, 1)), 2).to(tl.float32).to(DTYPE)
    else:
        x = load_unscaled(rows, live, DTYPE, PART, WIDTH, BLOCK)
    return x


@triton.jit
def part_scales(rows, live, PART: tl.constexpr):
    """The scale of that part of each FP8 row."""
    return tl.load(rows.to(tl.pointer_type(tl.float32)) + PART, live, other=1.0)


@triton.jit
def queries_for_fp8(q):
    """Queries in the dtype in which they are to meet FP8 keys, and a scale for each.

    One instruction widens two FP8 values to fp16, and bf16 takes three more. So bf16 queries become fp16, each
    divided by a power of two that brings it into range.
    """
    if q.dtype == tl.bfloat16:
        wide = q.to(tl.float32)
        scales = row_scales(magnitudes(wide), tl.float8e4nv)
        q = (wide * (1 / scales)[:, None]).to(tl.float16)
    else:
        scales = tl.full((q.shape[0],), 1.0, tl.float32)
    return q, scales


@triton.jit
def rest_of(rows, DTYPE: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to the unrounded values that follow a single part."""
    if rows.dtype.element_ty == tl.uint8:
        rest = (rows + (_SCALE_BYTES + WIDTH)).to(tl.pointer_type(DTYPE))
    else:
        rest = rows + WIDTH
    return rest


def is_fp8(cache: Tensor) -> bool:
    return cache.dtype is torch.uint8


def cache_constants(cache: Tensor) -> dict[str, int]:
    """The arguments with which a kernel finds a slot's row."""
    return {"PAGE": cache.shape[2], "PAGE_STRIDE": cache.stride(0), "ROW": cache.shape[3]}
