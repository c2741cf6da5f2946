"""Reads a weight matrix's panels, a block of depths at a time, whether they are plain or in 12 bits."""

from headrace.backends.cpu.kernels.codes import decode_chunk, load_table
from headrace.backends.cpu.kernels.language import ELEMENT, ELEMENT_BYTES, inlined
from headrace.backends.cpu.kernels.pointers import address_of, as_bytes, as_elements, prefetch, present, stack_buffer
from headrace.backends.cpu.kernels.tiles import Panel, Streams
from headrace.backends.cpu.target import DEPTH_MULTIPLE, LANES, MAX_DEPTH, PANEL, STRIPS
from headrace.backends.cpu.twelve_bits import CHUNK, CHUNK_BYTES, CODES, PIECE

block_buffer = stack_buffer(ELEMENT, MAX_DEPTH * PANEL)
_CODED_DEPTH_BYTES = LANES * CHUNK_BYTES // CHUNK


@inlined
def first_outlier(weights, panel):
    return weights.coding.outlier_starts[panel] + 0 if present(weights.coding.tables) else 0


@inlined
def open_block(weights, panel, first, depth, outlier, buffer, fetches):
    """Returns a block in the model's dtype, the memory to fetch while it is used, and the panel's next outlier.

    12-bit weights are restored into `buffer`, so products see the very same values in the same order. With `fetches`,
    half of the next block is fetched meanwhile.
    """
    depth_bytes = _CODED_DEPTH_BYTES if present(weights.coding.tables) else LANES * ELEMENT_BYTES
    stored = weights.strips + (panel * weights.depth + first) * depth_bytes
    size = depth * depth_bytes
    # The next block follows in each strip, even when it is the next panel's.
    next_block = address_of(stored + size)
    if not present(weights.coding.tables):
        block = Panel(as_elements(stored), weights.strip_stride // ELEMENT_BYTES, depth)
        return block, Streams(next_block, weights.strip_stride, size), outlier

    block = Panel(buffer, depth * LANES, depth)
    pace = CHUNK_BYTES if fetches else 0
    _decode(block, stored, weights.strip_stride, weights.coding.tables + panel * CODES, next_block, pace)
    fetched = size // 2 if fetches else 0
    ahead = Streams(next_block + fetched, weights.strip_stride, size - fetched)
    return block, ahead, _correct(block, first, weights.coding, panel, outlier)


@inlined
def _decode(block, stored, strip_stride, table_address, ahead, pace):
    table = load_table(table_address)
    for piece in range(block.depth // DEPTH_MULTIPLE):
        for strip in range(STRIPS):
            prefetch(ahead + strip * strip_stride)
            prefetch(ahead + strip * strip_stride + pace // 2)
            for chunk in range(PIECE // CHUNK):
                decoded = block.first + strip * block.strip_stride + piece * PIECE + chunk * CHUNK
                decode_chunk(decoded, stored + strip * strip_stride + chunk * CHUNK_BYTES, table)
        stored += PIECE // CHUNK * CHUNK_BYTES
        ahead += pace


@inlined
def _correct(block, first, coding, panel, outlier):
    """Gives the block's outliers their true high bytes, and returns the first outlier after them."""
    while outlier < coding.outlier_starts[panel + 1]:
        place = (coding.outliers[outlier] >> 8) - first * PANEL
        if place >= block.depth * PANEL:
            break
        piece = place // PIECE
        weight = block.first + piece % STRIPS * block.strip_stride + piece // STRIPS * PIECE + place % PIECE
        as_bytes(weight)[1] = coding.outliers[outlier] & 0xFF
        outlier += 1
    return outlier
