"""Launches multi-head latent attention (MLA), dense or sparse.

Every token takes the absorbed form. The expanded form rounds differently, so choosing between them would make a
token's result depend on its chunk, or on whether it was first a prompt or an output.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Ints
from headrace.backends.cpu.attention import Keys, Queries, attend, item_tokens_of, plan, plan_step
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.projection import head_linear
from headrace.backends.cpu.views import NO_NORM, NO_ROPE, Cache, Heads, KeyTable, RmsNorm, Rope
from headrace.ops.mla_preprocess import project_down_and_up


class WriteLatents(NamedTuple):
    """An item is a token. It stores the normed latent and the rotated key, and rotates the queries."""

    cache: Cache
    slots: Ints
    kv: Heads
    norm: RmsNorm
    rotated_queries: Heads
    queries: Heads
    rope: Rope


class ListChosen(NamedTuple):
    """An item is a token. It becomes a decode of its own, whose keys are the slots that it chose, with no gaps."""

    slots: Ints
    query_starts: Ints
    lengths: Ints
    chosen: Ints
    top_k: int


def mla_preprocess(
    launcher: Launcher,
    h: Tensor,
    norm: ops.Norm | None,
    weights: ops.MlaWeights,
    cache: Tensor,
    step: ops.Step,
    absorbed: int,
) -> ops.MlaQueries:
    heads, latent, nope = weights.key_up.shape
    rows = Cache.of(launcher, cache, parts=1, part_width=latent)
    if not (rows and launcher.reads(h, weights.kv_norm.weight)):
        return launcher.fall_back(ops.mla_preprocess, h, norm, weights, cache, step, absorbed)
    assert len(h) == len(step.slots)
    projected = project_down_and_up(h, norm, weights)
    q_nope, q_rope = projected.q.tensor_split([nope], dim=2)
    rotated = launcher.empty(*q_rope.shape)
    arguments = WriteLatents(
        rows,
        slots=step.slots,
        kv=Heads.of(projected.kv),
        norm=RmsNorm.of(weights.kv_norm),
        rotated_queries=Heads.of(rotated),
        queries=Heads.of(q_rope),
        rope=Rope.of(weights.rope, step),
    )
    launcher.launch(arguments, len(h))

    q_absorbed = launcher.empty(absorbed, heads, latent)
    head_linear(launcher, q_nope[:absorbed], weights.key_up, q_absorbed)
    return ops.MlaQueries(
        absorbed=q_absorbed,
        nope=q_nope,
        rope=rotated,
        index_queries=projected.index_queries,
        index_inputs=projected.index_inputs,
    )


def absorbed_attention(
    launcher: Launcher,
    q: ops.MlaQueries,
    cache: Tensor,
    scale: float,
    step: ops.Step,
    requests: int,
    chosen: Tensor | None,
    lses: Tensor | None = None,
) -> Tensor:
    tokens, _, latent = q.absorbed.shape
    rows = Cache.of(launcher, cache, parts=1, part_width=latent)
    if not (rows and launcher.reads(q.absorbed, q.rope)):
        return launcher.fall_back(ops.absorbed_attention, q, cache, scale, step, requests, chosen, lses)
    queries = Queries(Heads.of(q.absorbed), rotated=Heads.of(q.rope), norm=NO_NORM, rope=NO_ROPE)
    keys = Keys(rows, KeyTable.of_pages(step), width=rows.width, value_start=0)
    if chosen is None:
        lists = step.shared(plan_step, launcher, requests, tokens, item_tokens_of(queries, keys), rows.page_size)
    else:
        listed = _list_chosen(launcher, chosen[:tokens])
        keys = keys._replace(table=KeyTable(listed.slots, listed.top_k, holds_slots=True))
        lists = plan(launcher, listed.query_starts, listed.lengths, tokens=tokens, item_tokens=1, max_keys=listed.top_k)
    return attend(launcher, queries, keys, lists, scale=scale, lses=lses)


def _list_chosen(launcher: Launcher, chosen: Tensor) -> ListChosen:
    tokens, top_k = chosen.shape
    arguments = ListChosen(
        slots=launcher.empty(tokens, top_k, dtype=torch.int32),
        query_starts=launcher.empty(tokens + 1, dtype=torch.int32),
        lengths=launcher.empty(tokens, dtype=torch.int32),
        chosen=chosen.contiguous(),
        top_k=top_k,
    )
    launcher.launch(arguments, tokens)
    return arguments
