"""Lays out rows as the strips of a panel, which is how a product takes its right side."""

from llvmlite import ir
from numba import types

from headrace.backends.cpu.kernels.language import BFLOAT16, ELEMENT, F32, I64, TARGET, inlined, primitive, size_of
from headrace.backends.cpu.kernels.vectors import load_stored, stored_type, widen
from headrace.backends.cpu.target import LANES

INTERLEAVED = 2 if ELEMENT is BFLOAT16 else 1  # depths that are stored side by side
_REGISTER_LANES = TARGET.isa.register_lanes
_REGISTER = ir.VectorType(F32, _REGISTER_LANES)


@inlined
def strip_offset(depth, column):
    """Where an element lies in a strip."""
    return (depth - depth % INTERLEAVED) * LANES + column * INTERLEAVED + depth % INTERLEAVED


@primitive(types.void)
def copy_into_strip(emit, strip, first, second, count=None):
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
