"""Drafts from the checkpoint's multi-token-prediction (MTP) layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace import ops
from headrace.config import Speculation
from headrace.messages import DROPPED, Plan
from headrace.models.decoder import Decoder
from headrace.parallel import ContextSplitter
from headrace.runner.speculation.base import Drafter


class MtpDrafter(Drafter):
    def __init__(
        self, config: Speculation, rows: ops.RequestTable, batch: Tensor, *, model: Decoder, contexts: ContextSplitter
    ) -> None:
        super().__init__(config, rows, batch)
        self._predictor = model.predictor
        self._final_norm = model.norms[-1]
        self._contexts = contexts
        self._spare_row = len(rows.tokens)  # Padding reads and writes this one.
        # The hidden state of each row's newest computed token, after the final norm.
        norm_weight = self._final_norm.weight
        self._carried = norm_weight.new_zeros(self._spare_row + 1, len(norm_weight), dtype=self._predictor.dtype)

    def prepare(self, plan: Plan) -> None:
        super().prepare(plan)
        for request in plan.new_requests:
            self._carried[request.row].zero_()

    def propose(self, step: ops.Step) -> None:
        width = self._width
        previous = self._carried[self._entry_rows(len(step.tokens))[::width]]
        for index in range(width - 1):
            guess = _every_nth_decode(step, first=index, stride=width)
            guess.peer_tokens = self._sequences_in(step.peer_tokens)
            guess = self._contexts.localize(guess)
            inputs = self._predictor.inputs(guess.tokens, previous)
            logits, previous = self._predictor.predict(inputs, guess)
            step.tokens[index + 1 :: width] = logits.argmax(1)

    def serve_peers(self, peer_tokens: int) -> None:
        for _ in range(self._width - 1):
            self._predictor.serve_peers(self._sequences_in(peer_tokens))

    def after_forward(self, step: ops.Step, hidden: Tensor) -> None:
        """Rewrite the layer's cache from the model's hidden states, since drafts were made from its own."""
        # Each token takes the state of the token before it. The last row is a spare, for padding.
        previous = F.pad(ops.rms_norm(hidden, self._final_norm), (0, 0, 1, 0))
        # A sequence's first token in the step takes the state that an earlier step left.
        rows = self._entry_rows(len(step.last_tokens))
        first_tokens = F.pad(step.last_tokens + 1, (1, -1))
        first_tokens = torch.where(rows == self._spare_row, len(hidden), first_tokens)
        width = self._width if step.has_drafts else 1
        previous[first_tokens[::width]] = self._carried[rows[::width]]
        inputs = self._predictor.inputs(step.context.all_tokens(step), previous[:-1])
        self._predictor.write_cache(step.context.own_rows(inputs), step)

    def after_sampling(self, sampled: Tensor, last_hidden: Tensor, drafting: bool) -> None:
        super().after_sampling(sampled, last_hidden, drafting)
        rows = self._entry_rows(len(sampled))
        if drafting:
            kept = (sampled.view(-1, self._width) != DROPPED).sum(1)
            first_entries = torch.arange(0, len(sampled), self._width, device=sampled.device)
            last_hidden = last_hidden[first_entries + (kept - 1).clamp(min=0)]
            rows = rows[:: self._width]
        self._carried[rows] = ops.rms_norm(last_hidden, self._final_norm)

    def _sequences_in(self, entries: int) -> int:
        """The most sequences with drafts that a step of so many entries holds."""
        return entries // self._width

    def _entry_rows(self, entries: int) -> Tensor:
        """The row of each entry in the batch buffer, and the spare row for padding."""
        is_real = torch.arange(entries, device=self._batch.device) < self._batch[0]
        return torch.where(is_real, self._batch[1 : 1 + entries], self._spare_row)


def _every_nth_decode(step: ops.Step, *, first: int, stride: int) -> ops.Step:
    """A step of one entry from each sequence of a drafting step."""

    def pick(values: Tensor) -> Tensor:
        return values[first::stride].clone(memory_format=torch.contiguous_format)

    lengths = pick(step.lengths)
    query_starts = F.pad((lengths > 0).cumsum(0, dtype=torch.int32), (1, 0))
    return ops.Step(
        shape=ops.StepShape.of_decodes(len(lengths)),
        tokens=pick(step.tokens),
        positions=pick(step.positions),
        slots=pick(step.slots),
        query_starts=query_starts,
        last_tokens=query_starts[:-1],
        lengths=lengths,
        page_table=pick(step.page_table),
        starts=step.starts[first::stride],
        counts=step.counts[first::stride],
    )
