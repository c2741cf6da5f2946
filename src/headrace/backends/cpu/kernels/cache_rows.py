"""Writes and reads one row of the cache, plain or FP8. `ops/cache_rows.py` defines the FP8 row."""

import math

from headrace.backends.cpu.kernels.language import ELEMENT, called, inlined
from headrace.backends.cpu.kernels.pointers import as_elements, as_floats, copy, stack_buffer
from headrace.backends.cpu.kernels.vectors import (
    absolute,
    any_of,
    bits_of,
    fma,
    from_bits,
    full,
    load,
    max_of,
    maximum,
    store,
    store_exact,
    where,
)
from headrace.backends.cpu.target import LANES
from headrace.backends.cpu.views import MAX_ROW
from headrace.ops.cache_rows import SCALE_BYTES
from headrace.ops.quantized import FP8_MAX, FP32_EXPONENT_BITS, LEAST_PEAK

row_buffer = stack_buffer(ELEMENT, MAX_ROW)

_SIGN = -(2**31)
_DROPPED_BITS = 20  # of an fp32's mantissa, when it becomes FP8
_UNDER_HALF = 2 ** (_DROPPED_BITS - 1) - 1
_REBIAS = (127 - 7) << 23
_LEAST_NORMAL = 2.0**-6
_SUBNORMAL_ROUNDING = 2.0**14  # Adding it leaves the nearest multiple of the least FP8 value in the lowest bits.


@inlined
def row_offset(cache, slot, head):
    """In bytes."""
    page = slot // cache.page_size
    return page * cache.page_stride + head * cache.head_stride + (slot - page * cache.page_size) * cache.row_stride


@called
def write_row(cache, slot, head, values):
    row = cache.memory + row_offset(cache, slot, head)
    if cache.fp8_parts:
        scales = as_floats(row)
        store(scales, full(0.0), SCALE_BYTES // 4)
        row += SCALE_BYTES
        for part in range(cache.fp8_parts):
            scales[part] = _quantize(row, values, cache.part_width)
            row += cache.part_width
            values += cache.part_width
    copy(as_elements(row), values, cache.width - cache.fp8_parts * cache.part_width)


@called
def read_row(values, cache, row):
    """Zeros follow the row's values, to a whole vector. Up to one more vector may be overwritten."""
    if cache.fp8_parts:
        scales = as_floats(row)
        row += SCALE_BYTES
        for part in range(cache.fp8_parts):
            for column in range(0, cache.part_width, LANES):
                # A scale is a power of two, so the product has no more digits than the FP8 value.
                store_exact(values + column, _from_fp8(load(row + column, cache.part_width - column)) * scales[part])
            row += cache.part_width
            values += cache.part_width
    rest = cache.width - cache.fp8_parts * cache.part_width
    for column in range(0, rest, LANES):
        store_exact(values + column, load(as_elements(row) + column, rest - column))


@inlined
def _quantize(out, values, width):
    """Returns the scale, which is infinite if a value is not finite."""
    peaks = full(LEAST_PEAK)
    for column in range(0, width, LANES):
        sizes = absolute(load(values + column, width - column))
        peaks = maximum(sizes, peaks)
        if any_of(sizes != sizes):
            peaks = full(math.inf)
    scale = from_bits(bits_of(full(max_of(peaks)) * (2 / FP8_MAX)) & FP32_EXPONENT_BITS)
    for column in range(0, width, LANES):
        store(out + column, _to_fp8(load(values + column, width - column) / scale), width - column)
    return max_of(scale)


@inlined
def _to_fp8(floats):
    """Rounds to the nearest, and to even on a tie."""
    sizes = absolute(floats)
    bits = bits_of(sizes) - _REBIAS
    is_odd = (bits >> _DROPPED_BITS) & 1
    normal = (bits + is_odd + _UNDER_HALF) >> _DROPPED_BITS
    subnormal = bits_of(sizes + _SUBNORMAL_ROUNDING)
    signs = (bits_of(floats) & _SIGN) >> 24
    return (where(sizes < _LEAST_NORMAL, subnormal, normal) & 0x7F) | signs


@inlined
def _from_fp8(ints):
    """No fp32 here is ever subnormal, which some CPUs take very long over."""
    as_if_normal = from_bits(((ints & 0x7F) << _DROPPED_BITS) + _REBIAS)
    as_if_subnormal = fma(as_if_normal, 2.0, -_LEAST_NORMAL)
    sizes = where(as_if_subnormal < as_if_normal, as_if_subnormal, as_if_normal)
    return from_bits(bits_of(sizes) | (ints & _SIGN))
