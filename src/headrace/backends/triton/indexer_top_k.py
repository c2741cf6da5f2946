"""The indexer's exact top-k, in two launches.

The first finds a floor that few more than k of a query's scores reach, and several programs copy those to a
shortlist. The second holds the shortlist in registers, and chooses from it. If ties make the shortlist overflow, it
chooses from all the scores, which takes many passes over them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, hardware, launch, wait_for_inputs
from headrace.backends.triton.selection import count_at_least, top_k_bound, top_k_floor
from headrace.ops.step import Step

SHORTLIST = 4096  # keys; twice the top-k of DeepSeek and GLM
_REQUESTS_AT_ONCE = tl.constexpr(512)


@triton.jit
def _find_request(token, query_starts, lengths, num_requests):
    """A token's request, and how many keys it sees. Padding sees none."""
    request = 0
    for first in range(0, num_requests, _REQUESTS_AT_ONCE):
        index = first + tl.arange(0, _REQUESTS_AT_ONCE)
        query_ends = tl.load(query_starts + 1 + index, index < num_requests, other=token + 1)
        request += tl.sum((query_ends <= token).to(tl.int32))
    is_real = request < num_requests
    length = tl.load(lengths + request, is_real, other=0)
    query_end = tl.load(query_starts + request + 1, is_real, other=token + 1)
    return request.to(tl.int64), length - query_end + token + 1


