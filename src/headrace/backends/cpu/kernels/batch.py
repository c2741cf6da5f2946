"""Reads the batch buffer: a count n, and then n each of rows, starts, counts and last pages."""

from typing import Any, NamedTuple

from numba import int64

from headrace.backends.cpu.kernels.language import inlined


class Batch(NamedTuple):
    entries: int
    rows: Any
    starts: Any
    counts: Any
    last_pages: Any


@inlined
def read_batch(buffer):
    entries = int64(buffer[0])
    rows = buffer + 1
    return Batch(entries, rows, rows + entries, rows + 2 * entries, rows + 3 * entries)
