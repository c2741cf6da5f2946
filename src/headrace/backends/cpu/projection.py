"""Launches projections, norms and row look-ups."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Floats, Ints, Operands
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import LEFT_STRIDE, MAX_DEPTH
from headrace.backends.cpu.views import NO_HEADS, NO_NORM, Heads, RmsNorm
from headrace.backends.cpu.weights import PanelMatrix, Panels

MAX_ITEM_TOKENS = 120  # Their inputs are read again for each panel, from the second or third cache.
STAGED_ROWS = 8  # in one item of staging

# An entry of a list of groups: some consecutive rows, and the matrix of a stack that they are multiplied by.
MATRIX, FIRST_ROW, ROWS, GROUP_WORDS = range(4)


class Staged(NamedTuple):
    """A projection's inputs, as [depth block, head, token, column]."""

    first: Operands
    heads: int
    tokens: int


class StageInputs(NamedTuple):
    """Norms a projection's input, and lays it out. `sources` gives the token of `x` for each, or -1 for none."""

    staged: Staged
    x: Heads
    sources: Ints
    norm: RmsNorm


class Project(NamedTuple):
    """An item multiplies some tokens by one panel, and applies the bias, activation, scale and residual.

    Each head has a matrix of its own, unless `groups` assigns them.
    """

    out: Heads
    float_out: Floats  # takes the place of `out.first`
    staged: Staged
    chunks: int  # that each head's tokens are cut into
    groups: Ints
    weights: Panels
    bias: Elements
    gated: bool
    scale: float
    residual: Heads


class AddRmsNorm(NamedTuple):
    """An item is a token. Without `residual`, `total` is not written."""

    out: Elements
    total: Elements
    x: Heads
    residual: Heads
    norm: RmsNorm


class TakeRows(NamedTuple):
    """An item is an index."""

    out: Heads
    table: Heads
    rows: int
    indices: Ints
    scale: float


class TakePackedRows(NamedTuple):
    """An item is an index."""

    out: Heads
    table: Panels
    rows: int
    indices: Ints
    scale: float


class Groups(NamedTuple):
    """Which rows each matrix of a stack takes. A kernel fills both tensors."""

    entries: Tensor
    total: Tensor


def linear(
    launcher: Launcher,
    x: Tensor,
    weight: ops.Matrix,
    bias: Tensor | None = None,
    *,
    norm: ops.Norm | None = None,
    gated: bool = False,
    scale: float = 1.0,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    rms_norm = RmsNorm.of(norm)
    readable = launcher.reads(x, bias, rms_norm.weight, rms_norm.bias, residual, out)
    if not (isinstance(weight, PanelMatrix) and weight.gated == gated and readable):
        options = {"norm": norm, "gated": gated, "scale": scale, "residual": residual, "out": out}
        return launcher.fall_back(ops.linear, x, weight, bias, **options)
    if out is None:
        out = launcher.empty(len(x), len(weight) // 2 if gated else len(weight))
    assert len(out) == len(x) and (residual is None or residual.shape == out.shape)
    project(launcher, stage(launcher, x, weight, norm=rms_norm), weight, out, bias=bias, scale=scale, residual=residual)
    return out


def head_linear(launcher: Launcher, x: Tensor, weight: ops.Matrix, out: Tensor) -> None:
    if not (isinstance(weight, PanelMatrix) and launcher.reads(x, out)):
        return launcher.fall_back(ops.head_linear, x, weight, out)
    assert out.shape[:2] == x.shape[:2] and len(weight) == x.shape[1]
    project(launcher, stage(launcher, x, weight), weight, out)


def stage(
    launcher: Launcher, x: Tensor, weight: PanelMatrix, *, norm: RmsNorm = NO_NORM, sources: Tensor | None = None
) -> Staged:
    """The first half of a projection."""
    inputs = Heads.of(x)
    assert inputs.width == weight.shape[-1]
    tokens = len(x if sources is None else sources)
    rows = inputs.heads * tokens
    blocks = -(-weight.panels.depth // MAX_DEPTH)
    buffer = launcher.empty(blocks, rows, LEFT_STRIDE, dtype=launcher.target.operand_dtype)
    staged = Staged(buffer, heads=inputs.heads, tokens=tokens)
    launcher.launch(StageInputs(staged, x=inputs, sources=sources, norm=norm), -(-rows // STAGED_ROWS))
    return staged


def project(
    launcher: Launcher,
    staged: Staged,
    weight: PanelMatrix,
    out: Tensor,
    *,
    groups: Groups | None = None,
    bias: Tensor | None = None,
    scale: float = 1.0,
    residual: Tensor | None = None,
) -> None:
    """The second half of a projection. `out` may be fp32, whatever the model's dtype."""
    outputs = Heads.of(out)
    assert outputs.width * (2 if weight.gated else 1) == weight.shape[-2]
    in_floats = out.dtype is torch.float32
    chunks = -(-staged.tokens // MAX_ITEM_TOKENS)
    arguments = Project(
        out=outputs._replace(first=None) if in_floats else outputs,
        float_out=out if in_floats else None,
        staged=staged,
        chunks=chunks,
        groups=groups and groups.entries,
        weights=weight.panels,
        bias=bias,
        gated=weight.gated,
        scale=scale,
        residual=NO_HEADS if residual is None else Heads.of(residual),
    )
    if groups:
        launcher.launch(arguments, weight.panels.per_matrix, times=groups.total)
    else:
        launcher.launch(arguments, staged.heads * chunks * weight.panels.per_matrix)


def rms_norm(launcher: Launcher, x: Tensor, norm: ops.Norm) -> Tensor:
    if x.dim() != 2 or not launcher.reads(x, norm.weight, norm.bias):
        return launcher.fall_back(ops.rms_norm, x, norm)
    out = launcher.empty(*x.shape)
    launcher.launch(AddRmsNorm(out, total=None, x=Heads.of(x), residual=NO_HEADS, norm=RmsNorm.of(norm)), len(x))
    return out


def add_rms_norm(launcher: Launcher, x: Tensor, residual: Tensor, norm: ops.Norm) -> tuple[Tensor, Tensor]:
    if x.dim() != 2 or not launcher.reads(x, residual, norm.weight, norm.bias):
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
    is_packed = isinstance(table, PanelMatrix) and not table.gated
    if not (is_packed or (isinstance(table, Tensor) and launcher.reads(table, out))):
        return launcher.fall_back(ops.take_rows, table, indices, scale, out, dtype)
    rows, width = table.shape
    if out is None:
        out = launcher.empty(len(indices), width)
    assert out.shape == (len(indices), width)
    wanted = {"rows": rows, "indices": indices.int().contiguous(), "scale": scale}
    if isinstance(table, PanelMatrix):
        launcher.launch(TakePackedRows(Heads.of(out), table.panels, **wanted), len(indices))
    else:
        launcher.launch(TakeRows(Heads.of(out), Heads.of(table), **wanted), len(indices))
    return out
