"""The residual stream, as each sublayer reads it and adds to it."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from headrace import ops, parallel
from headrace.layers.linear import Linear


class Residual:
    """`total` is the sum so far, and the next sublayer's input is `norm(x)`.

    On one rank the norm is left for the next projection to fuse, and the addition rides in the last one.
    Across ranks both follow the all-reduce, so `x` is normalized already and `norm` is None.
    """

    def __init__(self, h: Tensor, norms: Iterable[ops.Norm], *, scale: float, tp: parallel.Group) -> None:
        self.scale = scale  # of each sublayer's output
        self._norms = iter(norms)
        self._tp = tp
        self.advance(h)

    def advance(self, total: Tensor) -> None:
        """Move on from a sublayer that has added its output to `total` itself."""
        self.total = total
        self.x = total
        self.norm: ops.Norm | None = next(self._norms)

    def add_projection(self, linear: Linear, x: Tensor) -> None:
        """Add a sublayer's last projection, whose inputs the tensor ranks have split."""
        if self._tp.size == 1:
            # In place, since cuBLAS would otherwise start with a copy of the residual.
            self.advance(linear(x, scale=self.scale, residual=self.total, out=self.total))
        else:
            self._add_across_ranks(linear, x)

    def add_partial(self, output: Tensor) -> None:
        """Add the sum of every tensor rank's output, which is scaled already."""
        self._add(self._tp.all_reduce(output))

    def _add_across_ranks(self, linear: Linear, x: Tensor) -> None:
        project = partial(linear, scale=self.scale)
        self._add(parallel.matmul_allreduce(project, x, width=self.total.shape[1], group=self._tp))

    def _add(self, output: Tensor) -> None:
        self.x, self.total = ops.add_rms_norm(output, self.total, next(self._norms))
        self.norm = None


class SandwichResidual(Residual):
    """Normalizes each sublayer's output too, so `norms` has two for each. That needs every rank's part summed first."""

    def add_projection(self, linear: Linear, x: Tensor) -> None:
        if self._tp.size == 1:
            self._add(linear(x, scale=self.scale))
        else:
            self._add_across_ranks(linear, x)

    def _add(self, output: Tensor) -> None:
        super()._add(ops.rms_norm(output, next(self._norms)))
