"""The one matrix product, which projections and attention share.

The right side is a panel: four strips of 16 output columns. A strip is stored one input column (one `depth`) after
another, and in bf16 two depths are interleaved. A tile of sums stays in registers while the panel streams past. Each
sum takes its terms in order of depth, so its value does not depend on the tile's shape or on the other rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import int64, types, uint32
from numba.core import cgutils

from headrace.backends.cpu.kernels.language import (
    BFLOAT16,
    ELEMENT_BYTES,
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
from headrace.backends.cpu.kernels.strips import INTERLEAVED
from headrace.backends.cpu.kernels.vectors import BFloatType, emit_fma, stored_type, widen
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, PANEL

TILE_ROWS = 6

REGISTER_LANES = TARGET.isa.register_lanes
_SPARE_REGISTERS = 2  # for the operand that passes through, and for widening it
_REGISTER = ir.VectorType(F32, REGISTER_LANES)
REGISTER_WORDS = ir.VectorType(I32, REGISTER_LANES)


class Rows(NamedTuple):
    first: Any
    stride: int


class Panel(NamedTuple):
    first: Any
    strip_stride: int
    depth: int  # even


class Streams(NamedTuple):
    """A run of memory for each strip, which will be needed next. All are in bytes."""

    address: int
    stride: int
    length: int


@inlined
def left_offset(rows, row, column):
    """Where an element lies in a left side that is deeper than one product: [depth block, row, column]."""
    return (column // MAX_DEPTH * rows + row) * LEFT_STRIDE + column % MAX_DEPTH


@inlined
def divide_up(count, divisor):
    return int64(uint32(count + divisor - 1) // uint32(divisor))  # Unsigned division is much the quickest.


class Tile:
    """The sums of so many rows, as wide as the registers allow, and the primitives that move them."""

    def __init__(self, rows: int) -> None:
        registers = PANEL // REGISTER_LANES
        while rows * registers + min(rows, registers) + _SPARE_REGISTERS > TARGET.isa.registers:
            registers //= 2
        self.rows = rows
        self.registers = registers  # across a row
        self.columns = registers * REGISTER_LANES
        self.strips = -(-self.columns // LANES)
        self.cells = [(row, register) for row in range(rows) for register in range(registers)]
        self.type = types.UniTuple(Vector(types.float32, REGISTER_LANES), len(self.cells))
        self.zero = primitive(self.type)(lambda emit: self.pack(emit, dict.fromkeys(self.cells, _REGISTER(None))))
        self.load = primitive(self.type)(lambda *arguments: self._load(*arguments))
        self.store = primitive(types.void)(lambda *arguments: self._store(*arguments))

    def pack(self, emit, totals):
        return emit.context.make_tuple(emit.builder, self.type, [totals[cell] for cell in self.cells])

    def unpack(self, emit, tile):
        return dict(zip(self.cells, cgutils.unpack_tuple(emit.builder, tile.ir)))

    def add_two_depths(self, emit, totals, registers, left_of, right_of):
        """Updates these registers of every row, from `left_of(row, depth)` and `right_of(register, depth)`."""
        cells = [(row, register) for row in range(self.rows) for register in registers]
        # The shorter side is loaded first and stays in registers, while the longer one passes through one.
        if len(registers) > self.rows:
            cells.sort(key=lambda cell: cell[::-1])
        for depth in range(1 if TARGET.multiplies_bf16 else 2):
            lefts = {}
            rights = {}
            for row, register in cells:
                if register not in rights:
                    rights[register] = right_of(register, depth)
                if row not in lefts:
                    lefts[row] = left_of(row, depth)
                totals[row, register] = _accumulate(emit, totals[row, register], lefts[row], rights[register])
            _keep_order(emit)

    def _addresses(self, emit, sums, stride):
        for row, register in self.cells:
            offset = emit.add(emit.mul(stride.ir, I64(4 * row)), I64(4 * register * REGISTER_LANES))
            yield (row, register), emit.at(sums.ir, offset, _REGISTER)

    def _load(self, emit, sums, stride):
        return self.pack(emit, {cell: emit.load(at, align=4) for cell, at in self._addresses(emit, sums, stride)})

    def _store(self, emit, sums, stride, tile):
        totals = self.unpack(emit, tile)
        for cell, address in self._addresses(emit, sums, stride):
            emit.store(totals[cell], address, align=4)


def split_pairs(emit, pairs, depth):
    """From a register of bf16 pairs: the fp32 values of one depth, or the pairs themselves if products take those."""
    if TARGET.multiplies_bf16:
        return pairs
    if depth == 0:
        return emit.bitcast(emit.shl(pairs, constant(REGISTER_WORDS, 16)), _REGISTER)
    return emit.bitcast(emit.and_(pairs, constant(REGISTER_WORDS, -(1 << 16))), _REGISTER)


def _load_right(emit, panel, strip_stride, register, depth):
    """One register of one of the panel's next two depths."""
    element = panel.type.dtype
    strip_index, column = divmod(register * REGISTER_LANES, LANES)
    strip = emit.gep(panel.ir, [emit.mul(strip_stride.ir, I64(strip_index))])
    if element is BFLOAT16:
        return split_pairs(emit, emit.load(emit.at(strip, 4 * column, REGISTER_WORDS), align=4), depth)
    source = emit.at(strip, (depth * LANES + column) * size_of(element), stored_type(emit, panel, REGISTER_LANES))
    return widen(emit, emit.load(source, align=size_of(element)), element)


