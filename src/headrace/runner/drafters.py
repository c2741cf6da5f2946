"""The device's side of speculative decoding. `ops.drafts` explains the scheme."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace import ops, parallel
from headrace.config import Speculation
from headrace.messages import DROPPED, Plan
from headrace.models.decoder import Decoder


class Drafter(ABC):
    """The hooks of a step, in the order of their calls. Only `prepare` runs outside the graphs."""

    def __init__(self, speculation: Speculation, rows: ops.RequestTable) -> None:
        self._speculation, self._rows, self.width = speculation, rows, speculation.num_speculative_tokens + 1
        self.inputs = rows.seen.new_zeros(len(rows.seen))  # the step's tokens, for the sampler

    def prepare(self, plan: Plan) -> None:
        if plan.grown:
            row, column, page = self._rows.upload(plan.grown, torch.int32).T
            self._rows.pages[row, column] = page

    @abstractmethod
    def propose(self, step: ops.Step, batch: Tensor) -> None:
        """Write the drafts into `step.tokens`."""

    def serve_peers(self) -> None:  # noqa: B027
        """In place of `propose`, when only other replicas draft."""

    def follow(self, step: ops.Step, batch: Tensor, hidden: Tensor) -> None:  # noqa: B027
        """After every forward pass."""

    def accept(self, batch: Tensor, sampled: Tensor, last_hidden: Tensor, drafting: bool) -> None:
        """After every sampling."""
        if drafting:
            ops.accept_drafts(self._rows, batch, self.width, self.inputs[: len(sampled)], sampled)


class NgramDrafter(Drafter):
    def propose(self, step: ops.Step, batch: Tensor) -> None:
        ops.propose_ngrams(self._rows, batch, self.width, self._speculation.prompt_lookup_max, step.tokens)


class MtpDrafter(Drafter):
    def __init__(self, speculation: Speculation, rows: ops.RequestTable, model: Decoder, mesh: parallel.Mesh) -> None:
        super().__init__(speculation, rows)
        self._predictor, self._final_norm, self._mesh = model.predictor, model.norms[-1], mesh
        # Each row's newest hidden state, and a spare row for padding.
        self._carried = self._final_norm.weight.new_zeros(len(rows.seen) + 1, len(self._final_norm.weight))

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        for join in plan.new_requests:
            self._carried[join.row].zero_()

    def propose(self, step: ops.Step, batch: Tensor) -> None:
        width, layout = self.width, self._mesh.layout
        previous = self._carried[self._entry_rows(batch, len(step.tokens))[::width]]
        for index in range(width - 1):
            guess = _every_nth(step, index, width)
            # Replicas that exchange tokens need not all draft, so they send counts.
            guess.peer_tokens = 0 if layout.expert_parallel and layout.dp > 1 else len(previous)
            guess = parallel.localize_decodes(guess, self._mesh, self._rows.page_size)
            logits, previous = self._predictor.predict(self._predictor.inputs(guess.tokens, previous), guess)
            step.tokens[index + 1 :: width] = logits.argmax(1)

    def serve_peers(self) -> None:
        for _ in range(self.width - 1):
            self._predictor.serve_peers()

    def follow(self, step: ops.Step, batch: Tensor, hidden: Tensor) -> None:
        """Guesses were made from the layer's own hidden states. Its cache is to hold the model's."""
        previous = F.pad(ops.rms_norm(hidden, self._final_norm), (0, 0, 1, 0))
        rows, width = self._entry_rows(batch, len(step.last_tokens)), self.width if step.has_drafts else 1
        firsts = torch.where(rows < len(self.inputs), F.pad(step.last_tokens + 1, (1, -1)), len(hidden))
        previous[firsts[::width]] = self._carried[rows[::width]]
        if isinstance(step, parallel.PromptPieces):
            inputs = self._predictor.inputs(step.all_tokens, previous[:-1]).index_select(0, step.own_tokens)
        else:
            inputs = self._predictor.inputs(step.tokens, previous[:-1])
        self._predictor.remember(inputs, step)

    def accept(self, batch: Tensor, sampled: Tensor, last_hidden: Tensor, drafting: bool) -> None:
        super().accept(batch, sampled, last_hidden, drafting)
        rows = self._entry_rows(batch, len(sampled))
        if drafting:
            kept = (sampled.view(-1, self.width) != DROPPED).sum(1)
            newest = torch.arange(0, len(sampled), self.width, device=kept.device) + (kept - 1).clamp(min=0)
            rows, last_hidden = rows[:: self.width], last_hidden[newest]
        self._carried[rows] = ops.rms_norm(last_hidden, self._final_norm)

    def _entry_rows(self, batch: Tensor, entries: int) -> Tensor:
        real = torch.arange(entries, device=batch.device) < batch[0]
        return torch.where(real, batch[1 : 1 + entries], len(self.inputs))


def _every_nth(step: ops.Step, first: int, stride: int) -> ops.Step:
    fields = step.tokens, step.positions, step.slots, step.lengths, step.page_table
    tokens, positions, slots, lengths, table = (
        each[first::stride].clone(memory_format=torch.contiguous_format) for each in fields
    )
    starts, count = F.pad((lengths > 0).cumsum(0, dtype=torch.int32), (1, 0)), len(tokens)
    on_host = step.starts[first::stride], step.counts[first::stride]
    return ops.Step(
        ops.StepShape(count, count, 0), tokens, positions, slots, starts, starts[:-1], lengths, table, *on_host
    )


def make_drafter(
    speculation: Speculation | None, rows: ops.RequestTable, model: Decoder, mesh: parallel.Mesh
) -> Drafter | None:
    if speculation is None:
        return None
    return (
        NgramDrafter(speculation, rows) if speculation.method == "ngram" else MtpDrafter(speculation, rows, model, mesh)
    )
