"""Split-KV: cuts a step's attention into work items of similar size, on the device, so one graph fits any lengths.

An item is a tile of one request's queries against a range of its keys. When a tile's keys are cut into several
splits, each leaves its result in a scratch slot, and `split_results` merges them.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import cdiv, launch, padded, wait_for_inputs
from headrace.ops.step import Step

UNBOUNDED = 2**30

# The int32 fields of an item. Those that a program starts with share 32 bytes, which one round trip brings to L1.
_NUM_TOKENS = tl.constexpr(0)
_REQUEST = tl.constexpr(1)
_FIRST_TOKEN = tl.constexpr(2)  # its index in the step
_POSITION = tl.constexpr(3)  # of that token, among the keys on this rank
_ROPE_POSITION = tl.constexpr(4)  # of that token, in its whole sequence
_KEY_START = tl.constexpr(5)
_KEY_END = tl.constexpr(6)
_NUM_SPLITS = tl.constexpr(7)
_SPLIT = tl.constexpr(8)
_FIRST_SCRATCH_SLOT = tl.constexpr(9)  # that of split 0
ITEM_WORDS = tl.constexpr(16)


class SplitKV(NamedTuple):
    """Which requests to take, by their number of queries, and how to cut them."""

    min_query_len: int
    max_query_len: int
    tokens_per_item: int
    keys_per_tile: int  # Splits start on multiples of this.
    head_tiles: int  # programs that share an item, each with its own heads
    target_items: int  # Keys are split until there are about this many items,
    min_split_keys: int  # but into splits no shorter than this.
    max_keys: int = UNBOUNDED
    max_requests: int = UNBOUNDED  # Later requests are left out.
    window: int = UNBOUNDED  # An item's keys start in the tile where the window of its first query does.

    @property
    def scratch_slots(self) -> int:
        # A tile that is cut is longer than one split, so rounding up less than doubles its share of the target.
        return 2 * self.target_items


class WorkList(NamedTuple):
    items: Tensor  # [capacity, ITEM_WORDS]; those without tokens are padding
    arrivals: Tensor  # [scratch slots, head tiles]: splits finished, and zero between launches


@triton.jit
def _window_start(position, window, keys_per_tile):
    """The start of the tile that holds the first key that a query sees."""
    return tl.maximum(position - window + 1, 0) // keys_per_tile * keys_per_tile


@triton.jit(
    do_not_specialize=[
        "num_requests",
        "min_query_len",
        "max_query_len",
        "tokens_per_item",
        "keys_per_tile",
        "head_tiles",
        "target_items",
        "min_split_keys",
        "max_keys",
        "window",
    ]
)
def _plan_work(
    query_starts, lengths, positions, items, arrivals, num_requests,
    min_query_len, max_query_len, tokens_per_item, keys_per_tile,
    head_tiles, target_items, min_split_keys, max_keys, window,
    REQUESTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each program works out the whole division, and writes its own item of it."""
    wait_for_inputs(PDL)
    item = tl.program_id(0)
    request = tl.arange(0, REQUESTS)
    for slot in range(item, 2 * target_items * head_tiles, tl.num_programs(0)):
        tl.store(arrivals + slot, 0)

    # Every request's tiles of queries, and its keys.
    live = request < num_requests
    first_tokens = tl.load(query_starts + request, live, other=0)
    query_lens = tl.load(query_starts + request + 1, live, other=0) - first_tokens
    seq_lens = tl.load(lengths + request, live, other=0)
    is_taken = (query_lens >= min_query_len) & (query_lens <= max_query_len)
    tiles = tl.where(is_taken, tl.cdiv(query_lens, tokens_per_item), 0)
    keys = tl.minimum(seq_lens, max_keys) - _window_start(seq_lens - query_lens, window, keys_per_tile)
    keys = tl.minimum(keys, window + tokens_per_item + keys_per_tile - 2)  # the most that one tile's queries span

    # One size of split for the whole step.
    even_share = tl.cdiv(tl.sum(tiles.to(tl.int64) * keys), target_items)
    split_keys = tl.minimum(even_share, tl.max(keys)).to(tl.int32)
    split_keys = tl.cdiv(tl.maximum(split_keys, min_split_keys), keys_per_tile) * keys_per_tile
    split_counts = tl.cdiv(keys, split_keys)
    item_counts = tiles * split_counts

    # The request that owns this item, and the item's index among that request's.
    earlier = tl.cumsum(item_counts) <= item
    owner = tl.sum(earlier.to(tl.int32))
    is_owner = request == owner
    index = item - tl.sum(tl.where(earlier, item_counts, 0))
    earlier_scratch = tl.sum(tl.where(earlier & (split_counts > 1), item_counts, 0))
    query_len = tl.sum(tl.where(is_owner, query_lens, 0))
    num_splits = tl.maximum(tl.sum(tl.where(is_owner, split_counts, 0)), 1)
    split = index % num_splits
    # Late tiles have the most keys, so they start first.
    offset = (tl.cdiv(query_len, tokens_per_item) - 1 - index // num_splits) * tokens_per_item
    num_tokens = tl.where(owner < REQUESTS, tl.minimum(query_len - offset, tokens_per_item), 0)
    position = tl.sum(tl.where(is_owner, seq_lens, 0)) - query_len + offset
    first_token = tl.sum(tl.where(is_owner, first_tokens, 0)) + offset
    key_start = _window_start(position, window, keys_per_tile) + split * split_keys

    out = items + item * ITEM_WORDS
    tl.store(out + _NUM_TOKENS, num_tokens)
    tl.store(out + _REQUEST, owner)
    tl.store(out + _FIRST_TOKEN, first_token)
    tl.store(out + _POSITION, position)
    tl.store(out + _KEY_START, key_start)
    tl.store(out + _KEY_END, tl.minimum(tl.minimum(position + num_tokens, max_keys), key_start + split_keys))
    tl.store(out + _SPLIT, split)
    tl.store(out + _NUM_SPLITS, num_splits)
    tl.store(out + _FIRST_SCRATCH_SLOT, earlier_scratch + index - split)
    tl.store(out + _ROPE_POSITION, tl.load(positions + first_token, num_tokens > 0, other=0))


@triton.jit
def item_queries(item):
    """How many tokens an item has, their request, the first one's index in the step, and its position."""
    num_tokens = tl.load(item + _NUM_TOKENS)
    request = tl.load(item + _REQUEST).to(tl.int64)
    first_token = tl.load(item + _FIRST_TOKEN).to(tl.int64)
    return num_tokens, request, first_token, tl.load(item + _POSITION)


@triton.jit
def item_keys(item, KEYS: tl.constexpr):
    """The start and the end of an item's keys."""
    return tl.multiple_of(tl.load(item + _KEY_START), KEYS), tl.load(item + _KEY_END)


@triton.jit
def item_rope_position(item):
    """The position by which an item's first token is rotated."""
    return tl.load(item + _ROPE_POSITION)


@triton.jit
def item_split(item):
    """Which split an item is, of how many, and the scratch slot of split 0."""
    return tl.load(item + _SPLIT), tl.load(item + _NUM_SPLITS), tl.load(item + _FIRST_SCRATCH_SLOT)


def plan_work(step: Step, split: SplitKV) -> WorkList:
    """Build the work list. Its size is a bound from the step's shape, since only the device knows the lengths."""
    shape = step.shape
    max_tiles = 0
    if split.min_query_len == 1:
        max_tiles += shape.decodes
    if split.max_query_len > 1:
        max_tiles += shape.prefills + cdiv(shape.tokens, split.tokens_per_item)
        max_tiles = min(max_tiles, shape.tokens)
    work = WorkList(
        items=step.slots.new_empty(max_tiles + split.target_items, ITEM_WORDS.value),
        arrivals=step.slots.new_empty(split.scratch_slots, split.head_tiles),
    )
    launch(
        _plan_work,
        (len(work.items),),
        query_starts=step.query_starts,
        lengths=step.lengths,
        positions=step.positions,
        items=work.items,
        arrivals=work.arrivals,
        num_requests=min(shape.requests, split.max_requests),
        min_query_len=split.min_query_len,
        max_query_len=split.max_query_len,
        tokens_per_item=split.tokens_per_item,
        keys_per_tile=split.keys_per_tile,
        head_tiles=split.head_tiles,
        target_items=split.target_items,
        min_split_keys=split.min_split_keys,
        max_keys=split.max_keys,
        window=split.window,
        REQUESTS=padded(shape.requests, least=512),  # One variant serves nearly every step.
    )
    return work
