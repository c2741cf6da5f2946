"""Proposing, verifying and rolling back draft tokens.

In a drafting step each sequence has `width` decode entries on its one row: its newest token, then its drafts.
Every entry is sampled as usual, and a draft is accepted if it is what the entry before it sampled. The noise
depends only on seed and position, so the output is exactly that of a run without drafts.
"""

import torch
from torch import Tensor

from headrace.messages import DROPPED
from headrace.ops import request_table as layout
from headrace.ops.dispatch import Op
from headrace.ops.request_table import RequestTable
from headrace.ops.step import unpack_batch


@Op
def rebase_entries(rows: RequestTable, batch: Tensor) -> None:
    """The host plans as if no draft were ever rejected. This takes off those that were."""
    row, start, count, last_page = unpack_batch(batch)
    start -= rows.settings[row, layout.REJECTED]
    last_page[:] = rows.pages[row, (start + count - 1) // rows.page_size]


@Op
def propose_ngrams(rows: RequestTable, batch: Tensor, width: int, longest: int, tokens: Tensor) -> None:
    """Writes each sequence's drafts into the step's `tokens`: what followed the last time that it ended this way.

    The longest match wins, up to `longest` tokens, and then the latest. What follows repeats if it runs out.
    """
    for index, (row, last) in enumerate(unpack_batch(batch)[:2, ::width].T.tolist()):
        known = rows.tokens[row, : last + 1]
        matching, lengths = torch.ones(last, dtype=torch.bool, device=known.device), known.new_zeros(last)
        for back in range(min(longest, last)):
            matching[:back] = False
            matching[back:] &= known[: last - back] == known[last - back]
            lengths += matching
        end = int((lengths == lengths.max()).nonzero().max()) if last else -1
        following = end + 1 + torch.arange(width - 1, device=known.device) % (last - end)
        tokens[index * width + 1 : (index + 1) * width] = known[following]


@Op
def accept_drafts(rows: RequestTable, batch: Tensor, width: int, inputs: Tensor, sampled: Tensor) -> None:
    """Marks as DROPPED each entry from a sequence's first wrong draft on, and undoes its sampling."""
    for index, row in enumerate(unpack_batch(batch)[0, ::width].tolist()):
        entries = slice(index * width, (index + 1) * width)
        drawn, drafts = sampled[entries].tolist(), inputs[entries].tolist()[1:]
        kept = 1 + [*(token == draft for token, draft in zip(drawn, drafts)), False].index(False)
        if rows.settings[row, layout.ADJUSTS]:
            for token in drawn[kept:]:
                rows.seen[row, max(token, 0)] -= layout.PER_OUTPUT
        sampled[entries][kept:] = DROPPED
        rows.settings[row, layout.REJECTED] += width - kept
