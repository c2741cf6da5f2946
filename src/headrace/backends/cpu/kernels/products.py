"""The parts of a product's kernels that do not depend on the weights' format."""

import math
from typing import NamedTuple

from numba import int64, types

from headrace.backends.cpu.kernels.language import called, inlined
from headrace.backends.cpu.kernels.maths import sigmoid, silu
from headrace.backends.cpu.kernels.pointers import head_of, present, stack_buffer
from headrace.backends.cpu.kernels.vectors import fma, full, load, maximum, store, where
from headrace.backends.cpu.products import FIRST_ROW, GROUP_WORDS, MATRIX, MAX_ITEM_TOKENS, ROWS, STAGED_ROWS
from headrace.backends.cpu.target import LANES, PANEL

sums_buffer = stack_buffer(types.float32, MAX_ITEM_TOKENS * PANEL)
_GATES = PANEL // 2  # in a gated panel


class Item(NamedTuple):
    matrix: int
    panel: int  # among those of the whole stack
    first_output: int
    head: int
    first_token: int
    tokens: int
    first_row: int  # among the staged rows


@inlined
def staged_rows(inputs, item):
    return range(item * STAGED_ROWS, min((item + 1) * STAGED_ROWS, inputs.x.heads * inputs.tokens))


@inlined
def source_token(inputs, row):
    """The token of the inputs that a row takes, or -1."""
    return int64(inputs.sources[row]) if present(inputs.sources) else row % inputs.tokens


@inlined
def find_item(items, index):
    group_index = index // items.panels_per_matrix
    panel_index = index - group_index * items.panels_per_matrix
    if present(items.groups.entries):
        group = items.groups.entries + group_index * GROUP_WORDS
        matrix = int64(group[MATRIX])
        head = 0
        first_token = int64(group[FIRST_ROW])
        tokens = int64(group[ROWS])
    else:
        head = group_index // items.chunks
        matrix = head
        chunk = group_index - head * items.chunks
        first_token = chunk * items.tokens // items.chunks
        tokens = (chunk + 1) * items.tokens // items.chunks - first_token
    panel = matrix * items.panels_per_matrix + panel_index
    first_output = panel_index * (_GATES if items.gated else PANEL)
    return Item(matrix, panel, first_output, head, first_token, tokens, head * items.tokens + first_token)


@inlined
def write_outputs(outputs, sums, item, gated):
    columns = min(_GATES if gated else PANEL, outputs.out.width - item.first_output)
    biases = outputs.bias + item.matrix * outputs.out.width * (2 if gated else 1)
    for row in range(item.tokens):
        for column in range(0, columns, LANES):
            values = _activate(outputs, sums + row * PANEL + column, biases, item.first_output + column, gated)
            _write(outputs, values, item.first_token + row, item.head, item.first_output + column)


@inlined
def _activate(outputs, sums, biases, output, gated):
    count = outputs.out.width - output
    values = load(sums)
    if present(outputs.bias):
        values += load(biases + output, count)
    if gated:
        up = load(sums + _GATES)
        if present(outputs.bias):
            up += load(biases + outputs.out.width + output, count)
        values = silu(values) * up if outputs.is_swiglu else _apply_gate(values, up, outputs.activation)
    return values * outputs.scale


@inlined
def _apply_gate(gate, up, activation):
    """The clamps keep a NaN."""
    limit = activation.limit
    gate = where(gate > limit, limit, gate)
    up = maximum(-limit, where(up > limit, limit, up))
    return gate * sigmoid(gate * fma(gate * activation.cubic, gate, activation.slope)) * (up + activation.up_offset)


@inlined
def _write(outputs, values, token, head, output):
    count = outputs.out.width - output
    if present(outputs.residual.first):
        values += load(head_of(outputs.residual, token, head) + output, count)
    offset = token * outputs.out.token_stride + head * outputs.out.head_stride + output
    if present(outputs.float_out):
        store(outputs.float_out + offset, values, count)
    else:
        store(outputs.out.first + offset, values, count)


@inlined
def is_in_table(lookup, item):
    return 0 <= lookup.indices[item] < lookup.rows


@called
def finish_row(lookup, item):
    """A row that is out of range becomes NaN. The request then fails, and no stray address has been read."""
    is_valid = is_in_table(lookup, item)
    if is_valid and lookup.scale == 1:
        return
    out = head_of(lookup.out, item, 0)
    for column in range(0, lookup.out.width, LANES):
        count = lookup.out.width - column
        store(out + column, load(out + column, count) * lookup.scale if is_valid else full(math.nan), count)
