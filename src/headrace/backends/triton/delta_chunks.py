"""Cuts a step's prefills into chunks of a fixed length, on the device, so that one graph serves any lengths."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, wait_for_inputs
from headrace.ops.step import Step

CHUNK_WORDS = tl.constexpr(3)


class Chunks(NamedTuple):
    items: Tensor  # [capacity, CHUNK_WORDS]: the request, the first token, and the request's end. Padding is zeros.
    first_prefill: Tensor  # [1]: its number among the requests
    size: int  # tokens


@triton.jit(do_not_specialize=["num_requests"])
def _plan_chunks(
    query_starts, items, first_prefill, num_requests,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each chunk, which looks for its request."""
    wait_for_inputs(PDL)
    chunk = tl.program_id(0)
    earlier_chunks = 0
    decodes = 0
    request = 0
    start = 0
    end = 0
    for offset in range(0, num_requests, BLOCK):
        requests = offset + tl.arange(0, BLOCK)
        starts = tl.load(query_starts + requests, requests < num_requests, other=0)
        ends = tl.load(query_starts + requests + 1, requests < num_requests, other=0)
        counts = tl.where(ends - starts > 1, tl.cdiv(ends - starts, CHUNK), 0)
        index = chunk - (earlier_chunks + tl.cumsum(counts, 0) - counts)
        is_owner = (index >= 0) & (index < counts)
        request += tl.sum(tl.where(is_owner, requests, 0))
        start += tl.sum(tl.where(is_owner, starts + index * CHUNK, 0))
        end += tl.sum(tl.where(is_owner, ends, 0))
        earlier_chunks += tl.sum(counts)
        decodes += tl.sum(tl.where(ends - starts == 1, 1, 0))
    item = items + chunk * CHUNK_WORDS
    tl.store(item, request)
    tl.store(item + 1, start)
    tl.store(item + 2, end)
    tl.store(first_prefill, decodes, chunk == 0)


@triton.jit
def read_chunk(items, chunk):
    """A chunk's request, its first token, and the request's end."""
    item = items + chunk * CHUNK_WORDS
    return tl.load(item), tl.load(item + 1), tl.load(item + 2)


def plan_chunks(step: Step, size: int) -> Chunks:
    capacity = step.shape.tokens // size + step.shape.prefills
    chunks = Chunks(
        items=step.query_starts.new_empty(capacity, CHUNK_WORDS.value),
        first_prefill=step.query_starts.new_empty(1),
        size=size,
    )
    launch(
        _plan_chunks,
        (capacity,),
        query_starts=step.query_starts,
        items=chunks.items,
        first_prefill=chunks.first_prefill,
        num_requests=step.shape.requests,
        CHUNK=size,
        BLOCK=128,
    )
    return chunks
