"""`Step`: all that the layers need to know about a batch, built once from the rows on the device."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from headrace.messages import Plan
from headrace.ops.dispatch import Op
from headrace.ops.request_table import RequestTable

if TYPE_CHECKING:
    from headrace.ops.context import Context

T = TypeVar("T")


class StepShape(NamedTuple):
    """Upper bounds that fix every tensor's size. A graph's are padded, an eager step's exact."""

    tokens: int
    decodes: int  # requests with one token
    prefills: int  # requests with more

    @property
    def requests(self) -> int:
        return self.decodes + self.prefills

    @classmethod
    def of_decodes(cls, requests: int) -> "StepShape":
        return cls(tokens=requests, decodes=requests, prefills=0)


class Span(NamedTuple):
    """A request's place in a step, as the host knows it."""

    request: int
    tokens: slice
    start: int  # the position of its first token
    end: int


class StateSlots(NamedTuple):
    """Where a step's recurrent layers read and write their states, which are the pages of the state group.

    A request's last token always saves, and may do so over its source. A slot that `saves` lacks must not change.
    """

    sources: Tensor  # [requests]: the state before each one's first token, or -1 for zeros
    saves: Tensor  # [tokens]: where the state after each token goes, or -1
    run: int = 1  # With drafts, each run of this many requests is one sequence, whose source is the first's.


@dataclass
class Step:
    """Requests are ordered decode, extend, prefill. Padding has length 0 and slot -1. All tensors are int32."""

    shape: StepShape
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: page * page size + offset; negative if the token is not to be cached
    query_starts: Tensor  # [requests + 1]
    last_tokens: Tensor  # [requests]: where in `tokens` each request ends
    lengths: Tensor  # [requests], with this step's tokens
    page_table: Tensor  # [requests, pages]; undefined past each length
    # Host copies of each request's first position and token count. Empty in a graph, which replays for any.
    starts: list[int]
    counts: list[int]
    # Whoever runs the model sets the rest.
    context: "Context" = field(init=False, repr=False)
    chosen: Tensor | None = None  # the latest indexer's choice, for the layers that share it
    peer_tokens: int = 0  # what all replicas pad to when they exchange tokens, or 0 if they send counts
    has_drafts: bool = False  # Decodes then read keys that other entries of this step write.
    window: "Step | None" = None  # the same step on the window group's pages, whose table is junk behind the window
    states: StateSlots | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict)

    def shared(self, derive: Callable[..., T], *args: Hashable) -> T:
        """`derive(step, *args)`, computed by the first layer that asks and reused by the rest."""
        key = (derive, *args)
        if key not in self._derived:
            self._derived[key] = derive(self, *args)
        return self._derived[key]

    def spans(self) -> Iterator[Span]:
        for request, (start, count, end) in enumerate(zip(self.starts, self.counts, accumulate(self.counts))):
            yield Span(request, slice(end - count, end), start, start + count)


def unpack_batch(batch: Tensor) -> Tensor:
    """The batch buffer holds n, and then n each of rows, starts, counts and last pages. Returns those as [4, n]."""
    n = int(batch[0])
    return batch[1 : 1 + 4 * n].view(4, n)


@Op
def build_step(rows: RequestTable, batch: Tensor, shape: StepShape, plan: Plan, windowed: bool = False) -> Step:
    """Derive a step from the batch buffer, and enter each row's newest page in its table.

    With `windowed`, the pages are the window group's, which the host has entered already.
    References never run in graphs, so none pads.
    """
    row, start, count, last_page = unpack_batch(batch)
    lengths = start + count
    size = rows.page_size
    table = rows.page_table(windowed)
    if not windowed:
        table[row, (lengths - 1) // size] = last_page
    query_starts = torch.nn.functional.pad(count.cumsum(0, dtype=torch.int32), (1, 0))
    if shape.prefills:
        owner = torch.repeat_interleave(count)
        token_rows = row[owner]
        indices = torch.arange(len(owner), dtype=torch.int32, device=batch.device)
        positions = indices + (start - query_starts[:-1])[owner]
    else:
        token_rows = row
        positions = start
    return Step(
        shape,
        tokens=rows.tokens[token_rows, positions],
        positions=positions,
        slots=table[token_rows, positions // size] * size + positions % size,
        query_starts=query_starts,
        last_tokens=query_starts[1:] - 1,
        lengths=lengths,
        page_table=table[:, : -(-int(lengths.max()) // size)].index_select(0, row),
        starts=start.tolist(),
        counts=plan.counts,
    )
