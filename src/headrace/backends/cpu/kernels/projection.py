"""Projections with their norm, activation and residual; norms alone; and row look-ups."""

import math

from numba import types

from headrace.backends.cpu.kernels.language import Kernel, inlined
from headrace.backends.cpu.kernels.maths import inverse_rms, silu
from headrace.backends.cpu.kernels.pointers import address_of, copy, element_bytes, present, stack_buffer
from headrace.backends.cpu.kernels.tiles import multiply, panel_offset
from headrace.backends.cpu.kernels.vectors import full, load, store
from headrace.backends.cpu.projection import (
    DEPTH_BLOCK,
    MAX_ITEM_TOKENS,
    STAGED_TOKENS,
    AddRmsNorm,
    Project,
    StageInputs,
    TakeRows,
)
from headrace.backends.cpu.target import LANES, PANEL

_item_sums = stack_buffer(types.float32, MAX_ITEM_TOKENS * PANEL)
_GATES = PANEL // 2  # in a gated panel


@inlined
def _normed(x, column, count, factor, weight, bias):
    values = load(x + column, count) * factor * load(weight + column, count)
    if present(bias):
        values += load(bias + column, count)
    return values


@Kernel
def stage_inputs(args: StageInputs, item, thread):
    for token in range(item * STAGED_TOKENS, min((item + 1) * STAGED_TOKENS, args.tokens)):
        x = args.x + token * args.x_stride
        factor = inverse_rms(x, args.width, args.eps) if present(args.norm_weight) else 1.0
        for column in range(0, args.width, LANES):
            count = args.width - column
            if present(args.norm_weight):
                values = _normed(x, column, count, factor, args.norm_weight, args.norm_bias)
            else:
                values = load(x + column, count)
            block = column // DEPTH_BLOCK
            store(args.staged + (block * args.tokens + token) * DEPTH_BLOCK + column % DEPTH_BLOCK, values)


@Kernel
def project(args: Project, item, thread):
    panel_index = item % args.num_panels
    first_token = item // args.num_panels * args.item_tokens
    tokens = min(args.item_tokens, args.tokens - first_token)
    if tokens <= 0:
        return

    sums = _item_sums()
    for first in range(0, args.depth, DEPTH_BLOCK):
        depth = min(DEPTH_BLOCK, args.depth - first)
        inputs = args.staged + first * args.tokens + first_token * DEPTH_BLOCK
        weights = args.panels + (panel_index * args.depth + first) * PANEL
        # The next block follows in memory, even when it is the next item's.
        ahead = address_of(weights + DEPTH_BLOCK * PANEL)
        ahead_bytes = depth * PANEL * element_bytes(weights)
        multiply(sums, PANEL, first > 0, inputs, DEPTH_BLOCK, tokens, weights, depth, ahead, ahead_bytes)

    panel_outputs = _GATES if args.gated else PANEL
    first_output = panel_index * panel_outputs
    for row in range(tokens):
        for column in range(0, min(panel_outputs, args.outputs - first_output), LANES):
            _finish(args, sums + row * PANEL + column, first_token + row, first_output + column)


@inlined
def _finish(args, sums, token, output):
    """Turns one vector of sums into outputs."""
    count = args.outputs - output
    values = load(sums)
    if present(args.bias):
        values += load(args.bias + output, count)
    if args.gated:
        up = load(sums + _GATES)
        if present(args.bias):
            up += load(args.bias + args.outputs + output, count)
        values = silu(values) * up
    values *= args.scale
    if present(args.residual):
        values += load(args.residual + token * args.residual_stride + output, count)
    store(args.out + token * args.out_stride + output, values, count)


@Kernel
def add_rms_norm(args: AddRmsNorm, token, thread):
    x = args.x + token * args.x_stride
    if present(args.residual):
        residual = args.residual + token * args.residual_stride
        total = args.total + token * args.width
        for column in range(0, args.width, LANES):
            count = args.width - column
            store(total + column, load(x + column, count) + load(residual + column, count), count)
        x = total
    factor = inverse_rms(x, args.width, args.eps)
    for column in range(0, args.width, LANES):
        count = args.width - column
        values = _normed(x, column, count, factor, args.norm_weight, args.norm_bias)
        store(args.out + token * args.width + column, values, count)


@Kernel
def take_rows(args: TakeRows, item, thread):
    out = args.out + item * args.out_stride
    row = args.indices[item]
    if not 0 <= row < args.rows:  # The request then fails, and no stray address is read.
        for column in range(0, args.width, LANES):
            store(out + column, full(math.nan), args.width - column)
        return
    if args.row_stride:
        copy(out, args.table + row * args.row_stride, args.width)
    else:
        panel = args.table + row // PANEL * PANEL * (args.width + args.width % 2)
        for column in range(args.width):
            out[column] = panel[panel_offset(column, row % PANEL)]
    if args.scale != 1:
        for column in range(0, args.width, LANES):
            count = args.width - column
            store(out + column, load(out + column, count) * args.scale, count)
