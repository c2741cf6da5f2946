"""Launches attention, which reads the cache's pages in place. One kernel serves GQA, absorbed MLA and sparse MLA.

Keys are taken in blocks, and blocks in segments, both counted from a sequence's start. Each segment gets a softmax of
its own, and segments are merged in order. So a token's result is the same whether it is a decode, whose segments
may go to different threads, or part of a prefill. Under a sliding window, blocks and segments that lie wholly behind
the window are skipped, which changes no bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, PANEL, round_up
from headrace.backends.cpu.views import NO_HEADS, Cache, Heads, KeyTable, RmsNorm, Rope

KEY_BLOCK = PANEL
SEGMENT = 8 * KEY_BLOCK
_PARTS = 256  # segments of decodes that can be items of their own in a step, unless one sequence can have more
# An item's queries are its tokens times the heads of a group. They share the cost of laying out each block.
_ITEM_QUERIES = 192
_ITEM_VALUES = 2**16  # Wide queries are fewer, so that they stay in a core's own caches.
NO_WINDOW = 2**30  # stands for a window that holds every key

# An entry of the work list. PART is where the result goes if it is one segment of a decode, and otherwise -1.
REQUEST, FIRST_TOKEN, TOKENS, VISIBLE_KEYS, FIRST_KEY, END_KEY, PART, WORK_WORDS = range(8)
# An entry of the merge list, for a decode that was split.
MERGED_TOKEN, FIRST_PART, END_PART, MERGE_WORDS = range(4)
# One query's running softmax, in floats: a vector of sums of weights, a vector of the peak score, and the values.
TOTALS, PEAK, VALUES = range(0, 3 * LANES, LANES)


class WorkLists(NamedTuple):
    work: Ints
    num_work: Ints
    merges: Ints
    num_merges: Ints
    max_parts: int


class PlanAttention(NamedTuple):
    """Cuts some requests into work for one kv head."""

    lists: WorkLists
    query_starts: Ints
    lengths: Ints
    requests: int
    tokens: int
    item_tokens: int
    window: int


class Queries(NamedTuple):
    """With `rope`, `heads` are still to be normed and rotated. Without, `rotated` follows them in each query."""

    heads: Heads
    rotated: Heads
    norm: RmsNorm
    rope: Rope


class Keys(NamedTuple):
    """A row of the cache begins with its key, and holds its value from `value_start`."""

    cache: Cache
    table: KeyTable
    width: int
    value_start: int
    window: int = NO_WINDOW


class Results(NamedTuple):
    out: Elements  # [tokens, heads, width]
    lses: Floats
    sinks: Floats  # for each head, the score of one more key, whose value is 0
    gates: Heads  # whose sigmoids scale the output
    parts: Floats  # the running softmax of each head, in each segment that is an item of its own
    state_floats: int
    heads: int
    width: int


class Attend(NamedTuple):
    """An item is one kv head of one entry of the work list."""

    results: Results
    work: Ints
    num_work: Ints
    queries: Queries
    keys: Keys
    scale: float
    scratch: Floats
    scratch_stride: int


class MergeSegments(NamedTuple):
    """An item is one head of one entry of the merge list."""

    results: Results
    merges: Ints


class MergeParts(NamedTuple):
    """An item is a row of the output."""

    out: Elements
    outs: Elements
    lses: Floats
    parts: int
    rows: int
    width: int


def item_tokens_of(queries: Queries, keys: Keys) -> int:
    group = queries.heads.heads // keys.cache.heads
    return max(min(_ITEM_QUERIES, _ITEM_VALUES // keys.width) // group, 1)


def plan_step(
    step: ops.Step,
    launcher: Launcher,
    requests: int,
    tokens: int,
    item_tokens: int,
    page_size: int,
    window: int = NO_WINDOW,
) -> WorkLists:
    """For a step's first requests. Through `step.shared`, every layer uses the same lists."""
    lengths = step.lengths[:requests]
    max_keys = step.page_table.shape[1] * page_size
    return plan(
        launcher, step.query_starts, lengths, tokens=tokens, item_tokens=item_tokens, max_keys=max_keys, window=window
    )


def plan(
    launcher: Launcher,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    tokens: int,
    item_tokens: int,
    max_keys: int,
    window: int = NO_WINDOW,
) -> WorkLists:
    requests = len(lengths)
    max_parts = max(-(-max_keys // SEGMENT), _PARTS)
    most_work = tokens // item_tokens + requests + 1 + max_parts  # Padding tokens count as one more request.
    lists = WorkLists(
        work=launcher.empty(most_work, WORK_WORDS, dtype=torch.int32),
        num_work=launcher.empty(1, dtype=torch.int32),
        merges=launcher.empty(requests, MERGE_WORDS, dtype=torch.int32),
        num_merges=launcher.empty(1, dtype=torch.int32),
        max_parts=max_parts,
    )
    arguments = PlanAttention(
        lists,
        query_starts=query_starts,
        lengths=lengths,
        requests=requests,
        tokens=tokens,
        item_tokens=item_tokens,
        window=window,
    )
    launcher.launch(arguments)
    return lists


def attend(
    launcher: Launcher,
    queries: Queries,
    keys: Keys,
    lists: WorkLists,
    *,
    scale: float,
    lses: Tensor | None,
    sinks: Tensor | None = None,
    gates: Heads = NO_HEADS,
) -> Tensor:
    """[tokens, heads, width]. A value is as wide as `queries.heads`."""
    tokens, heads, width = queries.heads.first.shape
    state_floats = VALUES + round_up(width, PANEL)
    results = Results(
        out=launcher.empty(tokens, heads, width),
        lses=lses,
        sinks=sinks,
        gates=gates,
        parts=launcher.empty(lists.max_parts, heads, state_floats, dtype=torch.float32),
        state_floats=state_floats,
        heads=heads,
        width=width,
    )
    # A block's keys and values as panels, and a copy of its rows.
    block_floats = KEY_BLOCK * sum(round_up(each, PANEL) for each in (keys.width, width, keys.cache.width + LANES))
    # A query, its segment's softmax and its merged one.
    query_floats = -(-keys.width // MAX_DEPTH) * LEFT_STRIDE + 2 * state_floats
    scratch_floats = block_floats + item_tokens_of(queries, keys) * (heads // keys.cache.heads) * query_floats
    arguments = Attend(
        results,
        work=lists.work,
        num_work=lists.num_work,
        queries=queries,
        keys=keys,
        scale=scale,
        scratch=launcher.empty(launcher.threads, scratch_floats, dtype=torch.float32),
        scratch_stride=scratch_floats,
    )
    launcher.launch(arguments, keys.cache.heads, times=lists.num_work)
    launcher.launch(MergeSegments(results, lists.merges), heads, times=lists.num_merges)
    return results.out


def merge_parts(launcher: Launcher, outs: Tensor, lses: Tensor) -> Tensor:
    if not launcher.reads(outs):
        return launcher.fall_back(ops.merge_parts, outs, lses)
    assert lses.shape == outs.shape[:-1]
    out = launcher.empty(*outs.shape[1:])
    rows = lses[0].numel()
    arguments = MergeParts(
        out, outs=outs.contiguous(), lses=lses.contiguous(), parts=len(outs), rows=rows, width=outs.shape[-1]
    )
    launcher.launch(arguments, rows)
    return out
