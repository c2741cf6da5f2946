import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.copies import upload
from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.errors import UserError


@triton.jit
def _transpose_blocks(
    first_cache, cache_offsets, blocks,
    SOURCES: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a few columns of every row of one block, so it has read all that it overwrites."""
    GROUP: tl.constexpr = HEADS // SOURCES
    SLICES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    wait_for_inputs(PDL)
    block = tl.load(blocks + tl.program_id(0) // SLICES).to(tl.int64)
    start = (
        first_cache
        + tl.multiple_of(tl.load(cache_offsets + tl.program_id(1)), ALIGNMENT)
        + block * (TOKENS * HEADS * WIDTH)
    )
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(0) % SLICES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token, head, live = row // HEADS, row % HEADS, (row < TOKENS * HEADS) & (column < WIDTH)
    values = tl.load(start + ((head // GROUP * TOKENS + token) * GROUP + head % GROUP) * WIDTH + column, live)
    tl.debug_barrier()
    tl.store(start + row * WIDTH + column, values, live)


def transpose_kv_cache_by_block(k_caches: list[Tensor], v_caches: list[Tensor], blocks: Tensor, sources: int) -> None:
    caches, first = [*k_caches, *v_caches], k_caches[0]
    if any(cache.shape != first.shape or cache.dtype != first.dtype or not cache.is_contiguous() for cache in caches):
        raise UserError("the caches must be contiguous, and of one shape and dtype")
    if not len(blocks):
        return
    _, tokens, heads, width = first.shape
    offsets = [(cache.data_ptr() - first.data_ptr()) // first.itemsize for cache in caches]
    table = upload(torch.tensor(offsets), first.device)
    rows = padded(tokens * heads)
    columns = min(padded(width), max(2**16 // first.itemsize // rows, 16))
    launch(
        _transpose_blocks, (len(blocks) * cdiv(width, columns), len(caches)), first, table, blocks,
        SOURCES=sources, TOKENS=tokens, HEADS=heads, WIDTH=width, ALIGNMENT=math.gcd(16, *offsets),
        ROWS=rows, COLUMNS=columns, num_warps=8,
    )  # fmt: skip
