"""Steps under context parallelism, where page i of a sequence is on context rank i mod W.

Decodes stay put: each rank attends to the pages that it holds. Prompts borrow: each layer's pages are
gathered into a scratch cache, on which the ordinary ops run. A page's id is its place on its rank times W,
plus that rank.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace import ops
from headrace.messages import Plan
from headrace.parallel.mesh import Mesh

FOREIGN = -2  # the slot of a real token whose page is on another rank


@dataclass(kw_only=True)
class LocalDecodes(ops.Step):
    """Lengths, slots and the page table are this rank's; positions are still the sequence's."""

    mesh: Mesh


def localize_decodes(step: ops.Step, mesh: Mesh, page_size: int) -> ops.Step:
    rank, ranks = mesh.context.rank, mesh.context.size
    if ranks == 1:
        return step
    stripe = ranks * page_size
    lengths = step.lengths // stripe * page_size + (step.lengths % stripe - rank * page_size).clamp(0, page_size)
    own = step.slots // stripe * page_size + step.slots % page_size
    slots = torch.where(step.slots < 0, -1, torch.where(step.positions // page_size % ranks == rank, own, FOREIGN))
    ends = [start + 1 for start in step.starts]
    starts = [end // stripe * page_size + min(max(end % stripe - rank * page_size, 0), page_size) - 1 for end in ends]
    table = F.pad(step.page_table, (0, ranks))[:, rank::ranks] // ranks
    return LocalDecodes(**vars(replace(step, slots=slots, lengths=lengths, page_table=table, starts=starts)), mesh=mesh)


@dataclass(kw_only=True)
class PromptPieces(ops.Step):
    """This prefill context rank's pieces of the prompts, each as a request of its own on the scratch cache."""

    mesh: Mesh
    all_tokens: Tensor  # the whole step's, in the plan's order
    own_tokens: Tensor  # which of those are this rank's
    most_tokens: int  # on any rank
    gathered_order: Tensor  # where each token of the whole step lies after an all-gather
    all_slots: Tensor  # in the scratch cache
    scratch_pages: int
    lent_pages: Tensor  # this rank's pages of cached context, padded to the same count on every rank
    kept_tokens: Tensor  # the new tokens whose pages are this rank's,
    kept_slots: Tensor  # and their slots in the real cache

    def gather_tokens(self, rows: Tensor) -> Tensor:
        """A row for each of this rank's tokens -> a row for each of the step's."""
        if self.mesh.pcp.size > 1:
            padded = rows.new_empty(self.most_tokens, *rows.shape[1:])
            padded[: len(rows)] = rows
            rows = self.mesh.pcp.all_gather(padded)
        return rows.index_select(0, self.gathered_order)


class _Piece(NamedTuple):
    request: int
    first_token: int  # in the whole step
    start: int
    tokens: int


