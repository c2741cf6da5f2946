"""Packs bf16 weights into 12 bits. `backends/cpu/twelve_bits.py` describes the format."""

from llvmlite import ir
from numba import int64, types

from headrace.backends.cpu.kernels.language import BFLOAT16, I8, Kernel, constant, inlined, primitive
from headrace.backends.cpu.kernels.pointers import as_bytes, pointer_cast, stack_buffer
from headrace.backends.cpu.kernels.strips import transpose_into_strip
from headrace.backends.cpu.target import DEPTH_MULTIPLE, LANES, PANEL, STRIPS
from headrace.backends.cpu.twelve_bits import (
    CHUNK,
    CHUNK_BYTES,
    CHUNK_DEPTHS,
    CODES,
    HALF_CHUNK,
    STORED_ORDER,
    ChooseCodes,
    EncodePanels,
)

_BYTES = ir.VectorType(I8, HALF_CHUNK)
_BYTE_VALUES = 256
# Neighbouring weights are counted apart, or each count would wait for the one before it.
_counts = stack_buffer(types.int32, DEPTH_MULTIPLE * (_BYTE_VALUES + 1))
_row_offsets = stack_buffer(types.int64, PANEL)
_transposed = stack_buffer(BFLOAT16, DEPTH_MULTIPLE * PANEL)
_corrections = stack_buffer(types.uint8, CHUNK)
_as_bfloat16 = pointer_cast(BFLOAT16)


@inlined
def _row_offset(rows, panel, row):
    """Where a panel's row starts, in bytes."""
    rows_per_half = PANEL // rows.halves
    half = panel // rows.panels_per_matrix * rows.halves + row // rows_per_half
    index = (half * rows.panels_per_matrix + panel % rows.panels_per_matrix) * rows_per_half + row % rows_per_half
    return index * rows.depth * 2


@Kernel
def choose_codes(args: ChooseCodes, panel, thread):
    counts = _counts()
    stride = _BYTE_VALUES + 1
    for index in range(DEPTH_MULTIPLE * stride):
        counts[index] = 0
    for row in range(PANEL):
        high_bytes = as_bytes(args.rows.first) + _row_offset(args.rows, panel, row) + 1
        for first in range(0, args.rows.depth, DEPTH_MULTIPLE):
            for lane in range(DEPTH_MULTIPLE):
                counts[lane * stride + high_bytes[2 * (first + lane)]] += 1
    for lane in range(1, DEPTH_MULTIPLE):
        for value in range(_BYTE_VALUES):
            counts[value] += counts[lane * stride + value]

    outliers = PANEL * args.rows.depth
    for code in range(CODES):
        commonest = 0
        most = -1
        for value in range(_BYTE_VALUES):
            if counts[value] > most:
                commonest = value
                most = counts[value]
        args.tables[panel * CODES + code] = commonest
        outliers -= most
        counts[commonest] = -1
    args.outlier_counts[panel] = outliers


@Kernel
def encode_panels(args: EncodePanels, panel, thread):
    offsets = _row_offsets()
    for row in range(PANEL):
        offsets[row] = _row_offset(args.rows, panel, row)
    table = args.coding.tables + panel * CODES
    outlier = int64(args.coding.outlier_starts[panel])
    transposed = _transposed()
    corrections = _corrections()
    place = 0
    for depth in range(0, args.rows.depth, CHUNK_DEPTHS):
        if depth % DEPTH_MULTIPLE == 0:
            columns = _as_bfloat16(args.rows.first) + depth
            for strip in range(STRIPS):
                transpose_into_strip(transposed + strip * DEPTH_MULTIPLE * LANES, columns, offsets + strip * LANES)
        chunks = args.strips + (panel * args.rows.depth + depth) // CHUNK_DEPTHS * CHUNK_BYTES
        for strip in range(STRIPS):
            weights = transposed + (strip * DEPTH_MULTIPLE + depth % DEPTH_MULTIPLE) * LANES
            if _encode_chunk(chunks + strip * args.strip_stride, corrections, weights, table):
                for index in range(CHUNK):
                    if corrections[index]:
                        args.coding.outliers[outlier] = (place + index) << 8 | corrections[index]
                        outlier += 1
            place += CHUNK


@primitive(types.boolean)
def _encode_chunk(emit, chunk, corrections, weights, table):
    """Returns whether any of the 64 weights is an outlier. Such a weight gets the first code, and a correction."""
    entries = [emit.splat(emit.load(emit.at(table.ir, code, I8)), HALF_CHUNK) for code in range(CODES)]
    both_codes = _BYTES(None)
    all_corrections = _BYTES(None)
    for half in range(2):
        joined = emit.load(emit.at(weights.ir, 2 * half * HALF_CHUNK, ir.VectorType(I8, 2 * HALF_CHUNK)), align=2)
        low = emit.shuffle(joined, joined, [2 * place for place in STORED_ORDER])
        high = emit.shuffle(joined, joined, [2 * place + 1 for place in STORED_ORDER])
        codes = _BYTES(None)
        for code in range(1, CODES):
            matches = emit.sext(emit.icmp_unsigned("==", high, entries[code]), _BYTES)
            codes = emit.or_(codes, emit.and_(matches, constant(_BYTES, code)))
        has_first_code = emit.icmp_unsigned("==", codes, _BYTES(None))
        correction = emit.select(has_first_code, emit.xor(high, entries[0]), _BYTES(None))
        emit.store(low, emit.at(chunk.ir, half * HALF_CHUNK, _BYTES), align=1)
        emit.store(correction, emit.at(corrections.ir, half * HALF_CHUNK, _BYTES), align=1)
        both_codes = emit.or_(both_codes, emit.shl(codes, constant(_BYTES, 4 * half)))
        all_corrections = emit.or_(all_corrections, correction)
    emit.store(both_codes, emit.at(chunk.ir, CHUNK, _BYTES), align=1)
    as_integer = emit.bitcast(all_corrections, ir.IntType(8 * HALF_CHUNK))
    return emit.icmp_unsigned("!=", as_integer, as_integer.type(0))