def load_left(emit, left, row, depth):
    """One fp32 value of the left side, or one bf16 pair, in every lane."""
    offset = row * LEFT_STRIDE * size_of(OPERAND) + 4 * depth
    scalar = emit.load(emit.at(left, offset, I32 if TARGET.multiplies_bf16 else F32), align=4)
    return emit.splat(scalar, REGISTER_LANES)


def _accumulate(emit, total, left, right):
    if not TARGET.multiplies_bf16:
        return emit_fma(emit, left, right, total)
    pairs = ir.VectorType(BFloatType(), 2 * REGISTER_LANES)
    operands = emit.bitcast(left, pairs), emit.bitcast(right, pairs)
    return emit.call_named("llvm.x86.avx512bf16.dpbf16ps.512", _REGISTER, total, *operands)


def _keep_order(emit):
    """Stops LLVM from sharing or hoisting loads across this point, which would take more registers than there are."""
    emit.fence("seq_cst", "singlethread")


def _tile_product(rows: int) -> Callable:
    """The product for exactly so many rows."""
    shape = Tile(rows)
    columns = shape.columns
    strips = shape.strips
    zero_tile = shape.zero
    load_tile = shape.load
    store_tile = shape.store

    @primitive(shape.type)
    def add_two_depths(emit, tile, left, panel, strip_stride):
        totals = shape.unpack(emit, tile)
        left_of = partial(load_left, emit, left.ir)
        right_of = partial(_load_right, emit, panel, strip_stride)
        shape.add_two_depths(emit, totals, range(shape.registers), left_of, right_of)
        return shape.pack(emit, totals)

    @inlined
    def product(sums, adds, left, panel, ahead):
        pace = divide_up(ahead.length, panel.depth // 2)
        for column in range(0, PANEL, columns):
            tile = load_tile(sums.first + column, sums.stride) if adds else zero_tile()
            right = panel.first + column // LANES * panel.strip_stride + column % LANES * INTERLEAVED
            fetched = ahead.address + column // LANES * ahead.stride
            for depth in range(0, panel.depth, 2):
                for strip in range(strips):
                    prefetch(fetched + strip * ahead.stride)
                    if ELEMENT_BYTES == 4:  # Two depths of a strip are then two cache lines.
                        prefetch(fetched + pace // 2 + strip * ahead.stride)
                fetched += pace
                tile = add_two_depths(tile, left + depth, right + depth * LANES, panel.strip_stride)
            store_tile(sums.first + column, sums.stride, tile)

    return product


_product_1, _product_2, _product_3, _product_4, _product_5, _product_6 = map(_tile_product, range(1, TILE_ROWS + 1))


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
