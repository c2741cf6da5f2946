"""Launches the kernels on quantized weights.

Inputs are rounded to integers, with a scale for each 32 of a token's columns (16 for NVFP4). That depends on the token
alone, so results stay the same in any batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Bytes, Elements, Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.library import QUANTIZED_UNITS
from headrace.backends.cpu.products import Inputs, Items, Outputs, RowLookup
from headrace.backends.cpu.quantized_weights import IntegerPanels, QuantizedPanels
from headrace.backends.cpu.target import LANES, MAX_DEPTH, round_up

# Rounded inputs are [depth block, row], and each entry has these parts: up to two bytes for each column, and then for
# each step a float scale and the sum of its integers.
SCALES_AT = 2 * MAX_DEPTH
SUMS_AT = SCALES_AT + 4 * MAX_DEPTH // LANES
ROUNDED_BYTES = SUMS_AT + 4 * MAX_DEPTH // LANES
GROUPS_PER_ITEM = 1024  # of quantizing
_SLAB_WEIGHTS = 2**22  # that are converted from FP8 at a time


class RoundInputs(NamedTuple):
    """Norms a product's inputs, puts them in the weights' order of columns, and rounds them."""

    rounded: Bytes
    inputs: Inputs
    weights: IntegerPanels
    order: Ints
    order_length: int
    matrices: int
    group_ends: Ints  # says which matrix's order a row takes
    scratch: Floats
    scratch_stride: int


class ProjectQuantized(NamedTuple):
    items: Items
    outputs: Outputs
    rounded: Bytes
    weights: IntegerPanels


class TakeQuantizedRows(NamedTuple):
    lookup: RowLookup
    table: IntegerPanels


class QuantizeWeights(NamedTuple):
    """An item is some consecutive groups."""

    values: Bytes
    scales: Bytes
    weights: Elements
    groups: int
    bits: int


def project(launcher: Launcher, inputs: Inputs, weight: QuantizedPanels, items: Items, outputs: Outputs) -> None:
    depth = weight.panels.depth
    order = weight.stored.order
    scratch_stride = round_up(max(depth, inputs.x.width), 2 * LANES)
    rounding = RoundInputs(
        rounded=launcher.empty(-(-depth // MAX_DEPTH), inputs.rows, ROUNDED_BYTES, dtype=torch.uint8),
        inputs=inputs,
        weights=weight.panels,
        order=order,
        order_length=0 if order is None else order.shape[-1],
        matrices=weight.matrices,
        group_ends=items.groups.ends,
        scratch=launcher.empty(launcher.threads, 2, scratch_stride, dtype=torch.float32),
        scratch_stride=scratch_stride,
    )
    launcher.launch(rounding, inputs.staging_items)
    items.launch(launcher, ProjectQuantized(items, outputs, rounded=rounding.rounded, weights=weight.panels))


def quantize_weights(launcher: Launcher, weights: Tensor, bits: int) -> ops.Quantized:
    *rows, columns = weights.shape
    if columns % ops.WEIGHT_GROUP or not (launcher.target.multiplies_integers and launcher.reads(weights)):
        return launcher.fall_back(ops.quantize_weights, weights, bits)
    launcher.require(QUANTIZED_UNITS)
    values = torch.empty(*rows, columns * bits // 8, dtype=torch.int8 if bits == 8 else torch.uint8)
    scales = torch.empty(*rows, columns // ops.WEIGHT_GROUP, dtype=torch.bfloat16)
    arguments = QuantizeWeights(values, scales, weights=weights.contiguous(), groups=scales.numel(), bits=bits)
    launcher.launch(arguments, -(-scales.numel() // GROUPS_PER_ITEM))
    return ops.Quantized(values, scales, ops.WEIGHT_GROUP)


def fp8_to_int8(launcher: Launcher, matrix: ops.Quantized) -> ops.Quantized:
    """A CPU has no FP8 arithmetic. Rounding again, to int8 in small groups, adds far less error than FP8 has."""
    *rows, columns = matrix.shape
    values = torch.empty(*rows, columns, dtype=torch.int8)
    scales = torch.empty(*rows, -(-columns // ops.WEIGHT_GROUP), dtype=torch.bfloat16)
    converted = ops.Quantized(values, scales, ops.WEIGHT_GROUP)
    source, destination = (each.map_rows(lambda part: part.flatten(0, -2)) for each in (matrix, converted))
    slab_rows = max(_SLAB_WEIGHTS // columns, 1)
    for first in range(0, len(source), slab_rows):
        slab = slice(first, first + slab_rows)
        rounded = quantize_weights(launcher, ops.dequantize(source[slab], launcher.target.dtype), bits=8)
        destination.values[slab] = rounded.values
        destination.scales[slab] = rounded.scales
    return converted
