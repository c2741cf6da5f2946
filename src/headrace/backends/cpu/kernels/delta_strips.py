"""The delta rule on one strip of a matrix: 16 value columns, which depend on no others.

Even and odd rows have sums of their own, so that no addition waits for the one before it. `recall` and `advance` take
their terms in the same order, so a token's result does not depend on which of them read for it. Each also fetches half
a strip's worth of memory from the address `upcoming`.
"""

from typing import Any, NamedTuple

from headrace.backends.cpu.kernels.language import inlined
from headrace.backends.cpu.kernels.pointers import LINE_BYTES, prefetch
from headrace.backends.cpu.kernels.vectors import fma, full, load, store


class Strip(NamedTuple):
    first: Any
    stride: int
    rows: int  # even


class Update(NamedTuple):
    """A token's change: the strip decays, and gains the outer product of the key and the delta."""

    decay: float
    key: Any
    delta: Any


@inlined
def recall(strip, key, upcoming):
    """What the strip holds for a key."""
    even = full(0.0)
    odd = full(0.0)
    for pair in range(strip.rows // 2):
        row = 2 * pair
        prefetch(upcoming + pair * LINE_BYTES)
        even = fma(key[row], load(strip.first + row * strip.stride), even)
        odd = fma(key[row + 1], load(strip.first + (row + 1) * strip.stride), odd)
    return even + odd


@inlined
def advance(before, after, update, query, next_key, upcoming):
    """Writes the updated strip, and in the same pass reads what it holds for the query and for the next key."""
    even_out = full(0.0)
    odd_out = full(0.0)
    even_recalled = full(0.0)
    odd_recalled = full(0.0)
    for pair in range(before.rows // 2):
        row = 2 * pair
        prefetch(upcoming + pair * LINE_BYTES)
        even = _update_row(before, after, update, row)
        even_out = fma(query[row], even, even_out)
        even_recalled = fma(next_key[row], even, even_recalled)
        odd = _update_row(before, after, update, row + 1)
        odd_out = fma(query[row + 1], odd, odd_out)
        odd_recalled = fma(next_key[row + 1], odd, odd_recalled)
    return even_out + odd_out, even_recalled + odd_recalled


@inlined
def _update_row(before, after, update, row):
    values = fma(update.key[row], update.delta, load(before.first + row * before.stride) * update.decay)
    store(after.first + row * after.stride, values)
    return values
