"""Sorts a step's routes by expert. A route is one (token, expert) pair, numbered token by token."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.ops.routing import Routes

BLOCK = 1024  # routes that a program reads
_COUNTS_AT_ONCE = 8192


@triton.jit
def _block_of_routes(experts, block, num_routes, BLOCK: tl.constexpr):
    """The routes' numbers, and their experts, of which -1 is none."""
    route = block * BLOCK + tl.arange(0, BLOCK)
    return route, tl.load(experts + route, route < num_routes, other=-1)


@triton.jit(do_not_specialize=["num_routes"])
def _group_routes(experts, order, counts, num_routes, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """The whole sort of a single block, with a program for each expert."""
    wait_for_inputs(PDL)
    expert = tl.program_id(0)
    route, ids = _block_of_routes(experts, 0, num_routes, BLOCK)
    start = tl.sum(((ids >= 0) & (ids < expert)).to(tl.int32))
    is_mine = (ids == expert).to(tl.int32)
    tl.store(order + start + tl.cumsum(is_mine) - 1, route, ids == expert)
    tl.store(counts + expert, tl.sum(is_mine))


@triton.jit(do_not_specialize=["num_routes"])
def _count_routes(
    experts, block_counts, num_routes,
    EXPERT_BLOCK: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each block counts its routes to every expert."""
    wait_for_inputs(PDL)
    block = tl.program_id(0)
    _, ids = _block_of_routes(experts, block, num_routes, BLOCK)
    histogram = tl.histogram(tl.maximum(ids, 0), EXPERT_BLOCK, mask=ids >= 0)
    tl.store(block_counts + block * EXPERT_BLOCK + tl.arange(0, EXPERT_BLOCK), histogram)


@triton.jit(do_not_specialize=["num_routes"])
def _place_routes(
    experts, block_counts, cursors, order, counts, num_routes,
    EXPERTS: tl.constexpr, EXPERT_BLOCK: tl.constexpr, BLOCKS_AT_ONCE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each block puts its routes after those of earlier experts and of earlier blocks."""
    wait_for_inputs(PDL)
    block = tl.program_id(0)
    route, ids = _block_of_routes(experts, block, num_routes, BLOCK)
    expert = tl.arange(0, EXPERT_BLOCK)
    totals = tl.zeros((EXPERT_BLOCK,), tl.int32)
    earlier = tl.zeros((EXPERT_BLOCK,), tl.int32)
    for first in range(0, tl.num_programs(0), BLOCKS_AT_ONCE):
        other = first + tl.arange(0, BLOCKS_AT_ONCE)[:, None]
        theirs = tl.load(block_counts + other * EXPERT_BLOCK + expert[None, :], other < tl.num_programs(0), other=0)
        totals += tl.sum(theirs, 0)
        earlier += tl.sum(tl.where(other < block, theirs, 0), 0)
    tl.store(counts + expert, totals, (block == 0) & (expert < EXPERTS))

    own_cursors = cursors + block * EXPERT_BLOCK
    tl.store(own_cursors + expert, tl.cumsum(totals) - totals + earlier)
    tl.debug_barrier()
    # The order among an expert's routes is left to chance. Each is a row of its own in a product, so none changes.
    place = tl.atomic_add(own_cursors + ids, 1, ids >= 0, sem="relaxed", scope="cta")
    tl.store(order + place, route, ids >= 0)


class SortedRoutes(NamedTuple):
    order: Tensor  # the routes' numbers, expert by expert
    counts: Tensor  # each expert's routes
    expected: int  # the sum of the counts, as far as the host can tell


def sort_routes(routes: Routes, num_experts: int) -> SortedRoutes:
    experts = routes.experts
    num_routes = experts.numel()
    order = experts.new_empty(num_routes)
    counts = experts.new_empty(num_experts)
    blocks = cdiv(num_routes, BLOCK)
    common = {"experts": experts, "num_routes": num_routes, "BLOCK": BLOCK}
    if blocks <= 1:  # A second launch would cost more than reading the routes again for each expert.
        launch(_group_routes, (num_experts,), **common, order=order, counts=counts)
    else:
        expert_block = padded(num_experts, least=32)
        block_counts = experts.new_empty(blocks, expert_block)
        launch(_count_routes, (blocks,), **common, block_counts=block_counts, EXPERT_BLOCK=expert_block)
        launch(
            _place_routes,
            (blocks,),
            **common,
            block_counts=block_counts,
            cursors=experts.new_empty(blocks, expert_block),
            order=order,
            counts=counts,
            EXPERTS=num_experts,
            EXPERT_BLOCK=expert_block,
            BLOCKS_AT_ONCE=max(_COUNTS_AT_ONCE // expert_block, 1),
        )
    return SortedRoutes(order, counts, expected=math.ceil(num_routes * routes.local_share))
