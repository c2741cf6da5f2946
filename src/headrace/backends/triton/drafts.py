"""Proposes, verifies and rolls back draft tokens. `ops.drafts` describes a drafting step."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.backends.triton.request_table import ADJUSTS, COUNTS, LAST_PAGES, PER_OUTPUT, REJECTED, STARTS
from headrace.messages import DROPPED
from headrace.ops.request_table import RequestTable

_DROPPED = tl.constexpr(DROPPED)


@triton.jit
def _rebase_entries(
    batch, settings, row_pages,
    ROW_STRIDE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    n = tl.load(batch)
    index = tl.arange(0, BLOCK)
    entry = batch + 1 + index
    live = index < n
    row = tl.load(entry, live, other=0).to(tl.int64) * ROW_STRIDE
    start = tl.load(entry + STARTS * n, live, other=0)
    start -= tl.load(settings + row + REJECTED, live, other=0)
    pages = row_pages + row
    count = tl.load(entry + COUNTS * n, live, other=1)
    last_page = tl.load(pages + (start + count - 1) // PAGE, live)
    tl.debug_barrier()
    tl.store(entry + STARTS * n, start, live)
    tl.store(entry + LAST_PAGES * n, last_page, live)


@triton.jit
def _propose_ngrams(
    batch, row_tokens, tokens,
    ROW_STRIDE: tl.constexpr, WIDTH: tl.constexpr, LONGEST: tl.constexpr,
    LANES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each sequence."""
    wait_for_inputs(PDL)
    n = tl.load(batch)
    entry = tl.program_id(0) * WIDTH
    if entry < n:
        known = row_tokens + tl.load(batch + 1 + entry).to(tl.int64) * ROW_STRIDE
        last = tl.load(batch + 1 + STARTS * n + entry)
        # One integer ranks a match: its length in the high word, and the position after it in the low word.
        ranks = tl.zeros((BLOCK,), tl.int64)
        for first in range(0, last, BLOCK):
            end = first + tl.arange(0, BLOCK)
            matching = end < last
            length = tl.zeros((BLOCK,), tl.int64)
            for back in tl.static_range(LONGEST):
                earlier = tl.load(known + end - back, (end >= back) & (end < last), other=-1)
                matching &= earlier == tl.load(known + last - back, last >= back, other=-2)
                length += matching.to(tl.int64)
            ranks = tl.maximum(ranks, tl.where(end < last, (length << 32) + end + 1, 0))
        following = (tl.max(ranks) & 0x7FFFFFFF).to(tl.int32)
        draft = tl.arange(0, LANES)
        drafts = tl.load(known + following + draft % (last + 1 - following))
        tl.store(tokens + entry + 1 + draft, drafts, draft < WIDTH - 1)


@triton.jit
def _accept_drafts(
    batch, settings, all_seen, inputs, sampled,
    ROW_STRIDE: tl.constexpr, SEEN_STRIDE: tl.constexpr, WIDTH: tl.constexpr,
    LANES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each sequence, with a lane for each of its entries."""
    wait_for_inputs(PDL)
    entry = tl.program_id(0) * WIDTH
    lane = tl.arange(0, LANES)
    if entry < tl.load(batch):
        row = tl.load(batch + 1 + entry).to(tl.int64)
        drawn = tl.load(sampled + entry + lane, lane < WIDTH, other=0)
        has_draft = lane < WIDTH - 1
        is_right = has_draft & (drawn == tl.load(inputs + entry + 1 + lane, has_draft))
        kept = 1 + tl.min(tl.where(is_right, WIDTH, lane))
        ints = settings + row * ROW_STRIDE
        dropped = (lane >= kept) & (lane < WIDTH)
        counted = dropped & (tl.load(ints + ADJUSTS) != 0)
        tl.atomic_add(all_seen + row * SEEN_STRIDE + tl.maximum(drawn, 0), -PER_OUTPUT, counted, sem="relaxed")
        tl.atomic_add(ints + REJECTED, WIDTH - kept, sem="relaxed")
        tl.debug_barrier()  # Every thread has read what is overwritten.
        tl.store(sampled + entry + lane, _DROPPED, dropped)


def rebase_entries(rows: RequestTable, batch: Tensor) -> None:
    launch(
        _rebase_entries,
        (1,),
        batch=batch,
        settings=rows.settings,
        row_pages=rows.pages,
        ROW_STRIDE=rows.pages.stride(0),
        PAGE=rows.page_size,
        BLOCK=padded(len(rows.pages)),
    )


def propose_ngrams(rows: RequestTable, batch: Tensor, width: int, longest: int, tokens: Tensor) -> None:
    launch(
        _propose_ngrams,
        (len(tokens) // width,),
        batch=batch,
        row_tokens=rows.tokens,
        tokens=tokens,
        ROW_STRIDE=rows.tokens.stride(0),
        WIDTH=width,
        LONGEST=longest,
        LANES=padded(width),
        BLOCK=4096,
        num_warps=16,
    )


def accept_drafts(rows: RequestTable, batch: Tensor, width: int, inputs: Tensor, sampled: Tensor) -> None:
    launch(
        _accept_drafts,
        (len(inputs) // width,),
        batch=batch,
        settings=rows.settings,
        all_seen=rows.seen,
        inputs=inputs,
        sampled=sampled,
        ROW_STRIDE=rows.settings.stride(0),
        SEEN_STRIDE=rows.seen.stride(0),
        WIDTH=width,
        LANES=padded(width, least=32),
        num_warps=1,
    )
