"""Cuts a step's attention into items of similar size, on the device, so that one graph fits any lengths.

An item is a tile of one request's queries against a range of its keys. When a tile's keys are split
into parts, each part leaves its result in a scratch slot, and the last to finish merges them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.ops.step import Step

ITEM_WORDS = tl.constexpr(9)
KEY_ALIGNMENT = tl.constexpr(128)  # Parts start on multiples of every kernel's key tile.
UNBOUNDED = 2**30


class Cut(NamedTuple):
    """Which requests to take, by their token count, and how to cut them."""

    fewest_tokens: int
    most_tokens: int
    tile_tokens: int
    head_tiles: int  # programs that share an item, each with its own heads
    target_items: int  # Keys are split until there are about this many items,
    shortest_part: int  # but into parts no shorter than this.
    most_keys: int = UNBOUNDED
    requests: int = UNBOUNDED  # Later requests are left out.

    @property
    def scratch_slots(self) -> int:
        # A split tile is longer than one part, so rounding up less than doubles its share of the target.
        return 2 * self.target_items


class WorkList(NamedTuple):
    items: Tensor  # [capacity, ITEM_WORDS]; those without tokens are padding
    arrivals: Tensor  # [scratch slots, head tiles]: parts finished, and zero between launches


@triton.jit(
    do_not_specialize=[
        "num_requests",
        "fewest",
        "most",
        "tile_tokens",
        "head_tiles",
        "target",
        "shortest",
        "most_keys",
    ]
)
def _plan_work(
    query_starts, lengths, items, arrivals, num_requests, fewest, most, tile_tokens, head_tiles, target, shortest,
    most_keys, REQUESTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program works out the whole division, and writes its own item of it."""
    wait_for_inputs(PDL)
    item, request = tl.program_id(0), tl.arange(0, REQUESTS)
    for slot in range(item, 2 * target * head_tiles, tl.num_programs(0)):
        tl.store(arrivals + slot, 0)
    live = request < num_requests
    firsts = tl.load(query_starts + request, live, other=0)
    counts = tl.load(query_starts + request + 1, live, other=0) - firsts
    ends = tl.load(lengths + request, live, other=0)
    tiles = tl.where((counts >= fewest) & (counts <= most), tl.cdiv(counts, tile_tokens), 0)
    keys = tl.minimum(ends, most_keys)
    even_share = tl.minimum(tl.cdiv(tl.sum(tiles.to(tl.int64) * keys), target), tl.max(keys)).to(tl.int32)
    span = tl.cdiv(tl.maximum(even_share, shortest), KEY_ALIGNMENT) * KEY_ALIGNMENT
    all_parts = tl.cdiv(keys, span)
    sizes = tiles * all_parts
    earlier = tl.cumsum(sizes) <= item
    owner = tl.sum(earlier.to(tl.int32))
    mine = request == owner
    index = item - tl.sum(tl.where(earlier, sizes, 0))
    scratch = tl.sum(tl.where(earlier & (all_parts > 1), sizes, 0))
    count, parts = tl.sum(tl.where(mine, counts, 0)), tl.maximum(tl.sum(tl.where(mine, all_parts, 0)), 1)
    part = index % parts
    # Late tiles have the most keys, so they start first.
    offset = (tl.cdiv(count, tile_tokens) - 1 - index // parts) * tile_tokens
    tokens = tl.where(owner < REQUESTS, tl.minimum(count - offset, tile_tokens), 0)
    position = tl.sum(tl.where(mine, ends, 0)) - count + offset
    out = items + item * ITEM_WORDS
    tl.store(out, tokens)
    tl.store(out + 1, owner)
    tl.store(out + 2, tl.sum(tl.where(mine, firsts, 0)) + offset)
    tl.store(out + 3, position)
    tl.store(out + 4, part * span)
    tl.store(out + 5, tl.minimum(tl.minimum(position + tokens, most_keys), (part + 1) * span))
    tl.store(out + 6, part)
    tl.store(out + 7, parts)
    tl.store(out + 8, scratch + index - part)


@triton.jit
def item_queries(item):
    """How many tokens it has, their request, the first one's index in the step, and its position."""
    return tl.load(item), tl.load(item + 1).to(tl.int64), tl.load(item + 2).to(tl.int64), tl.load(item + 3)


@triton.jit
def item_keys(item):
    return tl.multiple_of(tl.load(item + 4), KEY_ALIGNMENT), tl.load(item + 5)


@triton.jit
def item_split(item):
    """Which part it is, of how many, and the scratch slot of part 0."""
    return tl.load(item + 6), tl.load(item + 7), tl.load(item + 8)


def plan_work(step: Step, cut: Cut) -> WorkList:
    shape = step.shape
    tiles = shape.decodes if cut.fewest_tokens == 1 else 0
    if cut.most_tokens > 1:
        tiles = min(tiles + shape.prefills + cdiv(shape.tokens, cut.tile_tokens), shape.tokens)
    items = step.slots.new_empty(tiles + cut.target_items, ITEM_WORDS.value)
    arrivals = torch.empty(cut.scratch_slots, cut.head_tiles, dtype=torch.int32, device=items.device)
    launch(
        _plan_work, (len(items),), step.query_starts, step.lengths, items, arrivals,
        min(shape.requests, cut.requests), *cut[:-1],
        REQUESTS=512 if shape.requests <= 512 else padded(shape.requests),
    )  # fmt: skip
    return WorkList(items, arrivals)
