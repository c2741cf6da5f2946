"""Scores the tokens that a step wants logprobs for, and brings the scores to the host."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.copies import upload_values
from headrace.backends.platform import Download, Platform
from headrace.messages import Plan, TokenLogprobs
from headrace.models.decoder import Decoder

ROWS_AT_ONCE = 128  # bounds the memory that logits and their fp32 copies take


class PendingLogprobs(NamedTuple):
    """The scores of some positions, on their way to the host."""

    owners: list[tuple[int, int]]  # for each position: its plan entry, and how many top tokens that wants
    download: Download

    def wait(self) -> Iterator[tuple[int, TokenLogprobs]]:
        """Each position's plan entry and logprobs."""
        positions = zip(*self.download.wait())
        for (entry, top), (token, logprob, rank, top_tokens, top_logprobs) in zip(self.owners, positions):
            logprobs = TokenLogprobs(
                token=token,
                logprob=logprob,
                rank=rank,
                top_tokens=tuple(top_tokens[:top]),
                top_logprobs=tuple(top_logprobs[:top]),
            )
            yield entry, logprobs


class Scorer:
    def __init__(self, model: Decoder, rows: ops.RequestTable, platform: Platform, num_real_tokens: int) -> None:
        self._model = model
        self._rows = rows
        self._platform = platform
        self._num_real_tokens = num_real_tokens

    def score_prompts(self, plan: Plan, hidden: Tensor | None) -> list[PendingLogprobs]:
        """Start on a plan's prompt logprobs, given every token's hidden state."""
        pending = []
        for scoring in plan.scorings:
            assert hidden is not None, "a step with prompt logprobs runs eagerly"
            entry = scoring.index
            tokens = self._rows.tokens[plan.rows[entry]]
            # From a position to the hidden state that predicts it, which is that of the token before.
            shift = sum(plan.counts[:entry]) - plan.starts[entry] - 1
            for first in range(scoring.first, scoring.end, ROWS_AT_ONCE):
                end = min(first + ROWS_AT_ONCE, scoring.end)
                logits = self._model.logits(hidden[first + shift : end + shift])
                every_row = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
                owners = [(entry, scoring.top)] * len(logits)
                pending.append(self._score(logits, tokens[first:end], every_row, owners=owners))
        return pending

    def score_outputs(self, plan: Plan, logits: Tensor, sampled: Tensor) -> list[PendingLogprobs]:
        """Start on the logprobs of the tokens just sampled."""
        pending = []
        wanted = list(plan.logprobs.items())
        for first in range(0, len(wanted), ROWS_AT_ONCE):
            owners = wanted[first : first + ROWS_AT_ONCE]
            entries = upload_values([entry for entry, _ in owners], torch.int32, logits.device)
            pending.append(self._score(logits, sampled, entries, owners=owners))
        return pending

    def _score(self, logits: Tensor, tokens: Tensor, rows: Tensor, *, owners: list[tuple[int, int]]) -> PendingLogprobs:
        top = min(max(top for _, top in owners), self._num_real_tokens)
        scores = ops.token_logprobs(logits, tokens, rows, top=top, num_real_tokens=self._num_real_tokens)
        return PendingLogprobs(owners, self._platform.download(scores))
