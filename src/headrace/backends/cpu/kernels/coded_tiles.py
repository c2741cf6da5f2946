"""The matrix product with a right side in 12 bits. Its sums are those of `multiply`, bit for bit.

The first few rows restore the weights in registers as they use them, which costs little beside the wait for memory.
If there are more rows, the restored weights are also stored, and `multiply` takes them from the nearest cache.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import int64, types

from headrace.backends.cpu.kernels.language import (
    BFLOAT16,
    I8,
    I32,
    I64,
    Vector,
    called,
    constant,
    inlined,
    never_inline,
    primitive,
)
from headrace.backends.cpu.kernels.pointers import prefetch, stack_buffer
from headrace.backends.cpu.kernels.tiles import (
    REGISTER_LANES,
    Panel,
    Rows,
    Streams,
    Tile,
    divide_up,
    load_left,
    multiply,
    split_pairs,
)
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, STRIPS
from headrace.backends.cpu.twelve_bits import CHUNK, CHUNK_BYTES, CHUNK_DEPTHS, CODES, HALF_CHUNK, STORED_ORDER

_FEW_ROWS = 4  # With more, AVX2 has no registers left for restoring.
_BYTES = ir.VectorType(I8, HALF_CHUNK)
_STRIP_REGISTERS = LANES // REGISTER_LANES
_RESTORED_STRIDE = (MAX_DEPTH + CHUNK_DEPTHS) * LANES  # between strips
_restored = stack_buffer(BFLOAT16, STRIPS * _RESTORED_STRIDE)


class CodedPanel(NamedTuple):
    first: Any
    strip_stride: int
    depth: int
    table: Any
    corrections: Any  # to XOR with the high bytes: [chunk, strip, weight], and zero but for outliers


@primitive(Vector(types.uint8, HALF_CHUNK))
def load_table(emit, table):
    """A panel's table, twice over, since each half of a register looks up in its own copy."""
    entries = emit.load(emit.at(table.ir, 0, ir.VectorType(I8, CODES)), align=1)
    return emit.shuffle(entries, entries, [*range(CODES)] * 2)


def _restore(emit, chunk, table, corrections, half):
    """Half of a chunk, as a strip's 16 pairs."""
    codes = emit.load(emit.at(chunk, CHUNK, _BYTES), align=1)
    codes = emit.and_(emit.lshr(codes, constant(_BYTES, 4 * half)), constant(_BYTES, CODES - 1))
    high = emit.call_named("llvm.x86.avx2.pshuf.b", _BYTES, table, codes)
    high = emit.xor(high, emit.load(emit.at(corrections, half * HALF_CHUNK, _BYTES), align=1))
    low = emit.load(emit.at(chunk, half * HALF_CHUNK, _BYTES), align=1)
    joined = emit.shuffle(low, high, [place + byte * HALF_CHUNK for place in STORED_ORDER for byte in range(2)])
    return emit.bitcast(joined, ir.VectorType(I32, LANES))


@primitive(types.void)
def restore_chunk(emit, weights, chunk, table, corrections):
    halves = [_restore(emit, chunk.ir, table.ir, corrections.ir, half) for half in range(2)]
    for half, pairs in enumerate(halves):
        emit.store(pairs, emit.at(weights.ir, 2 * half * HALF_CHUNK, pairs.type), align=2)


def _right_of(emit, pairs, register, depth):
    first = register % _STRIP_REGISTERS * REGISTER_LANES
    return split_pairs(emit, emit.shuffle(pairs, pairs, range(first, first + REGISTER_LANES)), depth)


def _half_chunk_adder(shape: Tile, half: int, *, keeps: bool) -> Callable:
    """A primitive that adds two depths to a tile, from one half of a chunk of each of its strips."""

    @primitive(shape.type)
    def add(emit, tile, left, chunks, strip_stride, table, corrections, restored):
        totals = shape.unpack(emit, tile)
        left_of = partial(load_left, emit, emit.gep(left.ir, [I64(2 * half)]))
        for strip in range(shape.strips):
            chunk = emit.gep(chunks.ir, [emit.mul(strip_stride.ir, I64(strip))])
            pairs = _restore(emit, chunk, table.ir, emit.at(corrections.ir, strip * CHUNK, I8), half)
            if keeps:
                offset = 2 * (strip * _RESTORED_STRIDE + half * HALF_CHUNK)
                emit.store(pairs, emit.at(restored.ir, offset, pairs.type), align=2)
            registers = range(strip * _STRIP_REGISTERS, (strip + 1) * _STRIP_REGISTERS)
            shape.add_two_depths(emit, totals, registers, left_of, partial(_right_of, emit, pairs))
        return shape.pack(emit, totals)

    return add


def _coded_product(rows: int, *, keeps: bool = False) -> Callable:
    """The product for exactly so many rows. With `keeps`, it stores the restored weights."""
    shape = Tile(rows)
    strips = shape.strips
    zero_tile = shape.zero
    load_tile = shape.load
    store_tile = shape.store
    add_first_half = _half_chunk_adder(shape, 0, keeps=keeps)
    add_second_half = _half_chunk_adder(shape, 1, keeps=keeps)

    @called
    def product(sums, adds, left, panel, restored, ahead):
        never_inline()
        pace = divide_up(ahead.length, panel.depth // 2) if keeps else CHUNK_BYTES // 2
        table = load_table(panel.table)
        stride = panel.strip_stride
        for strip in range(0, STRIPS, strips):
            tile = load_tile(sums.first + strip * LANES, sums.stride) if adds else zero_tile()
            chunks = panel.first + strip * stride
            corrections = panel.corrections + strip * CHUNK
            kept = restored + strip * _RESTORED_STRIDE
            fetched = ahead.address + strip * stride
            for depth in range(0, panel.depth, CHUNK_DEPTHS):
                for stream in range(strips):
                    prefetch(fetched + stream * stride)
                tile = add_first_half(tile, left + depth, chunks, stride, table, corrections, kept)
                for stream in range(strips):
                    prefetch(fetched + pace + stream * stride)
                tile = add_second_half(tile, left + depth, chunks, stride, table, corrections, kept)
                chunks += CHUNK_BYTES
                corrections += STRIPS * CHUNK
                kept += CHUNK
                fetched += 2 * pace
            store_tile(sums.first + strip * LANES, sums.stride, tile)

    return product


_product_1, _product_2, _product_3, _product_4 = map(_coded_product, range(1, _FEW_ROWS + 1))
_first_of_many = _coded_product(_FEW_ROWS, keeps=True)


@inlined
def multiply_coded(sums, adds, left, rows, panel, ahead):
    """As `multiply`."""
    restored = Panel(_restored(), int64(_RESTORED_STRIDE), panel.depth)
    share = divide_up(ahead.length * _FEW_ROWS, max(rows, _FEW_ROWS))
    arguments = (sums, adds, left, panel, restored.first, Streams(ahead.address, ahead.stride, share))
    if rows == 1:
        _product_1(*arguments)
    elif rows == 2:
        _product_2(*arguments)
    elif rows == 3:
        _product_3(*arguments)
    elif rows == 4:
        _product_4(*arguments)
    else:
        _first_of_many(*arguments)
        others = Rows(sums.first + _FEW_ROWS * sums.stride, sums.stride)
        rest = Streams(ahead.address + share, ahead.stride, ahead.length - share)
        multiply(others, adds, left + _FEW_ROWS * LEFT_STRIDE, rows - _FEW_ROWS, restored, rest)
