import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.messages import Plan
from headrace.ops.request_table import RequestTable
from headrace.ops.step import Step, StepShape


@triton.jit(do_not_specialize=["num_requests", "num_tokens"])
def _build_step(
    batch, row_pages, row_tokens, tokens, positions, slots, query_starts, last_tokens, lengths, page_table,
    num_requests, num_tokens,
    ROW_STRIDE: tl.constexpr, MAX_PAGES: tl.constexpr, PAGE: tl.constexpr, MAX_REQUESTS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each request, and one more for the padding tokens."""
    wait_for_inputs(PDL)
    request, n, lane = tl.program_id(0), tl.load(batch), tl.arange(0, BLOCK)
    others = tl.arange(0, MAX_REQUESTS)
    first = tl.sum(tl.load(batch + 1 + 2 * n + others, others < tl.minimum(request, n), other=0))
    tl.store(query_starts + request, first)
    if request == num_requests:
        for offset in range(first, num_tokens, BLOCK):
            at = offset + lane
            tl.store(tokens + at, 0, at < num_tokens)
            tl.store(positions + at, 0, at < num_tokens)
            tl.store(slots + at, -1, at < num_tokens)
    elif request >= n:
        tl.store(lengths + request, 0)
        tl.store(last_tokens + request, 0)
    else:
        entry = batch + 1 + request
        row = tl.load(entry).to(tl.int64) * ROW_STRIDE
        start, count, last_page = tl.load(entry + n), tl.load(entry + 2 * n), tl.load(entry + 3 * n)
        last_column = (start + count - 1) // PAGE
        tl.store(lengths + request, start + count)
        tl.store(last_tokens + request, first + count - 1)
        tl.store(row_pages + row + last_column, last_page)
        for offset in range(0, last_column + 1, BLOCK):
            column = offset + lane
            pages = tl.load(row_pages + row + column, column < last_column, other=last_page)
            tl.store(page_table + request.to(tl.int64) * MAX_PAGES + column, pages, column <= last_column)
        for offset in range(0, count, BLOCK):
            index = offset + lane
            position, live = start + index, index < count
            page = tl.load(row_pages + row + position // PAGE, position // PAGE < last_column, other=last_page)
            tl.store(tokens + first + index, tl.load(row_tokens + row + position, live), live)
            tl.store(positions + first + index, position, live)
            tl.store(slots + first + index, page * PAGE + position % PAGE, live)


def build_step(rows: RequestTable, batch: Tensor, shape: StepShape, plan: Plan) -> Step:
    tokens, requests, new = shape.tokens, shape.requests, batch.new_empty
    by_token = new(tokens), new(tokens), new(tokens)
    by_request = new(requests + 1), new(requests), new(requests), new(requests, rows.max_pages)
    launch(
        _build_step, (requests + 1,), batch, rows.pages, rows.tokens, *by_token, *by_request, requests, tokens,
        ROW_STRIDE=rows.tokens.stride(0), MAX_PAGES=rows.max_pages, PAGE=rows.page_size,
        MAX_REQUESTS=padded(len(rows.tokens)), BLOCK=512,
    )  # fmt: skip
    return Step(shape, *by_token, *by_request, plan.starts, plan.counts)
