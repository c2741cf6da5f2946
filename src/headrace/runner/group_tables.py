"""Gives each step its pages in the window and state groups."""

import torch

from headrace import ops
from headrace.backends.copies import host_buffer
from headrace.kv_cache.layout import CacheLayout
from headrace.messages import NO_STATE, Plan
from headrace.runner.request_table import set_pages


class GroupTables:
    """It does nothing for a model that has only full attention."""

    def __init__(
        self, layout: CacheLayout, rows: ops.RequestTable, *, max_requests: int, max_tokens: int, draft_width: int
    ) -> None:
        self._rows = rows
        self._has_window = "window" in layout.fields
        self._has_states = "state" in layout.fields
        self._draft_width = draft_width
        if self._has_states:
            # Graphs read this, so its address never changes. The saves come first, which keeps them aligned.
            self._max_tokens = -(-max_tokens // 4) * 4
            size = self._max_tokens + max_requests
            self._slots = torch.full((size,), NO_STATE, dtype=torch.int32, device=rows.device)

    def upload(self, plan: Plan) -> None:
        """Send a plan's new window pages, and the states that it reads and saves."""
        if self._has_window:
            set_pages(self._rows.window_pages, plan.window_pages)
        if self._has_states:
            staged = host_buffer(len(self._slots), dtype=torch.int32, device=self._rows.device)
            slots = staged.numpy()
            slots.fill(NO_STATE)
            for token, state in plan.state_saves:
                slots[token] = state
            slots[self._max_tokens : self._max_tokens + len(plan.state_sources)] = plan.state_sources
            self._slots.copy_(staged, non_blocking=True)

    def attach(self, step: ops.Step, batch: torch.Tensor, plan: Plan) -> None:
        """Set `step.window` and `step.states`. Graphs hold this."""
        if self._has_window:
            step.window = ops.build_step(self._rows, batch, step.shape, plan, windowed=True)
            step.window.context = ops.WHOLE_CONTEXT
            step.window.has_drafts = step.has_drafts
        if self._has_states:
            step.states = ops.StateSlots(
                sources=self._slots[self._max_tokens :][: step.shape.requests],
                saves=self._slots[: step.shape.tokens],
                run=self._draft_width if step.has_drafts else 1,
            )
