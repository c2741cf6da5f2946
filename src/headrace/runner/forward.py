"""The first half of a step: from a plan to the hidden state of each request's last token."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import add

import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from headrace import ops, parallel
from headrace.messages import BatchSize, NewRequest, Plan
from headrace.models.decoder import Decoder
from headrace.runner.buckets import Buckets
from headrace.runner.drafters import Drafter


class Forward:
    def __init__(
        self,
        model: Decoder,
        rows: ops.RequestTable,
        mesh: parallel.Mesh,
        buckets: Buckets,
        last_hidden: Tensor,
        drafter: Drafter | None,
    ) -> None:
        self._model, self._rows, self._mesh, self._buckets, self.drafter = model, rows, mesh, buckets, drafter
        # Graphs read and write these two, so their addresses never change.
        self.batch = last_hidden.new_zeros(1 + 4 * len(last_hidden), dtype=torch.int32)
        self.last_hidden = last_hidden
        self.graphs: dict[Hashable, Callable[[], object]] = {}
        self._new_requests: dict[int, NewRequest] = {}

    def graph_work(self) -> dict[Hashable, Callable[[], object]]:
        keys = [
            (shape, False) for shape in self._buckets.shapes() if not shape.prefills or self._mesh.context.size == 1
        ]
        keys += [(ops.StepShape(size, size, 0), True) for size in reversed(self._buckets.drafting)]
        return {
            (shape, drafts): partial(self._compute, shape, Plan(drafting=drafts), shape.tokens)
            for shape, drafts in keys
        }

    def __call__(self, plan: Plan, peers: Sequence[BatchSize]) -> Tensor | None:
        """Leaves the plan in `batch`, and returns every token's hidden state if the plan has prompts to score.

        Replicas that exchange tokens for their experts pass each other's extents, and all take the same path.
        """
        for join in plan.new_requests:
            self._rows.join(join)
        if self.drafter:
            self.drafter.prepare(plan)
        batch_sizes = [plan.batch_size, *peers]
        if self._mesh.context.size == 1:
            return self._run(plan, batch_sizes)
        # Under context parallelism decodes and prompts communicate differently, so each gets a pass.
        self._new_requests |= {join.row: join for join in plan.new_requests}
        decodes, prompts, hidden = _entries(plan, 0, plan.num_decodes), _entries(plan, plan.num_decodes, None), []
        if any(batch_size.decodes for batch_size in batch_sizes):
            hidden.append(self._run(decodes, [replace(each, tokens=each.decodes, prefills=0) for each in batch_sizes]))
        if prompts.rows:
            self._upload(prompts)
            step = parallel.cut_prompts(
                prompts, [self._new_requests[row].pages for row in prompts.rows], self._mesh, self._rows
            )
            hidden.append(self._finish(step, self.last_hidden[plan.num_decodes :]))
            self._upload(plan)
        elif any(batch_size.prefills for batch_size in batch_sizes):
            self._model.serve_peers(0)
        return torch.cat([part for part in hidden if part is not None]) if plan.scorings else None

    def _upload(self, plan: Plan) -> None:
        if plan.rejected:
            ops.pack_batch(replace(plan, starts=list(map(add, plan.starts, plan.rejected))), self.batch)
            ops.rebase_entries(self._rows, self.batch)
        else:
            ops.pack_batch(plan, self.batch)

    def _run(self, plan: Plan, batch_sizes: list[BatchSize]) -> Tensor | None:
        self._upload(plan)
        tokens, decodes, prompts, eager, drafting = map(max, zip(*map(astuple, batch_sizes)))
        eager = eager or (drafting and len(batch_sizes) > 1)  # No one graph serves replicas with and without drafts.
        if (
            self.graphs
            and not eager
            and (bucket := self._buckets.fit(ops.StepShape(tokens, decodes, prompts), drafting))
        ):
            self.graphs[bucket, drafting]()
            return None
        if self.drafter and drafting and not plan.drafting:
            self.drafter.serve_peers()
        peer_tokens = 0 if prompts else tokens
        if not plan.rows:
            self._model.serve_peers(peer_tokens)
            return None
        shape = ops.StepShape(plan.num_tokens, plan.num_decodes, len(plan.rows) - plan.num_decodes)
        return self._compute(shape, plan, peer_tokens)

    def _compute(self, shape: ops.StepShape, plan: Plan, peer_tokens: int) -> Tensor:
        step = ops.build_step(self._rows, self.batch, shape, plan)
        step.peer_tokens, step.has_drafts = peer_tokens, plan.drafting
        if self.drafter and plan.drafting:
            self.drafter.propose(step, self.batch)
            self.drafter.inputs[: shape.tokens].copy_(step.tokens)
        return self._finish(parallel.localize_decodes(step, self._mesh, self._rows.page_size), self.last_hidden)

    def _finish(self, step: ops.Step, last_hidden: Tensor) -> Tensor:
        hidden, last_tokens = self._model(step), step.last_tokens[: len(last_hidden)]
        ops.take_rows(hidden, last_tokens, out=last_hidden[: len(last_tokens)])
        if self.drafter:
            self.drafter.follow(step, self.batch, hidden)
        return hidden


def _entries(plan: Plan, first: int, end: int | None) -> Plan:
    lists = {name: getattr(plan, name)[first:end] for name in ("rows", "starts", "counts", "last_pages", "rejected")}
    return Plan(**lists, num_decodes=lists["counts"].count(1), num_tokens=sum(lists["counts"]), drafting=plan.drafting)