def _pieces(plan: Plan, rank: int, ranks: int) -> list[_Piece]:
    """Of 2 * ranks equal pieces, one from each end, which evens out causal attention's work."""
    pieces, first_token = [], 0
    for request, (start, count) in enumerate(zip(plan.starts, plan.counts)):
        cuts = list(pairwise(count * index // (2 * ranks) for index in range(2 * ranks + 1)))
        for low, high in [cuts[rank], cuts[-1 - rank]] if ranks > 1 else [(0, count)]:
            if high > low:
                pieces.append(_Piece(request, first_token + low, start + low, high - low))
        first_token += count
    # A rank with nothing to do repeats a token, so that no op has to handle an empty step.
    return sorted(pieces, key=lambda piece: (piece.tokens > 1, piece.start == 0)) or [_Piece(0, 0, plan.starts[0], 1)]


def _ranges(starts: list[int], counts: list[int]) -> np.ndarray:
    return np.concatenate([np.arange(start, start + count) for start, count in zip(starts, counts)])


def _scratch_table(
    plan: Plan, pages: list[list[int]], mesh: Mesh, rows: ops.RequestTable
) -> tuple[np.ndarray, list[int], int]:
    """Each request's pages in the scratch cache: the lent ones rank by rank, and then the new ones."""
    ranks, size = mesh.context.size, rows.page_size
    cached = [pages[request][: -(-start // size)] for request, start in enumerate(plan.starts)]
    # Requests that share a prefix share its pages here too.
    lent = [sorted({page for held in cached for page in held[rank::ranks]}) for rank in range(ranks)]
    most = max(map(len, lent))
    table, used = np.zeros((len(cached), rows.max_pages), np.int32), ranks * most
    for request, (held, start, count) in enumerate(zip(cached, plan.starts, plan.counts)):
        for rank in range(ranks):
            table[request, rank : len(held) : ranks] = rank * most + np.searchsorted(lent[rank], held[rank::ranks])
        fresh = -(-(start + count) // size) - len(held)
        table[request, len(held) : len(held) + fresh] = np.arange(used, used + fresh)
        used += fresh
    mine = [page // ranks for page in lent[mesh.context.rank]]
    return table, mine + [0] * (most - len(mine)), used


def cut_prompts(plan: Plan, pages: list[list[int]], mesh: Mesh, rows: ops.RequestTable) -> PromptPieces:
    """Built on the host, for a plan without decodes whose entries have these pages."""
    size, ranks = rows.page_size, mesh.context.size
    table, lent, scratch_pages = _scratch_table(plan, pages, mesh, rows)
    requests, positions = np.repeat(np.arange(len(pages)), plan.counts), _ranges(plan.starts, plan.counts)
    all_slots = table[requests, positions // size] * size + positions % size
    real_pages = np.concatenate(
        [
            np.array(held)[np.arange(start, start + count) // size]
            for held, start, count in zip(pages, plan.starts, plan.counts)
        ]
    )
    kept = np.flatnonzero(positions // size % ranks == mesh.context.rank)

    by_rank = [_pieces(plan, rank, mesh.pcp.size) for rank in range(mesh.pcp.size)]
    tokens_by_rank = [_ranges([p.first_token for p in pieces], [p.tokens for p in pieces]) for pieces in by_rank]
    most, order = max(map(len, tokens_by_rank)), np.empty(len(positions), np.int64)
    for rank, tokens in enumerate(tokens_by_rank):
        order[tokens] = rank * most + np.arange(len(tokens))
    pieces, own = by_rank[mesh.pcp.rank], tokens_by_rank[mesh.pcp.rank]
    starts, counts = [piece.start for piece in pieces], [piece.tokens for piece in pieces]
    query_starts = np.array([0, *accumulate(counts)])

    def upload(values: np.ndarray | list[int]) -> Tensor:
        return rows.upload(values, torch.int32)

    all_tokens = rows.tokens[upload(np.array(plan.rows)[requests]), upload(positions)]
    own_tokens = upload(own)
    return PromptPieces(
        ops.StepShape(len(own), counts.count(1), len(counts) - counts.count(1)),
        tokens=all_tokens.index_select(0, own_tokens),
        positions=upload(positions[own]),
        slots=upload(all_slots[own]),
        query_starts=upload(query_starts),
        last_tokens=upload(np.cumsum(plan.counts) - 1),  # in the whole step, which is what the model returns
        lengths=upload(np.add(starts, counts)),
        page_table=upload(table[[piece.request for piece in pieces]]),
        starts=starts,
        counts=counts,
        mesh=mesh,
        all_tokens=all_tokens,
        own_tokens=own_tokens,
        most_tokens=most,
        gathered_order=upload(order),
        all_slots=upload(all_slots),
        scratch_pages=scratch_pages,
        lent_pages=upload(lent),
        kept_tokens=upload(kept),
        kept_slots=upload(real_pages[kept] // ranks * size + positions[kept] % size),
    )
