"""The hooks that a step calls for speculation, and what every method of drafting shares."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from headrace import ops
from headrace.config import Speculation
from headrace.messages import Plan
from headrace.runner.request_table import pack_batch, set_pages


class DraftLimits(NamedTuple):
    sequences: int  # the most in a step with drafts
    width: int  # entries for each of them: its newest token, and then its drafts


def draft_limits(config: Speculation | None, max_seqs: int) -> DraftLimits:
    if config is None:
        return DraftLimits(sequences=0, width=1)
    return DraftLimits(sequences=min(config.disable_by_batch_size, max_seqs), width=config.num_speculative_tokens + 1)


class Speculator:
    """The hooks, in the order of their calls. This class serves an engine that never drafts."""

    def __init__(self, rows: ops.RequestTable, batch: Tensor) -> None:
        self._rows = rows
        self._batch = batch

    def warm_up(self) -> None:
        """Launch the kernels that no graph holds."""

    def prepare(self, plan: Plan) -> None:
        """Begin a step, once its new requests are in their rows."""

    def upload_batch(self, plan: Plan) -> None:
        """Put a plan's entries in the batch buffer, at their true positions."""
        pack_batch(plan, self._batch)

    # Graphs hold the rest.

    def serve_peers(self, peer_tokens: int) -> None:
        """Join the collectives of other replicas' drafting, in a step in which this one has no drafts."""

    def add_drafts(self, step: ops.Step) -> None:
        """Write the drafts into `step.tokens`, if the step has any."""

    def after_forward(self, step: ops.Step, hidden: Tensor) -> None:
        """Take note of every token's hidden state."""

    def drafted_tokens(self, entries: int, drafting: bool) -> Tensor | None:
        """A drafting step's tokens as [sequences, width], which penalties must count."""
        return None

    def after_sampling(self, sampled: Tensor, last_hidden: Tensor, drafting: bool) -> None:
        """Verify the drafts, and drop each token that follows a wrong one."""


class Drafter(Speculator, ABC):
    """Verifies drafts, and rolls back those that were wrong. A subclass proposes them."""

    def __init__(self, config: Speculation, rows: ops.RequestTable, batch: Tensor) -> None:
        super().__init__(rows, batch)
        self._config = config
        self._width = config.num_speculative_tokens + 1
        self._step_tokens = batch.new_zeros(len(rows.tokens))  # outlives the forward graph, for the sampling graph

    @abstractmethod
    def propose(self, step: ops.Step) -> None:
        """Write the drafts into `step.tokens`."""

    def warm_up(self) -> None:
        ops.rebase_entries(self._rows, self._batch)

    def prepare(self, plan: Plan) -> None:
        set_pages(self._rows.pages, plan.new_pages)

    def upload_batch(self, plan: Plan) -> None:
        if not plan.rejected:
            pack_batch(plan, self._batch)
            return
        # Only the device knows of the latest rejections. The host adds back those that it knows of, and the device
        # takes off all.
        starts = [start + rejected for start, rejected in zip(plan.starts, plan.rejected)]
        pack_batch(replace(plan, starts=starts), self._batch)
        ops.rebase_entries(self._rows, self._batch)

    def add_drafts(self, step: ops.Step) -> None:
        if step.has_drafts:
            self.propose(step)
            self._step_tokens[: len(step.tokens)].copy_(step.tokens)

    def drafted_tokens(self, entries: int, drafting: bool) -> Tensor | None:
        if not drafting:
            return None
        return self._step_tokens[:entries].view(-1, self._width)

    def after_sampling(self, sampled: Tensor, last_hidden: Tensor, drafting: bool) -> None:
        if drafting:
            ops.accept_drafts(self._rows, self._batch, self._width, self._step_tokens[: len(sampled)], sampled)
