"""Prefills under context parallelism: each layer's pages are gathered into a scratch cache, for the ordinary ops.

Prefill context ranks also split the new tokens. A rank's pieces of a prompt run as requests of their own.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace import ops
from headrace.backends.copies import upload_values
from headrace.kv_cache.shard_map import PageStripes
from headrace.messages import Plan
from headrace.parallel.mesh import Mesh


@dataclass(kw_only=True)
class PrefillContext(ops.Context):
    """Below, the whole step means the tokens of every prefill context rank, in the order of the plan."""

    mesh: Mesh
    token_ids: Tensor  # of the whole step
    scratch_slots: Tensor  # of the whole step
    own_tokens: Tensor  # which of the whole step's tokens this rank computes
    most_tokens: int  # that any rank computes
    gathered_order: Tensor  # where each token of the whole step lies after an all-gather
    scratch_pages: int
    lent_pages: Tensor  # this rank's pages of cached context, padded to the same count on every rank
    kept_tokens: Tensor  # which of the whole step's tokens have their pages on this rank
    kept_slots: Tensor  # their slots in the real cache

    def all_tokens(self, step: ops.Step) -> Tensor:
        return self.token_ids

    def own_rows(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.own_tokens)

    def gather_rows(self, rows: Tensor) -> Tensor:
        if self.mesh.pcp.size > 1:
            padded = rows.new_empty(self.most_tokens, *rows.shape[1:])
            padded[: len(rows)] = rows
            rows = self.mesh.pcp.all_gather(padded)
        return rows.index_select(0, self.gathered_order)

    def open_cache(self, pages: Tensor) -> Tensor:
        scratch = pages.new_empty(self.scratch_pages, *pages.shape[1:])
        if gathered := len(self.lent_pages) * self.mesh.context.size:
            self.mesh.context.all_gather(pages[self.lent_pages], out=scratch[:gathered])
        return scratch

    def commit_cache(self, cache: Tensor, pages: Tensor, step: ops.Step) -> None:
        """Add the other ranks' new tokens to the scratch cache, and keep those whose pages are here."""
        rows = self.gather_rows(cache[_index_of(step.slots, cache)])
        if self.mesh.pcp.size > 1:
            cache[_index_of(self.scratch_slots, cache)] = rows
        pages[_index_of(self.kept_slots, pages)] = rows[self.kept_tokens]

    def gqa_attention(self, qkv: Tensor, pages: Tensor, spec: ops.GqaSpec, step: ops.Step) -> Tensor:
        cache = self.open_cache(pages)
        ops.gqa_write(qkv, cache, spec, step)
        self.commit_cache(cache, pages, step)
        return ops.gqa_attention(qkv, cache, spec, step)


def _index_of(slots: Tensor, cache: Tensor) -> tuple[Tensor, slice, Tensor]:
    page_size = cache.shape[2]
    return slots // page_size, slice(None), slots % page_size


class _Piece(NamedTuple):
    request: int
    first_token: int  # in the whole step
    start: int  # in its sequence
    tokens: int


class _Scratch(NamedTuple):
    """The scratch cache holds the cached pages, rank by rank, and then the new ones."""

    page_table: np.ndarray
    num_pages: int
    lent_pages: list[int]


