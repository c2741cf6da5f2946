"""The one matrix product, which projections and attention share, and the layout of its right side.

The right side is a panel: four strips of 16 output columns. A strip is stored one input column (one `depth`) after
another, and in bf16 two depths are interleaved. A tile of sums stays in registers while the panel streams past. Each
sum takes its terms in order of depth, so its value does not depend on the tile's shape or on the other rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import int64, types, uint32
from numba.core import cgutils

from headrace.backends.cpu.kernels.language import (
    BFLOAT16,
    ELEMENT,
    F32,
    I32,
    I64,
    OPERAND,
    TARGET,
    Vector,
    called,
    constant,
    inlined,
    never_inline,
    primitive,
    size_of,
)
from headrace.backends.cpu.kernels.pointers import prefetch
from headrace.backends.cpu.kernels.vectors import BFloatType, emit_fma, load_stored, stored_type, widen
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, PANEL, STRIPS

INTERLEAVED = 2 if ELEMENT is BFLOAT16 else 1  # depths that are stored side by side
TILE_ROWS = 6

_REGISTER_LANES = TARGET.isa.register_lanes
_SPARE_REGISTERS = 2  # for the operand that passes through, and for widening it
_REGISTER = ir.VectorType(F32, _REGISTER_LANES)
_REGISTER_WORDS = ir.VectorType(I32, _REGISTER_LANES)


class Rows(NamedTuple):
    first: Any
    stride: int


class Panel(NamedTuple):
    first: Any
    strip_stride: int
    depth: int  # even


class Streams(NamedTuple):
    """Four runs of memory that will be needed next. All are in bytes."""

    address: int
    stride: int
    length: int


@inlined
def left_offset(rows, row, column):
    """Where an element lies in a left side that is deeper than one product: [depth block, row, column]."""
    return (column // MAX_DEPTH * rows + row) * LEFT_STRIDE + column % MAX_DEPTH


@inlined
def strip_offset(depth, column):
    """Where an element lies in a strip."""
    return (depth - depth % INTERLEAVED) * LANES + column * INTERLEAVED + depth % INTERLEAVED


def _load_right(emit, panel, strip_stride, register, depth):
    """One register of the panel's next two depths: the fp32 values of `depth`, or both as bf16 pairs."""
    element = panel.type.dtype
    strip_index, column = divmod(register * _REGISTER_LANES, LANES)
    strip = emit.gep(panel.ir, [emit.mul(strip_stride.ir, I64(strip_index))])
    if element is not BFLOAT16:
        stored = stored_type(emit, panel, _REGISTER_LANES)
        source = emit.at(strip, (depth * LANES + column) * size_of(element), stored)
        return widen(emit, emit.load(source, align=size_of(element)), element)
    pairs = emit.load(emit.at(strip, 4 * column, _REGISTER_WORDS), align=4)
    if TARGET.multiplies_bf16:
        return pairs
    if depth == 0:
        return emit.bitcast(emit.shl(pairs, constant(_REGISTER_WORDS, 16)), _REGISTER)
    return emit.bitcast(emit.and_(pairs, constant(_REGISTER_WORDS, -(1 << 16))), _REGISTER)


def _load_left(emit, left, row, depth):
    """One fp32 value of the left side, or one bf16 pair, in every lane."""
    offset = row * LEFT_STRIDE * size_of(OPERAND) + 4 * depth
    scalar = emit.load(emit.at(left.ir, offset, I32 if TARGET.multiplies_bf16 else F32), align=4)
    return emit.splat(scalar, _REGISTER_LANES)


def _accumulate(emit, total, left, right):
    if not TARGET.multiplies_bf16:
        return emit_fma(emit, left, right, total)
    pairs = ir.VectorType(BFloatType(), 2 * _REGISTER_LANES)
    operands = emit.bitcast(left, pairs), emit.bitcast(right, pairs)
    return emit.call_named("llvm.x86.avx512bf16.dpbf16ps.512", _REGISTER, total, *operands)


def _keep_order(emit):
    """Stops LLVM from sharing or hoisting loads across this point, which would take more registers than there are."""
    emit.fence("seq_cst", "singlethread")


