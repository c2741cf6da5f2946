"""The second half of a step: logits, tokens and logprobs, and their way back to the host."""

from collections.abc import Callable, Hashable
from functools import partial
from itertools import accumulate, product

import torch
from torch import Tensor

from headrace import device as devices
from headrace import ops
from headrace.messages import Masks, Plan, StepResult
from headrace.models.decoder import Decoder
from headrace.runner.buckets import Buckets
from headrace.runner.forward import Forward
from headrace.runner.logprobs import ROWS_AT_ONCE, LogprobBatch


class Sampler:
    def __init__(
        self, model: Decoder, rows: ops.RequestTable, forward: Forward, buckets: Buckets, num_real_tokens: int
    ) -> None:
        self._model, self._rows, self._forward, self._buckets = model, rows, forward, buckets
        self._num_real_tokens = num_real_tokens
        # Graphs write these two, so their addresses never change.
        self._logits = forward.last_hidden.new_empty(rows.seen.shape)
        self._sampled = rows.seen.new_empty(len(rows.seen))
        self.graphs: dict[Hashable, Callable[[], object]] = {}

    def graph_work(self) -> dict[Hashable, Callable[[], object]]:
        keys = [*product(reversed(self._buckets.requests), (False, True), [False])]
        keys += product(reversed(self._buckets.drafting), (False, True), [True])
        return {key: partial(self._sample, *key) for key in keys}

    def score_prompts(self, plan: Plan, hidden: Tensor | None) -> LogprobBatch:
        batch = LogprobBatch(self._num_real_tokens)
        offsets = [0, *accumulate(plan.counts)] if plan.scorings else []
        for scoring in plan.scorings:
            assert hidden is not None
            entry = scoring.index
            shift = offsets[entry] - plan.starts[entry] - 1  # Position p is predicted by the token before it.
            for first in range(scoring.first, scoring.end, ROWS_AT_ONCE):
                end = min(first + ROWS_AT_ONCE, scoring.end)
                logits, tokens = (
                    self._model.logits(hidden[first + shift : end + shift]),
                    self._rows.tokens[plan.rows[entry]],
                )
                batch.add(logits, tokens[first:end], [(entry, scoring.top)] * (end - first))
        return batch

    def __call__(self, plan: Plan, of_prompts: LogprobBatch, masks: Masks | None) -> Callable[[], StepResult]:
        requests = len(plan.rows)
        if masks:
            self._rows.set_masks(masks)
        if requests and self.graphs:
            self.graphs[self._buckets.fit_entries(requests, plan.drafting), plan.all_argmax, plan.drafting]()
        elif requests:
            self._sample(requests, plan.all_argmax, plan.drafting)
        of_outputs = self._score_outputs(plan)
        wait = devices.download(
            [self._sampled[:requests], *of_outputs.tensors, *of_prompts.tensors], self._logits.device
        )

        def result() -> StepResult:
            downloaded = iter(wait())
            result = StepResult(next(downloaded), dict(of_outputs.read(downloaded)))
            for entry, logprobs in of_prompts.read(downloaded):
                result.prompt_logprobs.setdefault(entry, []).append(logprobs)
            return result

        return result

    def _sample(self, requests: int, all_argmax: bool, drafting: bool) -> None:
        batch, drafter, hidden = self._forward.batch, self._forward.drafter, self._forward.last_hidden[:requests]
        logits = self._model.logits(hidden, out=self._logits[:requests])
        drafts = drafter.inputs[:requests].view(-1, drafter.width) if drafter and drafting else None
        ops.sample(logits[:, : self._num_real_tokens], self._rows, batch, all_argmax, self._sampled, drafts)
        if drafter:
            drafter.accept(batch, self._sampled[:requests], hidden, drafting)

    def _score_outputs(self, plan: Plan) -> LogprobBatch:
        batch, wanted = LogprobBatch(self._num_real_tokens), list(plan.logprobs.items())
        for first in range(0, len(wanted), ROWS_AT_ONCE):
            owners = wanted[first : first + ROWS_AT_ONCE]
            entries = self._rows.upload([entry for entry, _ in owners], torch.int64)
            batch.add(self._logits.index_select(0, entries), self._sampled.index_select(0, entries), owners)
        return batch
