"""Projections with their norm, activation and residual; norms alone; and row look-ups."""

import math

from numba import types

from headrace.backends.cpu.kernels.language import Kernel, called, inlined
from headrace.backends.cpu.kernels.maths import silu
from headrace.backends.cpu.kernels.norms import load_normed, norm_factor, write_normed
from headrace.backends.cpu.kernels.panels import copy_row, multiply_panel
from headrace.backends.cpu.kernels.pointers import copy, head_of, present, stack_buffer
from headrace.backends.cpu.kernels.tiles import Rows, left_offset
from headrace.backends.cpu.kernels.vectors import full, load, store
from headrace.backends.cpu.projection import (
    FIRST_ROW,
    GROUP_WORDS,
    MATRIX,
    MAX_ITEM_TOKENS,
    ROWS,
    STAGED_ROWS,
    AddRmsNorm,
    Project,
    StageInputs,
    TakePackedRows,
    TakeRows,
)
from headrace.backends.cpu.target import LANES, PANEL

_item_sums = stack_buffer(types.float32, MAX_ITEM_TOKENS * PANEL)
_GATES = PANEL // 2  # in a gated panel


@Kernel
def stage_inputs(args: StageInputs, item, thread):
    staged = args.staged
    rows = staged.heads * staged.tokens
    width = args.x.width
    for row in range(item * STAGED_ROWS, min((item + 1) * STAGED_ROWS, rows)):
        token = args.sources[row] + 0 if present(args.sources) else row % staged.tokens
        if token < 0:
            continue
        x = head_of(args.x, token, row // staged.tokens)
        factor = norm_factor(x, width, args.norm)
        for column in range(0, width, LANES):
            values = load_normed(x, column, width - column, factor, args.norm)
            store(staged.first + left_offset(rows, row, column), values)


@Kernel
def project(args: Project, item, thread):
    staged = args.staged
    weights = args.weights
    group = item // weights.per_matrix
    panel_index = item - group * weights.per_matrix
    matrix, head, first_token, tokens = _find_group(args, group)
    panel = matrix * weights.per_matrix + panel_index

    sums = _item_sums()
    first_row = head * staged.tokens + first_token
    multiply_panel(Rows(sums, PANEL), staged.first, staged.heads * staged.tokens, first_row, tokens, weights, panel)

    panel_outputs = _GATES if args.gated else PANEL
    first_output = panel_index * panel_outputs
    for row in range(tokens):
        for column in range(0, min(panel_outputs, args.out.width - first_output), LANES):
            _finish(args, sums + row * PANEL + column, first_token + row, head, first_output + column)


@inlined
def _find_group(args, index):
    """The matrix that an item multiplies by, and the head, first token and number of tokens that it takes."""
    if present(args.groups):
        group = args.groups + index * GROUP_WORDS
        return group[MATRIX] + 0, 0, group[FIRST_ROW] + 0, group[ROWS] + 0
    head = index // args.chunks
    chunk = index - head * args.chunks
    first_token = chunk * args.staged.tokens // args.chunks
    return head, head, first_token, (chunk + 1) * args.staged.tokens // args.chunks - first_token


@inlined
def _finish(args, sums, token, head, output):
    """Turns one vector of sums into outputs."""
    count = args.out.width - output
    values = load(sums)
    if present(args.bias):
        values += load(args.bias + output, count)
    if args.gated:
        up = load(sums + _GATES)
        if present(args.bias):
            up += load(args.bias + args.out.width + output, count)
        values = silu(values) * up
    values *= args.scale
    if present(args.residual.first):
        values += load(head_of(args.residual, token, head) + output, count)
    offset = token * args.out.token_stride + head * args.out.head_stride + output
    if present(args.float_out):
        store(args.float_out + offset, values, count)
    else:
        store(args.out.first + offset, values, count)


@Kernel
def add_rms_norm(args: AddRmsNorm, token, thread):
    width = args.x.width
    x = head_of(args.x, token, 0)
    if present(args.residual.first):
        residual = head_of(args.residual, token, 0)
        total = args.total + token * width
        for column in range(0, width, LANES):
            count = width - column
            store(total + column, load(x + column, count) + load(residual + column, count), count)
        x = total
    write_normed(args.out + token * width, x, width, args.norm)


@Kernel
def take_rows(args: TakeRows, item, thread):
    out = head_of(args.out, item, 0)
    row = args.indices[item]
    is_valid = 0 <= row < args.rows
    if is_valid:
        copy(out, head_of(args.table, row, 0), args.out.width)
    _finish_row(out, args.out.width, args.scale, is_valid)


@Kernel
def take_packed_rows(args: TakePackedRows, item, thread):
    out = head_of(args.out, item, 0)
    row = args.indices[item]
    is_valid = 0 <= row < args.rows
    if is_valid:
        copy_row(out, args.out.width, args.table, row)
    _finish_row(out, args.out.width, args.scale, is_valid)


@called
def _finish_row(out, width, scale, is_valid):
    """A row that is out of range becomes NaN. The request then fails, and no stray address has been read."""
    if is_valid and scale == 1:
        return
    for column in range(0, width, LANES):
        count = width - column
        store(out + column, load(out + column, count) * scale if is_valid else full(math.nan), count)