def _tile_product(rows: int) -> Callable:
    """The product for exactly so many rows. Its tile is as wide as the registers allow."""
    registers = PANEL // _REGISTER_LANES  # across a row
    while rows * registers + min(rows, registers) + _SPARE_REGISTERS > TARGET.isa.registers:
        registers //= 2
    columns = registers * _REGISTER_LANES
    cells = [(row, register) for row in range(rows) for register in range(registers)]
    tile_type = types.UniTuple(Vector(types.float32, _REGISTER_LANES), len(cells))

    def addresses(emit, sums, stride):
        for row, register in cells:
            offset = emit.add(emit.mul(stride.ir, I64(4 * row)), I64(4 * register * _REGISTER_LANES))
            yield emit.at(sums.ir, offset, _REGISTER)

    @primitive(tile_type)
    def zero_tile(emit):
        return emit.context.make_tuple(emit.builder, tile_type, [_REGISTER(None)] * len(cells))

    @primitive(tile_type)
    def load_tile(emit, sums, stride):
        values = [emit.load(address, align=4) for address in addresses(emit, sums, stride)]
        return emit.context.make_tuple(emit.builder, tile_type, values)

    @primitive(types.void)
    def store_tile(emit, sums, stride, tile):
        for address, value in zip(addresses(emit, sums, stride), cgutils.unpack_tuple(emit.builder, tile.ir)):
            emit.store(value, address, align=4)

    @primitive(tile_type)
    def add_two_depths(emit, tile, left, panel, strip_stride):
        totals = dict(zip(cells, cgutils.unpack_tuple(emit.builder, tile.ir)))
        # The shorter side is loaded first and stays in registers, while the longer one passes through one.
        order = cells if registers <= rows else sorted(cells, key=lambda cell: cell[::-1])
        for depth in range(1 if TARGET.multiplies_bf16 else 2):
            lefts, rights = {}, {}
            for row, register in order:
                if register not in rights:
                    rights[register] = _load_right(emit, panel, strip_stride, register, depth)
                if row not in lefts:
                    lefts[row] = _load_left(emit, left, row, depth)
                totals[row, register] = _accumulate(emit, totals[row, register], lefts[row], rights[register])
            _keep_order(emit)
        return emit.context.make_tuple(emit.builder, tile_type, [totals[cell] for cell in cells])

    @inlined
    def product(sums, adds, left, panel, ahead):
        pace = divide_up(ahead.length, PANEL // columns * (panel.depth // 2))
        fetched = ahead.address
        for column in range(0, PANEL, columns):
            tile = load_tile(sums.first + column, sums.stride) if adds else zero_tile()
            right = panel.first + column // LANES * panel.strip_stride + column % LANES * INTERLEAVED
            for depth in range(0, panel.depth, 2):
                for stream in range(STRIPS):
                    prefetch(fetched + stream * ahead.stride)
                fetched += pace
                tile = add_two_depths(tile, left + depth, right + depth * LANES, panel.strip_stride)
            store_tile(sums.first + column, sums.stride, tile)

    return product


_product_1, _product_2, _product_3, _product_4, _product_5, _product_6 = map(_tile_product, range(1, TILE_ROWS + 1))


@inlined
def divide_up(count, divisor):
    return int64(uint32(count + divisor - 1) // uint32(divisor))  # Unsigned division is much the quickest.


@called
def multiply(sums, adds, left, rows, panel, ahead):
    """sums[rows, 64] = left[rows, depth] @ panel[depth, 64], added to what is there if `adds`.

    Rows of `left` are LEFT_STRIDE apart. Meanwhile it fetches `ahead` at an even pace, so that memory is never idle.
    """
    never_inline()
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    share = divide_up(ahead.length, tiles)
    row = 0
    for tile in range(tiles):
        height = divide_up(rows - row, tiles - tile)
        arguments = (
            Rows(sums.first + row * sums.stride, sums.stride),
            adds,
            left + row * LEFT_STRIDE,
            panel,
            Streams(ahead.address + tile * share, ahead.stride, share),
        )
        if height == 6:
            _product_6(*arguments)
        elif height == 5:
            _product_5(*arguments)
        elif height == 4:
            _product_4(*arguments)
        elif height == 3:
            _product_3(*arguments)
        elif height == 2:
            _product_2(*arguments)
        else:
            _product_1(*arguments)
        row += height


@primitive(types.void)
def copy_into_strip(emit, strip, first, second, count):
    """Fills two depths of a strip from 16 elements of two rows, or from `count` and then zeros.

    The strip is bf16 if the rows are, and otherwise fp32.
    """
    element = first.type.dtype
    rows = [load_stored(emit, row, count) for row in (first, second)]
    if element is BFLOAT16:
        both = emit.shuffle(*rows, [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)])
    else:
        both = emit.shuffle(*(widen(emit, row, element) for row in rows), range(2 * LANES))
    emit.store(both, emit.at(strip.ir, 0, both.type), align=4)


TRANSPOSED_DEPTHS = 4 * INTERLEAVED  # of rows in the model's dtype


@primitive(types.void)
def transpose_into_strip(emit, strip, source, offsets):
    """Fills a few depths of a strip, from the 16 rows that start `offsets[i]` bytes past `source`.

    The strip's type is as above. Either way a row gives four 32-bit words.
    """
    element = source.type.dtype
    depths = 8 if element is BFLOAT16 else 4

    def words_of(row):
        offset = emit.load(emit.gep(offsets.ir, [I64(row)]))
        start = emit.at(source.ir, offset, stored_type(emit, source, depths))
        stored = emit.load(start, align=size_of(element))
        return emit.bitcast(stored if element is BFLOAT16 else widen(emit, stored, element), ir.VectorType(F32, 4))

    def joined(pieces):
        if len(pieces) == 1:
            return pieces[0]
        halves = joined(pieces[: len(pieces) // 2]), joined(pieces[len(pieces) // 2 :])
        return emit.shuffle(*halves, range(4 * len(pieces)))

    def mixed(first, second, pattern):
        """The same shuffle in each 128 bits, which is the cheap kind. In `pattern`, 4 to 7 are of `second`."""
        picks = [each % 4 + each // 4 * _REGISTER_LANES for each in pattern]
        return emit.shuffle(first, second, [base + pick for base in range(0, _REGISTER_LANES, 4) for pick in picks])

    for first in range(0, LANES, _REGISTER_LANES):
        # Loads put every fourth row into one register, which leaves a 4 by 4 transposition in each 128 bits.
        a, b, c, d = (joined([words_of(first + row) for row in range(i, _REGISTER_LANES, 4)]) for i in range(4))
        for half, interleave in enumerate([(0, 4, 1, 5), (2, 6, 3, 7)]):
            upper = mixed(a, b, interleave)
            lower = mixed(c, d, interleave)
            for index, pairs in enumerate([(0, 1, 4, 5), (2, 3, 6, 7)]):
                destination = emit.at(strip.ir, 4 * ((2 * half + index) * LANES + first), _REGISTER)
                emit.store(mixed(upper, lower, pairs), destination, align=4)
