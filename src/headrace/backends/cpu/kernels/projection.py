"""Projections with their norm, activation and residual; norms alone; and row look-ups."""

from headrace.backends.cpu.kernels.language import Kernel
from headrace.backends.cpu.kernels.norms import load_normed, norm_factor, write_normed
from headrace.backends.cpu.kernels.panels import copy_row, multiply_panel
from headrace.backends.cpu.kernels.pointers import copy, head_of, present
from headrace.backends.cpu.kernels.products import (
    find_item,
    finish_row,
    is_in_table,
    source_token,
    staged_rows,
    sums_buffer,
    write_outputs,
)
from headrace.backends.cpu.kernels.tiles import Rows, left_offset
from headrace.backends.cpu.kernels.vectors import load, store
from headrace.backends.cpu.projection import AddRmsNorm, Project, StageInputs, TakePackedRows, TakeRows
from headrace.backends.cpu.target import LANES, PANEL


@Kernel
def stage_inputs(args: StageInputs, item, thread):
    inputs = args.inputs
    width = inputs.x.width
    for row in staged_rows(inputs, item):
        token = source_token(inputs, row)
        if token < 0:
            continue
        x = head_of(inputs.x, token, row // inputs.tokens)
        factor = norm_factor(x, width, inputs.norm)
        for column in range(0, width, LANES):
            values = load_normed(x, column, width - column, factor, inputs.norm)
            store(args.staged + left_offset(inputs.x.heads * inputs.tokens, row, column), values)


@Kernel
def project(args: Project, index, thread):
    item = find_item(args.items, index)
    sums = sums_buffer()
    all_rows = args.items.heads * args.items.tokens
    multiply_panel(Rows(sums, PANEL), args.staged, all_rows, item.first_row, item.tokens, args.weights, item.panel)
    write_outputs(args.outputs, sums, item, args.items.gated)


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
    lookup = args.lookup
    if is_in_table(lookup, item):
        copy(head_of(lookup.out, item, 0), head_of(args.table, lookup.indices[item], 0), lookup.out.width)
    finish_row(lookup, item)


@Kernel
def take_packed_rows(args: TakePackedRows, item, thread):
    lookup = args.lookup
    if is_in_table(lookup, item):
        copy_row(head_of(lookup.out, item, 0), lookup.out.width, args.table, lookup.indices[item])
    finish_row(lookup, item)
