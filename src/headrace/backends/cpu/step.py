"""Launches the step builder, and the bookkeeping of drafts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.messages import Plan
from headrace.ops.step import unpack_batch


class BuildStep(NamedTuple):
    tokens: Ints
    positions: Ints
    slots: Ints
    query_starts: Ints
    last_tokens: Ints
    lengths: Ints
    page_table: Ints
    num_tokens: int
    num_requests: int
    batch: Ints
    row_pages: Ints
    row_tokens: Ints
    row_stride: int
    max_pages: int
    page_size: int
    enters_pages: int


class RebaseEntries(NamedTuple):
    batch: Ints
    settings: Ints
    row_pages: Ints
    row_stride: int
    page_size: int


class ProposeNgrams(NamedTuple):
    """An item is a sequence."""

    tokens: Ints
    batch: Ints
    width: int
    longest: int
    row_tokens: Ints
    row_stride: int


class AcceptDrafts(NamedTuple):
    sampled: Ints
    inputs: Ints
    batch: Ints
    width: int
    settings: Ints
    row_stride: int
    seen: Ints
    vocab_stride: int


def build_step(
    launcher: Launcher, rows: ops.RequestTable, batch: Tensor, shape: ops.StepShape, plan: Plan, windowed: bool = False
) -> ops.Step:
    fields: dict[str, Any] = {
        "tokens": launcher.empty(shape.tokens, dtype=torch.int32),
        "positions": launcher.empty(shape.tokens, dtype=torch.int32),
        "slots": launcher.empty(shape.tokens, dtype=torch.int32),
        "query_starts": launcher.empty(shape.requests + 1, dtype=torch.int32),
        "last_tokens": launcher.empty(shape.requests, dtype=torch.int32),
        "lengths": launcher.empty(shape.requests, dtype=torch.int32),
        "page_table": launcher.empty(shape.requests, rows.max_pages, dtype=torch.int32),
    }
    arguments = BuildStep(
        **fields,
        num_tokens=shape.tokens,
        num_requests=shape.requests,
        batch=batch,
        row_pages=rows.page_table(windowed),
        row_tokens=rows.tokens,
        row_stride=rows.tokens.stride(0),
        max_pages=rows.max_pages,
        page_size=rows.page_size,
        enters_pages=not windowed,
    )
    launcher.launch(arguments)
    # References need the true starts, and the plan's leave out rejected drafts. A recording has no plan.
    starts = unpack_batch(batch)[1].tolist() if plan.rows else []
    return ops.Step(shape, **fields, starts=starts, counts=plan.counts)


def rebase_entries(launcher: Launcher, rows: ops.RequestTable, batch: Tensor) -> None:
    arguments = RebaseEntries(
        batch=batch,
        settings=rows.settings,
        row_pages=rows.pages,
        row_stride=rows.tokens.stride(0),
        page_size=rows.page_size,
    )
    launcher.launch(arguments)


def propose_ngrams(
    launcher: Launcher, rows: ops.RequestTable, batch: Tensor, width: int, longest: int, tokens: Tensor
) -> None:
    arguments = ProposeNgrams(
        tokens=tokens,
        batch=batch,
        width=width,
        longest=longest,
        row_tokens=rows.tokens,
        row_stride=rows.tokens.stride(0),
    )
    launcher.launch(arguments, len(tokens) // width)


def accept_drafts(
    launcher: Launcher, rows: ops.RequestTable, batch: Tensor, width: int, inputs: Tensor, sampled: Tensor
) -> None:
    arguments = AcceptDrafts(
        sampled=sampled,
        inputs=inputs,
        batch=batch,
        width=width,
        settings=rows.settings,
        row_stride=rows.tokens.stride(0),
        seen=rows.seen,
        vocab_stride=rows.seen.stride(0),
    )
    launcher.launch(arguments)
