"""Launches projections, norms and row look-ups."""

from typing import NamedTuple

from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Ints, Operands
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.target import LEFT_STRIDE, MAX_DEPTH
from headrace.backends.cpu.weights import PanelMatrix
from headrace.ops.packed import PackedMatrix

MAX_ITEM_TOKENS = 120  # Their inputs are read again for each panel, from the second or third cache.
STAGED_TOKENS = 8  # in one item of staging

_NO_NORM = ops.Norm(None, 0.0)  # type: ignore[arg-type]


class StageInputs(NamedTuple):
    """Norms a projection's input, and lays it out as [depth block, token, column]."""

    staged: Operands
    x: Elements
    x_stride: int
    tokens: int
    width: int
    norm_weight: Elements
    norm_bias: Elements
    eps: float


class Project(NamedTuple):
    """An item multiplies some tokens by one panel, and applies the bias, activation, scale and residual."""

    out: Elements
    out_stride: int
    outputs: int
    staged: Operands
    tokens: int
    item_tokens: int
    strips: Elements
    strip_stride: int
    num_panels: int
    depth: int
    bias: Elements
    gated: bool
    scale: float
    residual: Elements
    residual_stride: int


class AddRmsNorm(NamedTuple):
    """An item is a token. Without `residual`, `total` is not written."""

    out: Elements
    total: Elements
    x: Elements
    x_stride: int
    residual: Elements
    residual_stride: int
    width: int
    norm_weight: Elements
    norm_bias: Elements
    eps: float


class TakeRows(NamedTuple):
    """An item is an index. `stride` is between a plain table's rows, or between a packed one's strips."""

    out: Elements
    out_stride: int
    table: Elements
    is_packed: bool
    stride: int
    rows: int
    width: int
    indices: Ints
    scale: float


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
    norm_weight, eps, norm_bias = norm or _NO_NORM
    readable = launcher.reads(x, bias, norm_weight, norm_bias, residual, out)
    if not (isinstance(weight, PanelMatrix) and weight.gated == gated and readable):
        return ops.linear.reference(x, weight, bias, norm=norm, gated=gated, scale=scale, residual=residual, out=out)
    tokens, width = x.shape
    _, num_panels, depth, _ = weight.strips.shape
    outputs = weight.rows // 2 if gated else weight.rows
    if out is None:
        out = launcher.empty(tokens, outputs)
    assert width == weight.columns and out.shape == (tokens, outputs)
    assert residual is None or residual.shape == out.shape
    if not tokens:
        return out

    staged = launcher.empty(-(-depth // MAX_DEPTH), tokens, LEFT_STRIDE, dtype=launcher.target.operand_dtype)
    stage = StageInputs(
        staged=staged,
        x=x,
        x_stride=x.stride(0),
        tokens=tokens,
        width=width,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        eps=eps,
    )
    launcher.launch(stage, -(-tokens // STAGED_TOKENS))

    chunks = -(-tokens // MAX_ITEM_TOKENS)
    project = Project(
        out=out,
        out_stride=out.stride(0),
        outputs=outputs,
        staged=staged,
        tokens=tokens,
        item_tokens=-(-tokens // chunks),
        strips=weight.strips,
        strip_stride=weight.strips.stride(0),
        num_panels=num_panels,
        depth=depth,
        bias=bias,
        gated=gated,
        scale=scale,
        residual=residual,
        residual_stride=0 if residual is None else residual.stride(0),
    )
    launcher.launch(project, chunks * num_panels)
    return out


def rms_norm(launcher: Launcher, x: Tensor, norm: ops.Norm) -> Tensor:
    if x.dim() != 2 or not launcher.reads(x, norm.weight, norm.bias):
        return ops.rms_norm.reference(x, norm)
    return _launch_norm(launcher, x, norm, residual=None, total=None)


def add_rms_norm(launcher: Launcher, x: Tensor, residual: Tensor, norm: ops.Norm) -> tuple[Tensor, Tensor]:
    if x.dim() != 2 or not launcher.reads(x, residual, norm.weight, norm.bias):
        return ops.add_rms_norm.reference(x, residual, norm)
    assert residual.shape == x.shape
    total = launcher.empty(*x.shape)
    return _launch_norm(launcher, x, norm, residual=residual, total=total), total


def _launch_norm(
    launcher: Launcher, x: Tensor, norm: ops.Norm, *, residual: Tensor | None, total: Tensor | None
) -> Tensor:
    tokens, width = x.shape
    out = launcher.empty(tokens, width)
    arguments = AddRmsNorm(
        out=out,
        total=total,
        x=x,
        x_stride=x.stride(0),
        residual=residual,
        residual_stride=0 if residual is None else residual.stride(0),
        width=width,
        norm_weight=norm.weight,
        norm_bias=norm.bias,
        eps=norm.eps,
    )
    launcher.launch(arguments, tokens)
    return out


def take_rows(
    launcher: Launcher, table: Tensor | PackedMatrix, indices: Tensor, scale: float = 1.0, out: Tensor | None = None
) -> Tensor:
    if isinstance(table, PanelMatrix) and not table.gated:
        memory = table.strips
    elif isinstance(table, Tensor) and launcher.reads(table, out):
        memory = table
    else:
        return ops.take_rows.reference(table, indices, scale, out)
    rows, width = table.shape
    if out is None:
        out = launcher.empty(len(indices), width)
    assert out.shape == (len(indices), width)
    arguments = TakeRows(
        out=out,
        out_stride=out.stride(0),
        table=memory,
        is_packed=memory is not table,
        stride=memory.stride(0),
        rows=rows,
        width=width,
        indices=indices.int().contiguous(),
        scale=scale,
    )
    launcher.launch(arguments, len(indices))
    return out
