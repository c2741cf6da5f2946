"""Reads one panel of a weight matrix, plain or in 12 bits: multiplies by it, or takes one of its rows."""

from numba import int64, types

from headrace.backends.cpu.kernels.coded_tiles import (
    CodedPanel,
    load_table,
    multiply_coded,
    restore_chunk,
)
from headrace.backends.cpu.kernels.language import ELEMENT, ELEMENT_BYTES, TARGET, inlined
from headrace.backends.cpu.kernels.pointers import address_of, as_elements, clear, present, stack_buffer
from headrace.backends.cpu.kernels.strips import strip_offset
from headrace.backends.cpu.kernels.tiles import TILE_ROWS, Panel, Streams, left_offset, multiply
from headrace.backends.cpu.target import LANES, MAX_DEPTH, PANEL
from headrace.backends.cpu.twelve_bits import CHUNK, CHUNK_BYTES, CHUNK_DEPTHS, CODES

_MAY_BE_CODED = TARGET.reads_twelve_bits  # Elsewhere that code is not compiled.
# Few rows are bound by memory, which is fastest when it is asked only a little ahead. These are their blocks' depths.
_SHORT_BLOCK = 32
_SHORT_CODED_BLOCK = 64
_restored = stack_buffer(ELEMENT, CHUNK)
_corrections = stack_buffer(types.uint8, MAX_DEPTH * PANEL)


@inlined
def multiply_panel(sums, left, left_rows, first_row, rows, weights, panel):
    """sums[rows, 64] = left[first_row : first_row + rows] @ panel. `left` is as `left_offset` says."""
    if _MAY_BE_CODED and present(weights.coding.tables):
        _multiply_coded_panel(sums, left, left_rows, first_row, rows, weights, panel)
        return
    block_depth = _SHORT_BLOCK if rows <= TILE_ROWS else MAX_DEPTH
    for first in range(0, weights.depth, block_depth):
        depth = min(block_depth, weights.depth - first)
        block = Panel(_plain_strip(weights, panel) + first * LANES, weights.strip_stride // ELEMENT_BYTES, depth)
        # The next block follows in each strip, even when it is the next panel's.
        size = depth * LANES * ELEMENT_BYTES
        ahead = Streams(address_of(block.first + block_depth * LANES), weights.strip_stride, size)
        multiply(sums, first > 0, left + left_offset(left_rows, first_row, first), rows, block, ahead)


@inlined
def _multiply_coded_panel(sums, left, left_rows, first_row, rows, weights, panel):
    block_depth = _SHORT_CODED_BLOCK if rows <= TILE_ROWS else MAX_DEPTH
    corrections = _corrections()
    clear(corrections, block_depth * PANEL)
    outlier = int64(weights.coding.outlier_starts[panel])
    for first in range(0, weights.depth, block_depth):
        depth = min(block_depth, weights.depth - first)
        coded = _coded_block(weights, panel, first, depth, corrections)
        next_block = address_of(coded.first) + block_depth // CHUNK_DEPTHS * CHUNK_BYTES
        ahead = Streams(next_block, weights.strip_stride, depth // CHUNK_DEPTHS * CHUNK_BYTES)
        inputs = left + left_offset(left_rows, first_row, first)
        _toggle_outliers(corrections, weights.coding, panel, outlier, first, depth)
        multiply_coded(sums, first > 0, inputs, rows, coded, ahead)
        outlier = _toggle_outliers(corrections, weights.coding, panel, outlier, first, depth)


@inlined
def copy_row(out, width, weights, row):
    if _MAY_BE_CODED and present(weights.coding.tables):
        _copy_coded_row(out, width, weights, row)
        return
    strip = _plain_strip(weights, row // PANEL) + row % PANEL // LANES * weights.strip_stride // ELEMENT_BYTES
    for column in range(width):
        out[column] = strip[strip_offset(column, row % LANES)]


@inlined
def _copy_coded_row(out, width, weights, row):
    panel = row // PANEL
    strip = row % PANEL // LANES
    corrections = _corrections()
    clear(corrections, CHUNK_DEPTHS * PANEL)
    restored = _restored()
    outlier = int64(weights.coding.outlier_starts[panel])
    for first in range(0, width, CHUNK_DEPTHS):
        coded = _coded_block(weights, panel, first, CHUNK_DEPTHS, corrections)
        _toggle_outliers(corrections, weights.coding, panel, outlier, first, CHUNK_DEPTHS)
        restore_chunk(
            restored, coded.first + strip * coded.strip_stride, load_table(coded.table), corrections + strip * CHUNK
        )
        outlier = _toggle_outliers(corrections, weights.coding, panel, outlier, first, CHUNK_DEPTHS)
        for column in range(min(CHUNK_DEPTHS, width - first)):
            out[first + column] = restored[strip_offset(column, row % LANES)]


@inlined
def _plain_strip(weights, panel):
    return as_elements(weights.strips) + panel * weights.depth * LANES


@inlined
def _coded_block(weights, panel, first, depth, corrections):
    chunks = weights.strips + (panel * weights.depth + first) // CHUNK_DEPTHS * CHUNK_BYTES
    return CodedPanel(chunks, weights.strip_stride, depth, weights.coding.tables + panel * CODES, corrections)


@inlined
def _toggle_outliers(corrections, coding, panel, outlier, first, depth):
    """Enters a block's outliers, or takes them out again. Returns the first outlier after them."""
    while outlier < coding.outlier_starts[panel + 1]:
        place = (coding.outliers[outlier] >> 8) - first * PANEL
        if place >= depth * PANEL:
            break
        corrections[place] ^= coding.outliers[outlier] & 0xFF
        outlier += 1
    return outlier
