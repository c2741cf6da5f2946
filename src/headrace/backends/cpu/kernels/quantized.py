"""Projections with quantized weights, and look-ups of their rows."""

from numba import types

from headrace.backends.cpu.kernels.integer_tiles import TILE_ROWS, IntegerBlock, integer_multiplier
from headrace.backends.cpu.kernels.language import BFLOAT16, FLOAT16, Kernel, called, inlined
from headrace.backends.cpu.kernels.pointers import (
    LINE_BYTES,
    address_of,
    as_floats,
    clear,
    head_of,
    pointer_cast,
    prefetch,
    present,
    stack_buffer,
)
from headrace.backends.cpu.kernels.products import find_item, finish_row, is_in_table, sums_buffer, write_outputs
from headrace.backends.cpu.kernels.tiles import divide_up
from headrace.backends.cpu.kernels.vectors import full, load, store, to_floats
from headrace.backends.cpu.quantized import ROUNDED_BYTES, ProjectQuantized, TakeQuantizedRows
from headrace.backends.cpu.quantized_weights import FP4_INTEGERS, Kind
from headrace.backends.cpu.target import LANES, MAX_DEPTH, PANEL

_INT8, _INT4, _FP4, _MXFP4 = map(int, Kind)
_multiply_int8, _multiply_int4, _multiply_fp4, _multiply_mxfp4 = map(integer_multiplier, Kind)
_FETCH_DISTANCE = 768  # Few rows are bound by memory, which is fastest when it is asked only so many bytes ahead.
_SCALES_FETCH_DISTANCE = 1536  # more than a block's scales, which are all read at its start
_step_floats = stack_buffer(types.float32, MAX_DEPTH // LANES * PANEL)
_as_bfloat16 = pointer_cast(BFLOAT16)
_as_float16 = pointer_cast(FLOAT16)


@Kernel
def project_quantized(args: ProjectQuantized, index, thread):
    weights = args.weights
    item = find_item(args.items, index)
    sums = sums_buffer()
    clear(sums, item.tokens * PANEL)
    scales = _step_floats()
    zeros = _step_floats()
    for first in range(0, weights.depth, MAX_DEPTH):
        depth = min(MAX_DEPTH, weights.depth - first)
        block = _open_block(weights, item.panel, first, depth, scales, zeros)
        ahead = address_of(block.first) + (
            _FETCH_DISTANCE if item.tokens <= TILE_ROWS else _strip_bytes(weights, depth)
        )
        rows = first // MAX_DEPTH * args.items.heads * args.items.tokens + item.first_row
        arguments = (sums, args.rounded + rows * ROUNDED_BYTES, item.tokens, block, ahead)
        if weights.kind == _INT8:
            _multiply_int8(*arguments)
        elif weights.kind == _INT4:
            _multiply_int4(*arguments)
        elif weights.kind == _MXFP4:
            _multiply_mxfp4(*arguments)
        else:
            _multiply_fp4(*arguments)
    write_outputs(args.outputs, sums, item, args.items.gated)


@inlined
def _strip_bytes(weights, depth):
    return depth * LANES * weights.bits // 8


@called
def _open_block(weights, panel, first, depth, scales, zeros):
    """Fills `scales` and `zeros` with those of each step, in fp32."""
    steps = divide_up(depth, weights.step)
    group = first // weights.group
    for step in range(steps):
        if first + step * weights.step >= (group + 1) * weights.group:
            group += 1
        place = (panel * weights.groups + group) * PANEL
        if weights.scale_dtype == 0:
            _widen(scales + step * PANEL, _as_bfloat16(weights.scales) + place, weights.unit)
        elif weights.scale_dtype == 1:
            _widen(scales + step * PANEL, _as_float16(weights.scales) + place, weights.unit)
        else:
            _widen(scales + step * PANEL, as_floats(weights.scales) + place, weights.unit)
        if present(weights.zeros):
            prefetch(address_of(weights.zeros + place + steps * PANEL))
            for row in range(0, PANEL, LANES):
                store(zeros + step * PANEL + row, to_floats(load(weights.zeros + place + row)) + weights.common_zero)
    if not present(weights.zeros):
        for row in range(0, PANEL, LANES):
            store(zeros + row, full(weights.common_zero))
    strips = weights.strips + _strip_bytes(weights, panel * weights.depth + first)
    return IntegerBlock(strips, weights.strip_stride, steps, scales, zeros, PANEL if present(weights.zeros) else 0)


@inlined
def _widen(floats, scales, unit):
    """One group's scales. Those of some groups on are fetched meanwhile."""
    for address in range(address_of(scales), address_of(scales + PANEL), LINE_BYTES):
        prefetch(address + _SCALES_FETCH_DISTANCE)
    for row in range(0, PANEL, LANES):
        store(floats + row, load(scales + row) * unit)


@Kernel
def take_quantized_rows(args: TakeQuantizedRows, item, thread):
    if is_in_table(args.lookup, item):
        _dequantize_row(head_of(args.lookup.out, item, 0), args.lookup.out.width, args.table, args.lookup.indices[item])
    finish_row(args.lookup, item)


@inlined
def _dequantize_row(out, width, weights, row):
    scales = _step_floats()
    zeros = _step_floats()
    values = _step_floats()
    in_panel = row % PANEL
    for first in range(0, width, MAX_DEPTH):
        depth = min(MAX_DEPTH, width - first)
        block = _open_block(weights, row // PANEL, first, depth, scales, zeros)
        words = block.first + in_panel // LANES * block.strip_stride + row % LANES * 4
        for column in range(depth):
            bit = column * weights.bits
            integer = (words[bit // 32 * 4 * LANES + bit % 32 // 8] >> bit % 8) & ((1 << weights.bits) - 1)
            if weights.kind in (_FP4, _MXFP4):
                integer = FP4_INTEGERS[integer]
            step = column // weights.step
            values[column] = (integer - zeros[step * block.zeros_stride + in_panel]) * scales[step * PANEL + in_panel]
        for column in range(0, depth, LANES):
            store(out + first + column, load(values + column), depth - column)
