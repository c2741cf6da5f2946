"""The first half of a step: from a plan to the hidden state of each request's last token."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from headrace import ops, parallel
from headrace.messages import Extent, Join, Plan
from headrace.models.decoder import Decoder
from headrace.runner.buckets import Buckets


class Forward:
    def __init__(
        self, model: Decoder, rows: ops.Rows, grid: parallel.Grid, buckets: Buckets, last_hidden: Tensor
    ) -> None:
        self._model, self._rows, self._grid, self._buckets = model, rows, grid, buckets
        # Graphs read and write these two, so their addresses never change.
        self.batch = last_hidden.new_zeros(1 + 4 * len(last_hidden), dtype=torch.int32)
        self.last_hidden = last_hidden
        self.graphs: dict[Hashable, Callable[[], object]] = {}
        self._joins: dict[int, Join] = {}

    def graph_work(self) -> dict[Hashable, Callable[[], object]]:
        shapes = [shape for shape in self._buckets.shapes() if not shape.prompts or self._grid.context.size == 1]
        return {shape: partial(self._compute, shape, Plan(), shape.tokens) for shape in shapes}

    def __call__(self, plan: Plan, peers: Sequence[Extent]) -> Tensor | None:
        """Leaves the plan in `batch`, and returns every token's hidden state if the plan has prompts to score.

        Replicas that exchange tokens for their experts pass each other's extents, and all take the same path.
        """
        for join in plan.joins:
            self._rows.join(join)
        extents = [plan.extent, *peers]
        if self._grid.context.size == 1:
            return self._run(plan, extents)
        # Under context parallelism decodes and prompts communicate differently, so each gets a pass.
        self._joins |= {join.row: join for join in plan.joins}
        decodes, prompts, hidden = _entries(plan, 0, plan.num_decodes), _entries(plan, plan.num_decodes, None), []
        if most := max(extent.decodes for extent in extents):
            hidden.append(self._run(decodes, [Extent(most, most, 0, any(extent.eager for extent in extents))]))
        if prompts.rows:
            step = parallel.cut_prompts(
                prompts, [self._joins[row].pages for row in prompts.rows], self._grid, self._rows
            )
            hidden.append(self._finish(step, self.last_hidden[plan.num_decodes :]))
            ops.pack_batch(plan, self.batch)
        elif any(extent.prompts for extent in extents):
            self._model.serve_peers(0)
        return torch.cat([part for part in hidden if part is not None]) if plan.scorings else None

    def _run(self, plan: Plan, extents: list[Extent]) -> Tensor | None:
        ops.pack_batch(plan, self.batch)
        tokens, decodes, prompts, eager = map(max, zip(*((e.tokens, e.decodes, e.prompts, e.eager) for e in extents)))
        if self.graphs and not eager and (bucket := self._buckets.fit(ops.StepShape(tokens, decodes, prompts))):
            self.graphs[bucket]()
            return None
        peer_tokens = 0 if prompts else tokens
        if not plan.rows:
            self._model.serve_peers(peer_tokens)
            return None
        shape = ops.StepShape(plan.num_tokens, plan.num_decodes, len(plan.rows) - plan.num_decodes)
        return self._compute(shape, plan, peer_tokens)

    def _compute(self, shape: ops.StepShape, plan: Plan, peer_tokens: int) -> Tensor:
        step = ops.build_step(self._rows, self.batch, shape, plan)
        step.peer_tokens = peer_tokens
        if self._grid.context.size > 1:
            step = parallel.localise_decodes(step, self._grid, self._rows.page_size)
        return self._finish(step, self.last_hidden)

    def _finish(self, step: ops.Step, last_hidden: Tensor) -> Tensor:
        hidden, last_tokens = self._model(step), step.last_tokens[: len(last_hidden)]
        ops.take_rows(hidden, last_tokens, out=last_hidden[: len(last_tokens)])
        return hidden


def _entries(plan: Plan, first: int, end: int | None) -> Plan:
    counts = plan.counts[first:end]
    return Plan(
        plan.rows[first:end], plan.starts[first:end], counts, plan.last_pages[first:end], counts.count(1), sum(counts)
    )
