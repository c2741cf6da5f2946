"""Launches the lightning indexer."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Floats, Ints
from headrace.backends.cpu.attention import KEY_BLOCK
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, round_up
from headrace.backends.cpu.views import Cache, Heads, KeyTable, Rope

SCORES_AT_ONCE = 2**22  # Tokens are taken in slabs, which bounds memory on a long prompt.
_ITEMS_PER_THREAD = 4  # at least, so a few tokens have their keys shared out


class WriteIndexKeys(NamedTuple):
    """An item is a token. It stores the normed and rotated key, and rotates the queries."""

    cache: Cache
    slots: Ints
    keys: Heads
    norm_weight: Floats
    norm_bias: Floats
    eps: float
    rotated_queries: Heads
    queries: Heads
    rope: Rope


class Slab(NamedTuple):
    """Some of a step's tokens, and their scores as integers that have the same order."""

    first_token: int
    scores: Ints
    scores_stride: int
    query_starts: Ints
    lengths: Ints
    requests: int
    table: KeyTable
    top_k: int
    always_scores: bool  # even a token that has no more keys than it may choose


class ScoreKeys(NamedTuple):
    """An item is one of `shares` parts of a token's keys."""

    slab: Slab
    shares: int
    queries: Heads
    head_weights: Heads
    cache: Cache
    scratch: Floats
    scratch_stride: int


class ChooseKeys(NamedTuple):
    """An item is a token."""

    chosen: Ints
    found_scores: Floats
    found_keys: Ints
    slab: Slab
    page_size: int


def index_preprocess(
    launcher: Launcher, queries: Tensor, inputs: Tensor, cache: Tensor, spec: ops.IndexerSpec, step: ops.Step
) -> Tensor:
    norm = spec.key_norm
    width = len(norm.weight)
    rows = Cache.of(launcher, cache, parts=1, part_width=width)
    if not (rows and launcher.reads(queries, inputs)):
        return launcher.fall_back(ops.index_preprocess, queries, inputs, cache, spec, step)
    assert len(queries) == len(inputs) == len(step.slots)
    heads = queries.unflatten(1, (-1, width))
    rotated = launcher.empty(*heads.shape)
    arguments = WriteIndexKeys(
        rows,
        slots=step.slots,
        keys=Heads.of(inputs[:, :width]),
        norm_weight=norm.weight.float(),
        norm_bias=None if norm.bias is None else norm.bias.float(),
        eps=norm.eps,
        rotated_queries=Heads.of(rotated),
        queries=Heads.of(heads),
        rope=Rope.of(spec.rope, step),
    )
    launcher.launch(arguments, len(queries))
    return rotated


def lightning_index(
    launcher: Launcher,
    queries: Tensor,
    inputs: Tensor,
    cache: Tensor,
    spec: ops.IndexerSpec,
    step: ops.Step,
    absorbed: ops.Absorbed,
    found: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    _, heads, width = queries.shape
    rows = Cache.of(launcher, cache, parts=1, part_width=width)
    if not (rows and launcher.reads(queries, inputs) and width <= MAX_DEPTH):
        return launcher.fall_back(ops.lightning_index, queries, inputs, cache, spec, step, absorbed, found)
    found_scores, found_keys = found or (None, None)
    chosen = launcher.empty(absorbed.tokens, spec.top_k, dtype=torch.int32)
    most_keys = round_up(step.page_table.shape[1] * rows.page_size, KEY_BLOCK)
    slab_tokens = max(SCORES_AT_ONCE // most_keys, 1)
    scores = launcher.empty(min(slab_tokens, absorbed.tokens), most_keys, dtype=torch.int32)
    # The queries and their weights, a block of keys as a panel, and a copy of its rows.
    scratch_floats = heads * LEFT_STRIDE + round_up(heads, LANES) + 2 * KEY_BLOCK * LEFT_STRIDE
    scratch = launcher.empty(launcher.threads, scratch_floats, dtype=torch.float32)

    for first_token in range(0, absorbed.tokens, slab_tokens):
        tokens = min(slab_tokens, absorbed.tokens - first_token)
        slab = Slab(
            first_token=first_token,
            scores=scores,
            scores_stride=most_keys,
            query_starts=step.query_starts,
            lengths=step.lengths,
            requests=absorbed.requests,
            table=KeyTable.of_pages(step),
            top_k=spec.top_k,
            always_scores=found is not None,
        )
        score = ScoreKeys(
            slab,
            shares=-(-_ITEMS_PER_THREAD * launcher.threads // tokens),
            queries=Heads.of(queries),
            head_weights=Heads.of(inputs[:, width:]),
            cache=rows,
            scratch=scratch,
            scratch_stride=scratch_floats,
        )
        launcher.launch(score, tokens * score.shares)
        choose = ChooseKeys(chosen, found_scores, found_keys, slab=slab, page_size=rows.page_size)
        launcher.launch(choose, tokens)
    return chosen
