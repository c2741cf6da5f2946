"""Projections with their norm, activation and residual; norms alone; and row look-ups."""

import math

from numba import types

from headrace.backends.cpu.kernels.language import Kernel, inlined
from headrace.backends.cpu.kernels.maths import inverse_rms, silu
from headrace.backends.cpu.kernels.pointers import address_of, copy, element_bytes, present, stack_buffer
from headrace.backends.cpu.kernels.tiles import TILE_ROWS, Panel, Rows, Streams, multiply, strip_offset
from headrace.backends.cpu.kernels.vectors import full, load, store
from headrace.backends.cpu.projection import (
    MAX_ITEM_TOKENS,
    STAGED_TOKENS,
    AddRmsNorm,
    Project,
    StageInputs,
    TakeRows,
)
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, PANEL

_item_sums = stack_buffer(types.float32, MAX_ITEM_TOKENS * PANEL)
_SHORT_BLOCK = 32  # depths
_GATES = PANEL // 2  # in a gated panel


@inlined
def _normed(x, column, count, factor, weight, bias):
    values = load(x + column, count) * factor * load(weight + column, count)
    if present(bias):
        values += load(bias + column, count)
    return values


@inlined
def _staged(args, token, column):
    return args.staged + (column // MAX_DEPTH * args.tokens + token) * LEFT_STRIDE + column % MAX_DEPTH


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
            store(_staged(args, token, column), values)


@Kernel
def project(args: Project, item, thread):
    panel_index = item % args.num_panels
    first_token = item // args.num_panels * args.item_tokens
    tokens = min(args.item_tokens, args.tokens - first_token)
    if tokens <= 0:
        return

    sums = _item_sums()
    # Few tokens are bound by memory, which is fastest when it is asked only a little ahead.
    block = _SHORT_BLOCK if tokens <= TILE_ROWS else MAX_DEPTH
    for first in range(0, args.depth, block):
        depth = min(block, args.depth - first)
        inputs = _staged(args, first_token, first)
        weights = Panel(args.strips + (panel_index * args.depth + first) * LANES, args.strip_stride, depth)
        # The next block follows in each strip, even when it is the next item's.
        size = element_bytes(args.strips)
        ahead = Streams(address_of(weights.first + block * LANES), args.strip_stride * size, depth * LANES * size)
        multiply(Rows(sums, PANEL), first > 0, inputs, tokens, weights, ahead)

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
    if args.is_packed:
        depth = args.width + args.width % 2
        strip = args.table + row % PANEL // LANES * args.stride + row // PANEL * depth * LANES
        for column in range(args.width):
            out[column] = strip[strip_offset(column, row % LANES)]
    else:
        copy(out, args.table + row * args.stride, args.width)
    if args.scale != 1:
        for column in range(0, args.width, LANES):
            count = args.width - column
            store(out + column, load(out + column, count) * args.scale, count)
