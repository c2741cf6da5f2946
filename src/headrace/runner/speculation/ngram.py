"""Drafts by prompt lookup: what followed the last time that the sequence ended this way."""

from headrace import ops
from headrace.runner.speculation.base import Drafter


class NgramDrafter(Drafter):
    def propose(self, step: ops.Step) -> None:
        ops.propose_ngrams(self._rows, self._batch, self._width, self._config.prompt_lookup_max, step.tokens)
