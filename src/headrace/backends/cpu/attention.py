"""Launches grouped-query attention, which reads the cache's pages in place.

Keys are taken in blocks, and blocks in segments, both counted from a sequence's start. Each segment gets a softmax of
its own, and segments are merged in order. So a token's result is the same whether it is a decode, whose segments
may go to different threads, or part of a prefill.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, PANEL

KEY_BLOCK = PANEL
SEGMENT = 8 * KEY_BLOCK
_ITEM_QUERIES = 192  # tokens times the heads of a group. They share the cost of laying out each block.
MAX_PARTS = 256  # segments of decodes that run as items of their own, in one step
_NARROWEST_HEAD = 8  # Keys are read 16 bytes at a time.

# An entry of the work list. PART is where the result goes if it is one segment of a decode, and otherwise -1.
REQUEST, FIRST_TOKEN, TOKENS, VISIBLE_KEYS, FIRST_KEY, END_KEY, PART, WORK_WORDS = range(8)
# An entry of the merge list, for a decode that was split.
MERGED_TOKEN, FIRST_PART, END_PART, MERGE_WORDS = range(4)
# One query's running softmax, in floats: a vector of sums of weights, a vector of the peak score, and the values.
TOTALS, PEAK, VALUES = range(0, 3 * LANES, LANES)


class PlanAttention(NamedTuple):
    """Cuts a step into work for one kv head. Every layer uses the same lists."""

    work: Ints
    num_work: Ints
    merges: Ints
    num_merges: Ints
    query_starts: Ints
    lengths: Ints
    requests: int
    tokens: int
    item_tokens: int


class WriteCache(NamedTuple):
    """An item is a token. Its keys are normed and rotated, and stored with its values."""

    cache: Elements
    page_stride: int
    head_stride: int
    page_size: int
    slots: Ints
    qkv: Elements
    qkv_stride: int
    heads: int
    kv_heads: int
    width: int
    positions: Ints
    rope: Floats
    norm_weight: Elements
    eps: float


class Attend(NamedTuple):
    """An item is one kv head of one entry of the work list."""

    out: Elements
    lses: Floats
    parts: Floats
    state_floats: int
    work: Ints
    num_work: Ints
    cache: Elements
    page_stride: int
    head_stride: int
    page_size: int
    page_table: Ints
    table_stride: int
    qkv: Elements
    qkv_stride: int
    heads: int
    kv_heads: int
    width: int
    positions: Ints
    rope: Floats
    norm_weight: Elements
    eps: float
    scale: float
    scratch: Floats
    scratch_stride: int


class MergeSegments(NamedTuple):
    """An item is one head of one entry of the merge list."""

    out: Elements
    lses: Floats
    parts: Floats
    state_floats: int
    merges: Ints
    heads: int
    width: int


class _WorkLists(NamedTuple):
    work: Tensor
    num_work: Tensor
    merges: Tensor
    num_merges: Tensor


def gqa_attention(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step) -> Tensor:
    if not _has_kernel(launcher, qkv, cache, spec):
        return ops.gqa_attention.reference(qkv, cache, spec, step)
    _write_cache(launcher, qkv, cache, spec, step)
    return _attend(launcher, qkv, cache, spec, step, lses=None)


def gqa_write(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step) -> None:
    if not _has_kernel(launcher, qkv, cache, spec):
        return ops.gqa_write.reference(qkv, cache, spec, step)
    _write_cache(launcher, qkv, cache, spec, step)


def gqa_decode_part(
    launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step
) -> tuple[Tensor, Tensor]:
    if not _has_kernel(launcher, qkv, cache, spec):
        return ops.gqa_decode_part.reference(qkv, cache, spec, step)
    _write_cache(launcher, qkv, cache, spec, step)
    lses = launcher.empty(len(qkv), spec.heads, dtype=torch.float32)
    out = _attend(launcher, qkv, cache, spec, step, lses=lses)
    return out.unflatten(1, (spec.heads, -1)), lses


def _has_kernel(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec) -> bool:
    """An FP8 cache has none, nor has a head of a width that no model uses."""
    return launcher.reads(qkv, cache) and _NARROWEST_HEAD <= spec.rope.shape[1] <= MAX_DEPTH


def _inputs(qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step, norm: ops.Norm | None) -> dict[str, Any]:
    """The arguments that writing and attending share. `norm` is that of the keys, or of the queries."""
    _, kv_heads, page_size, _ = cache.shape
    page_stride, head_stride, row_stride, _ = cache.stride()
    width = spec.rope.shape[1]
    assert qkv.shape == (len(step.slots), (spec.heads + 2 * kv_heads) * width)
    assert row_stride == 2 * width or page_size == 1
    return {
        "cache": cache,
        "page_stride": page_stride,
        "head_stride": head_stride,
        "page_size": page_size,
        "qkv": qkv,
        "qkv_stride": qkv.stride(0),
        "heads": spec.heads,
        "kv_heads": kv_heads,
        "width": width,
        "positions": step.positions,
        "rope": spec.rope,
        "norm_weight": norm.weight if norm else None,
        "eps": norm.eps if norm else 0.0,
    }


def _write_cache(launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step) -> None:
    arguments = WriteCache(slots=step.slots, **_inputs(qkv, cache, spec, step, spec.k_norm))
    launcher.launch(arguments, qkv.shape[0])


def _attend(
    launcher: Launcher, qkv: Tensor, cache: Tensor, spec: ops.GqaSpec, step: ops.Step, *, lses: Tensor | None
) -> Tensor:
    kv_heads = cache.shape[1]
    width = spec.rope.shape[1]
    group = spec.heads // kv_heads
    item_tokens = max(_ITEM_QUERIES // group, 1)
    lists = step.shared(_plan, launcher, item_tokens)

    padded_width = -(-width // PANEL) * PANEL
    state_floats = VALUES + padded_width
    parts = launcher.empty(MAX_PARTS, spec.heads, state_floats, dtype=torch.float32)
    block_floats = 2 * KEY_BLOCK * padded_width  # one block's keys and values
    query_floats = LEFT_STRIDE + 2 * state_floats  # the query, its segment's softmax and its merged one
    scratch_floats = block_floats + item_tokens * group * query_floats
    scratch = launcher.empty(launcher.threads, scratch_floats, dtype=torch.float32)
    out = launcher.empty(qkv.shape[0], spec.heads * width)
    attend = Attend(
        out=out,
        lses=lses,
        parts=parts,
        state_floats=state_floats,
        work=lists.work,
        num_work=lists.num_work,
        page_table=step.page_table,
        table_stride=step.page_table.stride(0),
        scale=spec.scale,
        scratch=scratch,
        scratch_stride=scratch_floats,
        **_inputs(qkv, cache, spec, step, spec.q_norm),
    )
    launcher.launch(attend, kv_heads, times=lists.num_work)
    merge = MergeSegments(
        out=out,
        lses=lses,
        parts=parts,
        state_floats=state_floats,
        merges=lists.merges,
        heads=spec.heads,
        width=width,
    )
    launcher.launch(merge, spec.heads, times=lists.num_merges)
    return out


def _plan(step: ops.Step, launcher: Launcher, item_tokens: int) -> _WorkLists:
    tokens = len(step.slots)
    requests = len(step.lengths)
    most_work = tokens // item_tokens + requests + 1 + MAX_PARTS  # Padding tokens count as one more request.
    lists = _WorkLists(
        work=launcher.empty(most_work, WORK_WORDS, dtype=torch.int32),
        num_work=launcher.empty(1, dtype=torch.int32),
        merges=launcher.empty(requests, MERGE_WORDS, dtype=torch.int32),
        num_merges=launcher.empty(1, dtype=torch.int32),
    )
    arguments = PlanAttention(
        *lists,
        query_starts=step.query_starts,
        lengths=step.lengths,
        requests=requests,
        tokens=tokens,
        item_tokens=item_tokens,
    )
    launcher.launch(arguments)
    return lists
