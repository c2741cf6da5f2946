"""What every product with a weight matrix shares, whatever the weights' format: its inputs, items and outputs.

A product is two launches. The first norms the inputs and lays them out, and the second multiplies.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.views import NO_HEADS, NO_NORM, Heads, RmsNorm

MAX_ITEM_TOKENS = 120  # Their inputs are read again for each panel, from the second or third cache.
STAGED_ROWS = 8  # in one item of the first launch

# An entry of a list of groups: some consecutive rows, and the matrix of a stack that they are multiplied by.
MATRIX, FIRST_ROW, ROWS, GROUP_WORDS = range(4)


class Groups(NamedTuple):
    """Which rows each matrix of a stack takes. A kernel fills these."""

    entries: Ints
    total: Ints  # the number of entries
    ends: Ints  # of each matrix's rows


NO_GROUPS = Groups(None, None, None)


class Inputs(NamedTuple):
    """A row is one head of one token, and heads come one after another."""

    x: Heads
    tokens: int
    sources: Ints  # if given, the token of `x` for each row, or -1 for none
    norm: RmsNorm

    @classmethod
    def of(cls, x: Tensor, *, norm: RmsNorm = NO_NORM, sources: Tensor | None = None) -> "Inputs":
        return cls(Heads.of(x), tokens=len(x if sources is None else sources), sources=sources, norm=norm)

    @property
    def rows(self) -> int:
        return self.x.heads * self.tokens

    @property
    def staging_items(self) -> int:
        return -(-self.rows // STAGED_ROWS)


class Outputs(NamedTuple):
    """Where sums go, after the bias, activation, scale and residual."""

    out: Heads
    float_out: Floats  # takes the place of `out.first`
    bias: Elements  # a row for each matrix of a stack
    activation: ops.Activation  # of a gated product
    is_swiglu: bool
    scale: float
    residual: Heads

    @classmethod
    def of(
        cls,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        activation: ops.Activation = ops.SWIGLU,
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> "Outputs":
        """`out` may be fp32, whatever the model's dtype."""
        outputs = cls(
            Heads.of(out),
            float_out=None,
            bias=bias,
            activation=activation,
            is_swiglu=activation == ops.SWIGLU,
            scale=scale,
            residual=NO_HEADS if residual is None else Heads.of(residual),
        )
        if out.dtype is torch.float32:
            return outputs._replace(out=outputs.out._replace(first=None), float_out=out)
        return outputs


class Items(NamedTuple):
    """An item multiplies some tokens by one panel. Each head has a matrix of its own, unless `groups` assigns them."""

    heads: int
    tokens: int
    chunks: int  # that each head's tokens are cut into
    groups: Groups
    panels_per_matrix: int
    gated: bool

    def launch(self, launcher: Launcher, arguments: tuple) -> None:
        if self.groups is NO_GROUPS:
            launcher.launch(arguments, self.heads * self.chunks * self.panels_per_matrix)
        else:
            launcher.launch(arguments, self.panels_per_matrix, times=self.groups.total)


class RowLookup(NamedTuple):
    """Rows to take from a table. An item is an index."""

    out: Heads
    indices: Ints
    rows: int  # in the table
    scale: float