@triton.jit(do_not_specialize=["slab_start", "num_requests"])
def _shortlist_keys(
    scores, short_scores, short_keys, short_sizes, lengths, query_starts, slab_start, num_requests,
    SCORES_STRIDE: tl.constexpr, TOP_K: tl.constexpr, SHORTLIST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each query of the slab and each part of its keys. The shortlist is in order of position."""
    wait_for_inputs(PDL)
    query = tl.program_id(0).to(tl.int64)
    _, num_keys = _find_request(slab_start + tl.program_id(0), query_starts, lengths, num_requests)
    part_keys = tl.cdiv(num_keys, tl.num_programs(1) * SHORTLIST) * SHORTLIST
    start = tl.program_id(1) * part_keys
    end = tl.minimum(start + part_keys, num_keys)
    if (num_keys > max(SHORTLIST, TOP_K)) & (start < end):
        row = scores + query * SCORES_STRIDE
        # Each part finds the floor and its own place for itself: reading is cheaper than another launch.
        floor = top_k_floor(row, num_keys, TOP_K, 2 * SHORTLIST)
        size = count_at_least(row, start, floor, 2 * SHORTLIST)
        for first in range(start, end, SHORTLIST):
            key = first + tl.arange(0, SHORTLIST)
            score = tl.load(row + key, key < end, other=0.0)
            reaches = ((key < end) & (score >= floor)).to(tl.int32)
            place = size + tl.cumsum(reaches) - 1
            keep = (reaches == 1) & (place < SHORTLIST)
            tl.store(short_scores + query * SHORTLIST + place, score, keep)
            tl.store(short_keys + query * SHORTLIST + place, key, keep)
            size += tl.sum(reaches)
        if end == num_keys:
            tl.store(short_sizes + query, size)


@triton.jit
def _choose_among(
    scores, keys, size, pages, chosen, found_scores, found_keys, out,
    TOP_K: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """List the TOP_K best of `size` candidates from place `out` on. Without `keys`, the candidates are all the keys."""
    lane = tl.arange(0, BLOCK)
    # Every key above the bound is taken, and then the earliest of those that tie with it.
    bound = top_k_bound(scores, size, TOP_K, BLOCK)
    counts = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, size, BLOCK):
        score = tl.load(scores + first + lane, first + lane < size, other=-float("inf"))
        counts += (score > bound).to(tl.int32)
    ties_left = TOP_K - tl.sum(counts)
    taken = 0
    for first in range(0, size, BLOCK):
        key = first + lane
        live = key < size
        score = tl.load(scores + key, live, other=-float("inf"))
        if keys is not None:
            key = tl.load(keys + key, live, other=0)
        above = score > bound
        tied = (score == bound) & live
        # One scan counts both: ties in the high half of the word, and the rest in the low half.
        flags = above.to(tl.int32) + (tied.to(tl.int32) << 16)
        running = tl.cumsum(flags)
        totals = tl.sum(flags)
        keep = above | (tied & (running >> 16 <= ties_left))
        place = taken + (running & 0xFFFF) + tl.minimum(running >> 16, ties_left) - 1
        tl.store(chosen + out + place, tl.load(pages + key // PAGE, keep) * PAGE + key % PAGE, keep)
        if found_scores is not None:
            tl.store(found_scores + out + place, score, keep)
            tl.store(found_keys + out + place, key, keep)
        ties = tl.minimum(totals >> 16, ties_left)
        taken = taken + (totals & 0xFFFF) + ties
        ties_left -= ties


@triton.jit(do_not_specialize=["table_stride", "slab_start", "num_requests"])
def _choose_slots(
    scores, short_scores, short_keys, short_sizes, lengths, query_starts, slab_start, num_requests,
    chosen, found_scores, found_keys, page_table, table_stride,
    SCORES_STRIDE: tl.constexpr, TOP_K: tl.constexpr, SHORTLIST: tl.constexpr,
    PAGE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each query of the slab, which lists the slots of its TOP_K best keys in order of position."""
    wait_for_inputs(PDL)
    query = tl.program_id(0).to(tl.int64)
    token = slab_start + tl.program_id(0)
    request, num_keys = _find_request(token, query_starts, lengths, num_requests)
    pages = page_table + request * table_stride
    row = scores + query * SCORES_STRIDE
    out = token.to(tl.int64) * TOP_K
    size = tl.load(short_sizes + query, num_keys > max(SHORTLIST, TOP_K), other=SHORTLIST + 1)

    if num_keys <= TOP_K:
        for first in range(0, TOP_K, SHORTLIST):
            key = first + tl.arange(0, SHORTLIST)
            slot = tl.load(pages + key // PAGE, key < num_keys) * PAGE + key % PAGE
            tl.store(chosen + out + key, tl.where(key < num_keys, slot, -1), key < TOP_K)
            if found_scores is not None:
                tl.store(found_scores + out + key, tl.load(row + key, key < num_keys), key < num_keys)
                tl.store(found_keys + out + key, key, key < num_keys)
    elif size <= SHORTLIST:
        _choose_among(
            short_scores + query * SHORTLIST, short_keys + query * SHORTLIST, size,
            pages, chosen, found_scores, found_keys, out, TOP_K, PAGE, SHORTLIST,
        )  # fmt: skip
    else:
        _choose_among(
            row, None, num_keys,
            pages, chosen, found_scores, found_keys, out, TOP_K, PAGE, SHORTLIST,
        )  # fmt: skip


def shortlist_words() -> int:
    """The workspace that `choose_slots` takes for each query, in 32-bit words."""
    return 2 * SHORTLIST + 1


def choose_slots(
    scores: Tensor,
    step: Step,
    chosen: Tensor,
    *,
    slab_start: int,
    page_size: int,
    found: tuple[Tensor, Tensor] | None,
) -> None:
    """Fill the rows of `chosen`, and of `found`, for a slab of queries whose `scores` are [queries, most keys]."""
    queries, max_keys = scores.shape
    found_scores, found_keys = found or (None, None)
    shared = {
        "scores": scores,
        "short_scores": scores.new_empty(queries, SHORTLIST),
        "short_keys": scores.new_empty(queries, SHORTLIST, dtype=torch.int32),
        "short_sizes": scores.new_empty(queries, dtype=torch.int32),
        "lengths": step.lengths,
        "query_starts": step.query_starts,
        "slab_start": slab_start,
        "num_requests": step.shape.requests,
        "SCORES_STRIDE": max_keys,
        "TOP_K": chosen.shape[1],
        "SHORTLIST": SHORTLIST,
        "num_warps": 16,
    }
    if max_keys > SHORTLIST:
        parts = min(cdiv(max_keys, SHORTLIST), max(hardware().num_sms // queries, 1))
        launch(_shortlist_keys, (queries, parts), **shared)
    launch(
        _choose_slots,
        (queries,),
        **shared,
        chosen=chosen,
        found_scores=found_scores,
        found_keys=found_keys,
        page_table=step.page_table,
        table_stride=step.page_table.stride(0),
        PAGE=page_size,
    )
