"""Launches projections, norms and row look-ups."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu import quantized
from headrace.backends.cpu.arguments import Elements, Operands
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.products import MAX_ITEM_TOKENS, NO_GROUPS, Groups, Inputs, Items, Outputs, RowLookup
from headrace.backends.cpu.quantized_weights import QuantizedPanels
from headrace.backends.cpu.target import LEFT_STRIDE, MAX_DEPTH
from headrace.backends.cpu.views import NO_HEADS, Heads, RmsNorm
from headrace.backends.cpu.weights import Paneled, PanelMatrix, Panels


class StageInputs(NamedTuple):
    """Norms a product's inputs, and lays them out as [depth block, row, column]."""

    staged: Operands
    inputs: Inputs


class Project(NamedTuple):
    items: Items
    outputs: Outputs
    staged: Operands
    weights: Panels


class AddRmsNorm(NamedTuple):
    """An item is a token. Without `residual`, `total` is not written."""

    out: Elements
    total: Elements
    x: Heads
    residual: Heads
    norm: RmsNorm


class TakeRows(NamedTuple):
    lookup: RowLookup
    table: Heads


class TakePackedRows(NamedTuple):
    lookup: RowLookup
    table: Panels


def linear(
    launcher: Launcher,
    x: Tensor,
    weight: ops.Matrix,
    bias: Tensor | None = None,
    *,
    norm: ops.Norm | None = None,
    gated: bool = False,
    activation: ops.Activation = ops.SWIGLU,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    rms_norm = RmsNorm.of(norm)
    readable = launcher.reads(x, bias, rms_norm.weight, rms_norm.bias, residual, out)
    if not (isinstance(weight, Paneled) and weight.gated == gated and readable):
        return launcher.fall_back(
            ops.linear,
            x,
            weight,
            bias,
            norm=norm,
            gated=gated,
            activation=activation,
            scale=scale,
            residual=residual,
            out=out,
        )
    if out is None:
        out = launcher.empty(len(x), len(weight) // 2 if gated else len(weight))
    assert len(out) == len(x) and (residual is None or residual.shape == out.shape)
    outputs = Outputs.of(out, bias=bias, activation=activation, scale=scale, residual=residual)
    project(launcher, Inputs.of(x, norm=rms_norm), weight, outputs)
    return out


def head_linear(launcher: Launcher, x: Tensor, weight: ops.Matrix, out: Tensor) -> None:
    if not (isinstance(weight, Paneled) and launcher.reads(x, out)):
        return launcher.fall_back(ops.head_linear, x, weight, out)
    assert out.shape[:2] == x.shape[:2] and len(weight) == x.shape[1]
    project(launcher, Inputs.of(x), weight, Outputs.of(out))


def project(launcher: Launcher, inputs: Inputs, weight: Paneled, outputs: Outputs, groups: Groups = NO_GROUPS) -> None:
    """A product with weights in any of the back end's layouts."""
    assert (outputs.out.width * (2 if weight.gated else 1), inputs.x.width) == weight.shape[-2:]
    items = Items(
        heads=inputs.x.heads,
        tokens=inputs.tokens,
        chunks=-(-inputs.tokens // MAX_ITEM_TOKENS),
        groups=groups,
        panels_per_matrix=weight.panels_per_matrix,
        gated=weight.gated,
    )
    if isinstance(weight, QuantizedPanels):
        quantized.project(launcher, inputs, weight, items, outputs)
        return
    assert isinstance(weight, PanelMatrix)
    blocks = -(-weight.panels.depth // MAX_DEPTH)
    staged = launcher.empty(blocks, inputs.rows, LEFT_STRIDE, dtype=launcher.target.operand_dtype)
    launcher.launch(StageInputs(staged, inputs), inputs.staging_items)
    items.launch(launcher, Project(items, outputs, staged=staged, weights=weight.panels))


def rms_norm(launcher: Launcher, x: Tensor, norm: ops.Norm) -> Tensor:
    if x.dim() != 2 or not launcher.reads(x, RmsNorm.of(norm).weight, norm.bias):
        return launcher.fall_back(ops.rms_norm, x, norm)
    out = launcher.empty(*x.shape)
    launcher.launch(AddRmsNorm(out, total=None, x=Heads.of(x), residual=NO_HEADS, norm=RmsNorm.of(norm)), len(x))
    return out


def add_rms_norm(launcher: Launcher, x: Tensor, residual: Tensor, norm: ops.Norm) -> tuple[Tensor, Tensor]:
    if x.dim() != 2 or not launcher.reads(x, residual, RmsNorm.of(norm).weight, norm.bias):
        return launcher.fall_back(ops.add_rms_norm, x, residual, norm)
    assert residual.shape == x.shape
    out = launcher.empty(*x.shape)
    total = launcher.empty(*x.shape)
    arguments = AddRmsNorm(out, total=total, x=Heads.of(x), residual=Heads.of(residual), norm=RmsNorm.of(norm))
    launcher.launch(arguments, len(x))
    return out, total


def take_rows(
    launcher: Launcher,
    table: ops.Matrix,
    indices: Tensor,
    scale: float = 1.0,
    out: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if not (_has_rows(launcher, table) and launcher.reads(out)):
        return launcher.fall_back(ops.take_rows, table, indices, scale, out, dtype)
    rows, width = table.shape
    if out is None:
        out = launcher.empty(len(indices), width)
    assert out.shape == (len(indices), width)
    lookup = RowLookup(Heads.of(out), indices=indices.int().contiguous(), rows=rows, scale=scale)
    if isinstance(table, QuantizedPanels):
        launcher.launch(quantized.TakeQuantizedRows(lookup, table.panels), len(indices))
    elif isinstance(table, PanelMatrix):
        launcher.launch(TakePackedRows(lookup, table.panels), len(indices))
    elif isinstance(table, Tensor):
        launcher.launch(TakeRows(lookup, Heads.of(table)), len(indices))
    return out


def _has_rows(launcher: Launcher, table: ops.Matrix) -> bool:
    """Whether a kernel can read single rows of this."""
    if isinstance(table, QuantizedPanels) and table.stored.order is not None:
        return False
    if isinstance(table, Paneled):
        return not table.gated
    return isinstance(table, Tensor) and launcher.reads(table)
