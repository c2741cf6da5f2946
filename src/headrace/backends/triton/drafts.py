import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.messages import DROPPED
from headrace.ops import request_table as layout
from headrace.ops.request_table import RequestTable

REJECTED, ADJUSTS, PER_OUTPUT = map(tl.constexpr, (layout.REJECTED, layout.ADJUSTS, layout.PER_OUTPUT))
DROPPED_TOKEN = tl.constexpr(DROPPED)


@triton.jit
def _rebase_entries(
    batch, settings, row_pages, ROW_STRIDE: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):  # fmt: skip
    wait_for_inputs(PDL)
    n, index = tl.load(batch), tl.arange(0, BLOCK)
    entry, live = batch + 1 + index, index < n
    row = tl.load(entry, live, other=0).to(tl.int64) * ROW_STRIDE
    start = tl.load(entry + n, live, other=0) - tl.load(settings + row + REJECTED, live, other=0)
    last_page = tl.load(row_pages + row + (start + tl.load(entry + 2 * n, live, other=1) - 1) // PAGE, live)
    tl.debug_barrier()
    tl.store(entry + n, start, live)
    tl.store(entry + 3 * n, last_page, live)


@triton.jit
def _propose_ngrams(
    batch, row_tokens, tokens,
    ROW_STRIDE: tl.constexpr, WIDTH: tl.constexpr, LONGEST: tl.constexpr, LANES: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    n, entry = tl.load(batch), tl.program_id(0) * WIDTH
    if entry < n:
        known = row_tokens + tl.load(batch + 1 + entry).to(tl.int64) * ROW_STRIDE
        last, ranks = tl.load(batch + 1 + n + entry), tl.zeros((BLOCK,), tl.int64)
        for first in range(0, last, BLOCK):
            end = first + tl.arange(0, BLOCK)
            matching, length = end < last, tl.zeros((BLOCK,), tl.int64)
            for back in tl.static_range(LONGEST):
                earlier = tl.load(known + end - back, (end >= back) & (end < last), other=-1)
                matching &= earlier == tl.load(known + last - back, last >= back, other=-2)
                length += matching.to(tl.int64)
            ranks = tl.maximum(ranks, tl.where(end < last, (length << 32) + end + 1, 0))
        following, draft = (tl.max(ranks) & 0x7FFFFFFF).to(tl.int32), tl.arange(0, LANES)
        drafts = tl.load(known + following + draft % (last + 1 - following))
        tl.store(tokens + entry + 1 + draft, drafts, draft < WIDTH - 1)


@triton.jit
def _accept_drafts(
    batch, settings, all_seen, inputs, sampled,
    ROW_STRIDE: tl.constexpr, SEEN_STRIDE: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    entry, lane = tl.program_id(0) * WIDTH, tl.arange(0, LANES)
    if entry < tl.load(batch):
        row, drawn = tl.load(batch + 1 + entry).to(tl.int64), tl.load(sampled + entry + lane, lane < WIDTH, other=0)
        right = (lane < WIDTH - 1) & (drawn == tl.load(inputs + entry + 1 + lane, lane < WIDTH - 1))
        kept, ints = 1 + tl.min(tl.where(right, WIDTH, lane)), settings + row * ROW_STRIDE
        dropped = (lane >= kept) & (lane < WIDTH)
        counted = dropped & (tl.load(ints + ADJUSTS) != 0)
        tl.atomic_add(all_seen + row * SEEN_STRIDE + tl.maximum(drawn, 0), -PER_OUTPUT, counted, sem="relaxed")
        tl.atomic_add(ints + REJECTED, WIDTH - kept, sem="relaxed")
        tl.store(sampled + entry + lane, DROPPED_TOKEN, dropped)


def rebase_entries(rows: RequestTable, batch: Tensor) -> None:
    sizes = {"ROW_STRIDE": rows.pages.stride(0), "PAGE": rows.page_size, "BLOCK": padded(len(rows.pages))}
    launch(_rebase_entries, (1,), batch, rows.settings, rows.pages, **sizes)


def propose_ngrams(rows: RequestTable, batch: Tensor, width: int, longest: int, tokens: Tensor) -> None:
    launch(
        _propose_ngrams, (len(tokens) // width,), batch, rows.tokens, tokens,
        ROW_STRIDE=rows.tokens.stride(0), WIDTH=width, LONGEST=longest, LANES=padded(width), BLOCK=4096, num_warps=16,
    )  # fmt: skip


def accept_drafts(rows: RequestTable, batch: Tensor, width: int, inputs: Tensor, sampled: Tensor) -> None:
    launch(
        _accept_drafts, (len(inputs) // width,), batch, rows.settings, rows.seen, inputs, sampled,
        ROW_STRIDE=rows.settings.stride(0), SEEN_STRIDE=rows.seen.stride(0), WIDTH=width, LANES=padded(width, 32),
        num_warps=1,
    )  # fmt: skip
