"""Builds a step's attention metadata on the device, from the request table."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.backends.triton.request_table import COUNTS, LAST_PAGES, STARTS
from headrace.messages import Plan
from headrace.ops.request_table import RequestTable
from headrace.ops.step import Step, StepShape


@triton.jit(do_not_specialize=["num_requests", "num_tokens"])
def _build_step(
    batch, row_pages, row_tokens,
    tokens, positions, slots, query_starts, last_tokens, lengths, page_table,
    num_requests, num_tokens,
    ROW_STRIDE: tl.constexpr, MAX_PAGES: tl.constexpr, PAGE: tl.constexpr, MAX_REQUESTS: tl.constexpr,
    WINDOWED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each request, and one more for the padding tokens."""
    wait_for_inputs(PDL)
    request = tl.program_id(0)
    n = tl.load(batch)
    lane = tl.arange(0, BLOCK)
    others = tl.arange(0, MAX_REQUESTS)
    earlier_counts = tl.load(batch + 1 + COUNTS * n + others, others < tl.minimum(request, n), other=0)
    first_token = tl.sum(earlier_counts)
    tl.store(query_starts + request, first_token)

    if request == num_requests:
        for offset in range(first_token, num_tokens, BLOCK):
            at = offset + lane
            tl.store(tokens + at, 0, at < num_tokens)
            tl.store(positions + at, 0, at < num_tokens)
            tl.store(slots + at, -1, at < num_tokens)
    elif request >= n:  # a padding request
        tl.store(lengths + request, 0)
        tl.store(last_tokens + request, 0)
    else:
        entry = batch + 1 + request
        row = tl.load(entry).to(tl.int64) * ROW_STRIDE
        start = tl.load(entry + STARTS * n)
        count = tl.load(entry + COUNTS * n)
        last_index = (start + count - 1) // PAGE
        if WINDOWED:
            last_page = tl.load(row_pages + row + last_index)
        else:
            last_page = tl.load(entry + LAST_PAGES * n)
        tl.store(lengths + request, start + count)
        tl.store(last_tokens + request, first_token + count - 1)
        is_new_page = tl.load(row_pages + row + last_index) != last_page
        for offset in range(0, last_index + 1, BLOCK):
            page_index = offset + lane
            pages = tl.load(row_pages + row + page_index, page_index < last_index, other=last_page)
            tl.store(page_table + request.to(tl.int64) * MAX_PAGES + page_index, pages, page_index <= last_index)
        for offset in range(0, count, BLOCK):
            index = offset + lane
            position = start + index
            live = index < count
            page = tl.load(row_pages + row + position // PAGE, position // PAGE < last_index, other=last_page)
            tl.store(tokens + first_token + index, tl.load(row_tokens + row + position, live), live)
            tl.store(positions + first_token + index, position, live)
            tl.store(slots + first_token + index, page * PAGE + position % PAGE, live)
        # A row's drafts are programs of their own, which read its pages. None of them brings a new one.
        tl.debug_barrier()
        tl.store(row_pages + row + last_index, last_page, is_new_page)


def build_step(rows: RequestTable, batch: Tensor, shape: StepShape, plan: Plan, windowed: bool = False) -> Step:
    outputs: dict[str, Any] = {
        "tokens": batch.new_empty(shape.tokens),
        "positions": batch.new_empty(shape.tokens),
        "slots": batch.new_empty(shape.tokens),
        "query_starts": batch.new_empty(shape.requests + 1),
        "last_tokens": batch.new_empty(shape.requests),
        "lengths": batch.new_empty(shape.requests),
        "page_table": batch.new_empty(shape.requests, rows.max_pages),
    }
    launch(
        _build_step,
        (shape.requests + 1,),
        batch=batch,
        row_pages=rows.page_table(windowed),
        row_tokens=rows.tokens,
        **outputs,
        num_requests=shape.requests,
        num_tokens=shape.tokens,
        ROW_STRIDE=rows.tokens.stride(0),
        MAX_PAGES=rows.max_pages,
        PAGE=rows.page_size,
        MAX_REQUESTS=padded(len(rows.tokens)),
        WINDOWED=windowed,
        BLOCK=512,
    )
    return Step(shape, **outputs, starts=plan.starts, counts=plan.counts)
