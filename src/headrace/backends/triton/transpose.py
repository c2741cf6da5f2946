"""Reorders the blocks of token-major caches in place, all in one launch."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.copies import upload
from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.errors import UserError

_PROGRAM_BYTES = 2**16  # that a program holds in registers


@triton.jit
def _transpose_blocks(
    first_cache, cache_offsets, blocks,
    SOURCES: tl.constexpr, TOKENS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a few columns of every row of one block, so it has read all that it overwrites."""
    SOURCE_HEADS: tl.constexpr = HEADS // SOURCES
    SLICES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    wait_for_inputs(PDL)
    block = tl.load(blocks + tl.program_id(0) // SLICES).to(tl.int64)
    cache = first_cache + tl.multiple_of(tl.load(cache_offsets + tl.program_id(1)), ALIGNMENT)
    start = cache + block * (TOKENS * HEADS * WIDTH)
    row = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % SLICES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    token = row // HEADS
    head = row % HEADS
    live = (row < TOKENS * HEADS) & (column < WIDTH)
    old_row = (head // SOURCE_HEADS * TOKENS + token) * SOURCE_HEADS + head % SOURCE_HEADS
    values = tl.load(start + old_row * WIDTH + column, live)
    tl.debug_barrier()
    tl.store(start + row * WIDTH + column, values, live)


def transpose_kv_cache_by_block(k_caches: list[Tensor], v_caches: list[Tensor], blocks: Tensor, sources: int) -> None:
    caches = [*k_caches, *v_caches]
    first = caches[0]
    for cache in caches:
        if cache.shape != first.shape or cache.dtype != first.dtype or not cache.is_contiguous():
            raise UserError("the caches must be contiguous, and of one shape and dtype")
    if not len(blocks):
        return
    _, tokens, heads, width = first.shape
    offsets = [(cache.data_ptr() - first.data_ptr()) // first.itemsize for cache in caches]
    rows = padded(tokens * heads)
    columns = min(padded(width), max(_PROGRAM_BYTES // first.itemsize // rows, 16))
    launch(
        _transpose_blocks,
        (len(blocks) * cdiv(width, columns), len(caches)),
        first_cache=first,
        cache_offsets=upload(torch.tensor(offsets), first.device),
        blocks=blocks,
        SOURCES=sources,
        TOKENS=tokens,
        HEADS=heads,
        WIDTH=width,
        ALIGNMENT=math.gcd(16, *offsets),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8,
    )
