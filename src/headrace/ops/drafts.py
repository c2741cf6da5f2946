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
    """Move each entry back by its row's rejected drafts, since the host plans as if there were none."""
    row_ids, starts, counts, last_pages = unpack_batch(batch)
    starts -= rows.settings[row_ids, layout.REJECTED]
    last_pages[:] = rows.pages[row_ids, (starts + counts - 1) // rows.page_size]


@Op
def propose_ngrams(rows: RequestTable, batch: Tensor, width: int, longest: int, tokens: Tensor) -> None:
    """Writes each sequence's drafts into the step's `tokens`: what followed the last time that it ended this way.

    The longest match wins, up to `longest` tokens, and then the latest. What follows repeats if it runs out.
    """
    row_ids, starts, _, _ = unpack_batch(batch).tolist()
    for entry in range(0, len(row_ids), width):
        known = rows.tokens[row_ids[entry], : starts[entry] + 1]
        following = known[_end_of_best_match(known, longest) :]
        drafts = torch.arange(width - 1, device=known.device) % len(following)
        tokens[entry + 1 : entry + width] = following[drafts]


def _end_of_best_match(known: Tensor, longest: int) -> int:
    """The position just after the best earlier occurrence of the sequence's ending, or its last if there is none."""
    earlier = known[:-1]
    for size in range(min(longest, len(earlier)), 0, -1):
        matches = (earlier.unfold(0, size, 1) == known[-size:]).all(1).nonzero()
        if len(matches):
            return int(matches[-1]) + size
    return len(earlier)


@Op
def accept_drafts(rows: RequestTable, batch: Tensor, width: int, inputs: Tensor, sampled: Tensor) -> None:
    """Marks as DROPPED each entry from a sequence's first wrong draft on, and undoes its sampling."""
    row_ids, _, _, _ = unpack_batch(batch).tolist()
    for entry in range(0, len(row_ids), width):
        row = row_ids[entry]
        fed = inputs[entry : entry + width].tolist()
        drawn = sampled[entry : entry + width].tolist()
        kept = 1
        while kept < width and fed[kept] == drawn[kept - 1]:
            kept += 1
        if rows.settings[row, layout.ADJUSTS]:
            for token in drawn[kept:]:
                rows.seen[row, max(token, 0)] -= layout.PER_OUTPUT
        sampled[entry + kept : entry + width] = DROPPED
        rows.settings[row, layout.REJECTED] += width - kept
