"""The one matrix product, which projections and attention share, and the layout of its right side.

The right side is a panel: 64 output columns, stored one input column (one `depth`) after another. In bf16, two
depths are interleaved. A tile of sums stays in registers while the panel streams past. Each sum takes its terms in
order of depth, so its value does not depend on the tile's shape or on the other rows.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace.backends.cpu.kernels.language import (
    BFLOAT16,
    ELEMENT_TYPES,
    F32,
    I32,
    I64,
    TARGET,
    Vector,
    called,
    constant,
    inlined,
    primitive,
    size_of,
)
from headrace.backends.cpu.kernels.pointers import LINE_BYTES, address_of, element_bytes, prefetch
from headrace.backends.cpu.kernels.vectors import BFloatType, emit_fma, stored_type, widen
from headrace.backends.cpu.target import LANES, PANEL

ELEMENT = ELEMENT_TYPES[TARGET.dtype]
OPERAND = ELEMENT_TYPES[TARGET.operand_dtype]
INTERLEAVED = 2 if ELEMENT is BFLOAT16 else 1  # depths that are stored side by side
TILE_ROWS = 6

_REGISTER_LANES = TARGET.isa.register_lanes
_SPARE_REGISTERS = 2  # for the operand that passes through, and for widening it
_REGISTER = ir.VectorType(F32, _REGISTER_LANES)
_REGISTER_WORDS = ir.VectorType(I32, _REGISTER_LANES)


@inlined
def panel_offset(depth, column):
    """Where an element lies in a panel."""
    return (depth - depth % INTERLEAVED) * PANEL + column * INTERLEAVED + depth % INTERLEAVED


def _load_right(emit, panel, register, depth):
    """One register of the panel's next two depths: the fp32 values of `depth`, or both as bf16 pairs."""
    element = panel.type.dtype
    column = register * _REGISTER_LANES
    if element is not BFLOAT16:
        stored = stored_type(emit, panel, _REGISTER_LANES)
        source = emit.at(panel.ir, (depth * PANEL + column) * size_of(element), stored)
        return widen(emit, emit.load(source, align=size_of(element)), element)
    pairs = emit.load(emit.at(panel.ir, 4 * column, _REGISTER_WORDS), align=4)
    if TARGET.multiplies_bf16:
        return pairs
    if depth == 0:
        return emit.bitcast(emit.shl(pairs, constant(_REGISTER_WORDS, 16)), _REGISTER)
    return emit.bitcast(emit.and_(pairs, constant(_REGISTER_WORDS, -(1 << 16))), _REGISTER)


def _load_left(emit, left, stride, row, depth):
    """One fp32 value of the left side, or one bf16 pair, in every lane."""
    offset = emit.add(emit.mul(stride.ir, I64(row * size_of(OPERAND))), I64(4 * depth))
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
    prefetches = max(columns // LANES, 1)  # A line holds 16 columns of two 16-bit depths.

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
    def add_two_depths(emit, tile, left, stride, panel):
        totals = dict(zip(cells, cgutils.unpack_tuple(emit.builder, tile.ir)))
        # The shorter side is loaded first and stays in registers, while the longer one passes through one.
        order = cells if registers <= rows else sorted(cells, key=lambda cell: cell[::-1])
        for depth in range(1 if TARGET.multiplies_bf16 else 2):
            lefts, rights = {}, {}
            for row, register in order:
                if register not in rights:
                    rights[register] = _load_right(emit, panel, register, depth)
                if row not in lefts:
                    lefts[row] = _load_left(emit, left, stride, row, depth)
                totals[row, register] = _accumulate(emit, totals[row, register], lefts[row], rights[register])
            _keep_order(emit)
        return emit.context.make_tuple(emit.builder, tile_type, [totals[cell] for cell in cells])

    @inlined
    def product(sums, sums_stride, adds, left, left_stride, panel, depth, ahead, pace):
        next_left = address_of(left + rows * left_stride)
        for column in range(0, PANEL, columns):
            tile = load_tile(sums + column, sums_stride) if adds else zero_tile()
            right = panel + column * INTERLEAVED
            for at in range(0, depth, 2):
                for _ in range(prefetches):
                    prefetch(ahead)
                    ahead += pace
                if rows == TILE_ROWS:
                    prefetch(next_left + at * rows * element_bytes(left))
                tile = add_two_depths(tile, left + at, left_stride, right + at * PANEL)
            store_tile(sums + column, sums_stride, tile)
        return ahead

    return product


_product_1, _product_2, _product_3, _product_4, _product_5, _product_6 = map(_tile_product, range(1, TILE_ROWS + 1))


@called
def multiply(sums, sums_stride, adds, left, left_stride, rows, panel, depth, ahead, ahead_bytes):
    """sums[rows, 64] = left[rows, depth] @ panel[depth, 64], added to what is there if `adds`. `depth` is even.

    Meanwhile it fetches `ahead_bytes` from the address `ahead` at an even pace, so that memory is never idle.
    """
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    prefetches = tiles * (depth // 2) * (PANEL // LANES)
    pace = min((ahead_bytes + prefetches - 1) // prefetches, LINE_BYTES)
    for remaining in range(tiles, 0, -1):
        height = TILE_ROWS if rows > (TILE_ROWS - 1) * remaining else (rows + remaining - 1) // remaining
        arguments = (sums, sums_stride, adds, left, left_stride, panel, depth, ahead, pace)
        if height == 6:
            ahead = _product_6(*arguments)
        elif height == 5:
            ahead = _product_5(*arguments)
        elif height == 4:
            ahead = _product_4(*arguments)
        elif height == 3:
            ahead = _product_3(*arguments)
        elif height == 2:
            ahead = _product_2(*arguments)
        else:
            ahead = _product_1(*arguments)
        sums += height * sums_stride
        left += height * left_stride
        rows -= height


TRANSPOSED_DEPTHS = 4 * INTERLEAVED


@primitive(types.void)
def transpose_into_panel(emit, panel, source, offsets):
    """Fills `TRANSPOSED_DEPTHS` depths of 16 columns, from the 16 rows that start at `source + offsets[i]`.

    The panel is bf16 if the rows are, and otherwise fp32. Either way a row gives four 32-bit words.
    """
    element = source.type.dtype

    def words_of(row):
        start = emit.gep(source.ir, [emit.load(emit.gep(offsets.ir, [I64(row)]))])
        stored = emit.load(emit.at(start, 0, stored_type(emit, source, TRANSPOSED_DEPTHS)), align=size_of(element))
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
                destination = emit.at(panel.ir, 4 * ((2 * half + index) * PANEL + first), _REGISTER)
                emit.store(mixed(upper, lower, pairs), destination, align=4)
