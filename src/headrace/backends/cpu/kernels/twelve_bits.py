"""Packs bf16 weights into 12 bits. `backends/cpu/twelve_bits.py` describes the format."""

from numba import types

from headrace.backends.cpu.kernels.codes import encode_chunk, load_table
from headrace.backends.cpu.kernels.language import BFLOAT16, Kernel, inlined
from headrace.backends.cpu.kernels.pointers import as_bytes, pointer_cast, stack_buffer
from headrace.backends.cpu.kernels.tiles import transpose_into_strip
from headrace.backends.cpu.target import DEPTH_MULTIPLE, LANES, PANEL, STRIPS
from headrace.backends.cpu.twelve_bits import CHUNK, CHUNK_BYTES, CODES, PIECE, ChooseCodes, EncodePanels

_BYTE_VALUES = 256
# Neighbouring weights are counted apart, or each count would wait for the one before it.
_counts = stack_buffer(types.int32, DEPTH_MULTIPLE * (_BYTE_VALUES + 1))
_row_offsets = stack_buffer(types.int64, PANEL)
_piece = stack_buffer(BFLOAT16, PIECE)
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
    table = load_table(args.coding.tables + panel * CODES)
    outlier = args.coding.outlier_starts[panel] + 0
    piece = _piece()
    place = 0
    for depth in range(0, args.rows.depth, DEPTH_MULTIPLE):
        chunks = args.strips + (panel * args.rows.depth + depth) * LANES // CHUNK * CHUNK_BYTES
        for strip in range(STRIPS):
            transpose_into_strip(piece, _as_bfloat16(args.rows.first) + depth, offsets + strip * LANES)
            for chunk in range(PIECE // CHUNK):
                weights = piece + chunk * CHUNK
                missed = encode_chunk(chunks + strip * args.strip_stride + chunk * CHUNK_BYTES, weights, table)
                if missed:
                    for index in range(CHUNK):
                        if missed >> index & 1:
                            args.coding.outliers[outlier] = (place + index) << 8 | as_bytes(weights + index)[1]
                            outlier += 1
                place += CHUNK
