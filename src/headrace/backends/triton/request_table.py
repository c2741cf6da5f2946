"""The layout of the request table and of a step's batch. A kernel can read only globals that are constexpr."""

import triton.language as tl

from headrace.ops import request_table as layout

# The words of a row's settings.
TOP_K = tl.constexpr(layout.TOP_K)
SEED_LOW = tl.constexpr(layout.SEED_LOW)
SEED_HIGH = tl.constexpr(layout.SEED_HIGH)
JOIN_LENGTH = tl.constexpr(layout.JOIN_LENGTH)
MIN_LENGTH = tl.constexpr(layout.MIN_LENGTH)
ADJUSTS = tl.constexpr(layout.ADJUSTS)
MASKED = tl.constexpr(layout.MASKED)
TEMPERATURE = tl.constexpr(layout.TEMPERATURE)
TOP_P = tl.constexpr(layout.TOP_P)
LOG_MIN_P = tl.constexpr(layout.LOG_MIN_P)
REPETITION = tl.constexpr(layout.REPETITION)
FREQUENCY = tl.constexpr(layout.FREQUENCY)
PRESENCE = tl.constexpr(layout.PRESENCE)
REJECTED = tl.constexpr(layout.REJECTED)

# A token's entry in `seen`.
IS_STOP = tl.constexpr(layout.IS_STOP)
PER_OUTPUT = tl.constexpr(layout.PER_OUTPUT)

# A batch is its size n, then n words of each field: entry i's start is at `batch + 1 + i + STARTS * n`.
# Its rows come first.
STARTS = tl.constexpr(1)
COUNTS = tl.constexpr(2)
LAST_PAGES = tl.constexpr(3)
