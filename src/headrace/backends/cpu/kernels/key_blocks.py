"""Finds a block of keys in the cache, and lays it out as panels in the nearest cache, for `multiply`."""

from numba import types

from headrace.backends.cpu.attention import KEY_BLOCK
from headrace.backends.cpu.kernels.cache_rows import read_row, row_offset
from headrace.backends.cpu.kernels.language import BFLOAT16, ELEMENT, ELEMENT_BYTES, inlined
from headrace.backends.cpu.kernels.pointers import (
    as_bytes,
    as_elements,
    pointer_cast,
    prefetch,
    stack_buffer,
)
from headrace.backends.cpu.kernels.strips import TRANSPOSED_DEPTHS, copy_into_strip, transpose_into_strip
from headrace.backends.cpu.kernels.tiles import Streams, divide_up
from headrace.backends.cpu.target import LANES, STRIPS

as_strips = pointer_cast(BFLOAT16 if ELEMENT is BFLOAT16 else types.float32)
offsets_buffer = stack_buffer(types.int64, KEY_BLOCK)


@inlined
def key_offset(cache, table, request, head, key):
    """Where a request's key lies in the cache, in bytes."""
    entries = table.entries + request * table.stride
    if table.holds_slots:
        return row_offset(cache, entries[key], head)
    page = entries[key // cache.page_size]
    return page * cache.page_stride + head * cache.head_stride + key % cache.page_size * cache.row_stride


@inlined
def find_rows(offsets, cache, table, request, head, first_key, skipped, keys):
    """The first `skipped` keys lie behind a window, and may be gone. The next one's row stands in for them."""
    found = skipped
    while found < keys:
        key = first_key + found
        together = 1 if table.holds_slots else min(cache.page_size - key % cache.page_size, keys - found)
        first = key_offset(cache, table, request, head, key)
        for index in range(together):
            offsets[found + index] = first + index * cache.row_stride
        found += together
    for index in range(skipped):
        offsets[index] = offsets[skipped]


@inlined
def open_rows(offsets, cache, keys, key_width, spare):
    """Returns the address that `offsets` now count from, with rows of the model's dtype there.

    That is the cache itself, unless its rows are FP8 or a read would pass their end. They are then copied to `spare`.
    Past `keys` the last row is repeated: unwritten memory may hold NaN, which a weight of 0 would not hide.
    """
    rows = cache.memory
    if cache.fp8_parts or divide_up(key_width, TRANSPOSED_DEPTHS) * TRANSPOSED_DEPTHS > cache.width:
        rows = as_bytes(spare)
        stride = (divide_up(cache.width, LANES) + 1) * LANES * ELEMENT_BYTES
        for key in range(keys):
            read_row(as_elements(rows + key * stride), cache, cache.memory + offsets[key])
            offsets[key] = key * stride
    for key in range(keys, KEY_BLOCK):
        offsets[key] = offsets[keys - 1]
    return rows


@inlined
def lay_out_keys(panel, rows, offsets, keys, ahead):
    """A key is a column of the panel. Meanwhile it fetches `ahead`."""
    pace = divide_up(ahead.length, KEY_BLOCK // LANES * divide_up(panel.depth, TRANSPOSED_DEPTHS))
    fetched = ahead.address
    for key in range(0, keys, LANES):
        strip = panel.first + key // LANES * panel.strip_stride
        for depth in range(0, panel.depth, TRANSPOSED_DEPTHS):
            for stream in range(STRIPS):
                prefetch(fetched + stream * ahead.stride)
            fetched += pace
            transpose_into_strip(strip + depth * LANES, as_elements(rows) + depth, offsets + key)


@inlined
def lay_out_values(strips, rows, offsets, keys, width, ahead):
    """A key is a depth of the strips, of which there is one for each 16 columns of a value."""
    pace = divide_up(ahead.length, KEY_BLOCK // 2)
    fetched = ahead.address
    whole = width - width % LANES
    for key in range(0, keys, 2):
        for stream in range(STRIPS):
            prefetch(fetched + stream * ahead.stride)
        fetched += pace
        first = as_elements(rows + offsets[key])
        second = as_elements(rows + offsets[key + 1])
        depths = strips + key * LANES
        for column in range(0, whole, LANES):
            copy_into_strip(depths + column * KEY_BLOCK, first + column, second + column)
        if whole < width:
            copy_into_strip(depths + whole * KEY_BLOCK, first + whole, second + whole, width - whole)


@inlined
def block_streams(address, cache):
    """A block of rows as four streams, which a core fetches faster than one."""
    quarter = KEY_BLOCK * cache.row_stride // STRIPS
    return Streams(address, quarter, quarter)


@inlined
def part_of(streams, index, parts):
    length = divide_up(streams.length, parts)
    return Streams(streams.address + index * length, streams.stride, length)