def split_prefills(plan: Plan, pages: list[list[int]], *, mesh: Mesh, rows: ops.RequestTable) -> ops.Step:
    """This rank's step, for a plan without decodes whose entries have these pages."""

    def upload(values: np.ndarray | list[int]) -> Tensor:
        return upload_values(values, torch.int32, rows.device)

    page_size = rows.page_size
    stripes = mesh.stripes
    scratch = _lay_out_scratch(plan, pages, stripes=stripes, rows=rows)

    # Where each token of the whole step goes.
    requests = np.repeat(np.arange(len(pages)), plan.counts)
    positions = _ranges(plan.starts, plan.counts)
    logical_pages, offsets = np.divmod(positions, page_size)
    scratch_slots = scratch.page_table[requests, logical_pages] * page_size + offsets
    table_starts = np.cumsum([0, *map(len, pages)])[requests]
    real_pages = np.concatenate(pages)[table_starts + logical_pages]
    real_slots = stripes.local_page(real_pages) * page_size + offsets
    kept = np.flatnonzero(stripes.holds(real_pages))

    # Which rank computes it.
    pieces_by_rank = [_pieces(plan, rank, mesh.pcp.size) for rank in range(mesh.pcp.size)]
    tokens_by_rank = [_tokens_of(pieces) for pieces in pieces_by_rank]
    most_tokens = max(map(len, tokens_by_rank))
    gathered_order = np.empty(len(positions), np.int64)
    for rank, tokens in enumerate(tokens_by_rank):
        gathered_order[tokens] = rank * most_tokens + np.arange(len(tokens))
    own = tokens_by_rank[mesh.pcp.rank]

    context = PrefillContext(
        mesh=mesh,
        token_ids=rows.tokens[upload(np.array(plan.rows)[requests]), upload(positions)],
        scratch_slots=upload(scratch_slots),
        own_tokens=upload(own),
        most_tokens=most_tokens,
        gathered_order=upload(gathered_order),
        scratch_pages=scratch.num_pages,
        lent_pages=upload(scratch.lent_pages),
        kept_tokens=upload(kept),
        kept_slots=upload(real_slots[kept]),
    )
    pieces = pieces_by_rank[mesh.pcp.rank]
    starts = [piece.start for piece in pieces]
    counts = [piece.tokens for piece in pieces]
    decodes = counts.count(1)
    step = ops.Step(
        shape=ops.StepShape(tokens=len(own), decodes=decodes, prefills=len(pieces) - decodes),
        tokens=context.own_rows(context.token_ids),
        positions=upload(positions[own]),
        slots=upload(scratch_slots[own]),
        query_starts=upload([0, *accumulate(counts)]),
        last_tokens=upload(np.cumsum(plan.counts) - 1),  # in the whole step, which is what the model returns
        lengths=upload(np.add(starts, counts)),
        page_table=upload(scratch.page_table[[piece.request for piece in pieces]]),
        starts=starts,
        counts=counts,
    )
    step.context = context
    return step


def _lay_out_scratch(plan: Plan, pages: list[list[int]], *, stripes: PageStripes, rows: ops.RequestTable) -> _Scratch:
    cached = [own[: -(-start // rows.page_size)] for own, start in zip(pages, plan.starts)]
    # Requests that share a prefix share its pages here too.
    distinct = sorted(set(chain.from_iterable(cached)))
    lent = [list(filter(stripes._replace(rank=rank).holds, distinct)) for rank in range(stripes.ranks)]
    most_lent = max(map(len, lent))
    scratch_page: dict[int, int] = {}
    for rank, held in enumerate(lent):
        scratch_page |= {page: rank * most_lent + index for index, page in enumerate(held)}

    table = np.zeros((len(cached), rows.max_pages), np.int32)
    used = stripes.ranks * most_lent
    for request, own in enumerate(cached):
        table[request, : len(own)] = [scratch_page[page] for page in own]
        end = -(-(plan.starts[request] + plan.counts[request]) // rows.page_size)
        new_pages = end - len(own)
        table[request, len(own) : end] = np.arange(used, used + new_pages)
        used += new_pages

    own_lent = [stripes.local_page(page) for page in lent[stripes.rank]]
    padding = [0] * (most_lent - len(own_lent))
    return _Scratch(page_table=table, num_pages=used, lent_pages=own_lent + padding)


def _pieces(plan: Plan, rank: int, ranks: int) -> list[_Piece]:
    """A rank's pieces of every prompt, in a step's order: decode, extend, prefill."""
    pieces = []
    first_token = 0
    for request, (start, count) in enumerate(zip(plan.starts, plan.counts)):
        for low, high in _zigzag(count, rank, ranks):
            if high > low:
                pieces.append(_Piece(request, first_token=first_token + low, start=start + low, tokens=high - low))
        first_token += count
    if not pieces:  # The rank repeats a token, so that no op has to handle an empty step.
        return [_Piece(request=0, first_token=0, start=plan.starts[0], tokens=1)]
    return sorted(pieces, key=lambda piece: (piece.tokens > 1, piece.start == 0))


def _zigzag(count: int, rank: int, ranks: int) -> list[tuple[int, int]]:
    """Of 2 * ranks equal pieces, one from each end, which evens out causal attention's work."""
    if ranks == 1:
        return [(0, count)]
    cuts = list(pairwise(count * index // (2 * ranks) for index in range(2 * ranks + 1)))
    return [cuts[rank], cuts[-1 - rank]]


def _tokens_of(pieces: list[_Piece]) -> np.ndarray:
    return _ranges((piece.first_token for piece in pieces), (piece.tokens for piece in pieces))


def _ranges(starts: Iterable[int], counts: Iterable[int]) -> np.ndarray:
    return np.concatenate([np.arange(start, start + count) for start, count in zip(starts, counts)])
