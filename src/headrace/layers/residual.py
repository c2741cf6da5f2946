"""The residual stream, as each sublayer reads it and adds to it."""

from collections.abc import Iterable

from torch import Tensor

from headrace import ops, parallel


class Residual:
    """A sublayer's input is `norm(x)`.

    On one rank the norm is left for the next projection to fuse, and the addition rides in the last one.
    Across ranks both follow the all-reduce, and `norm` is None.
    """

    def __init__(self, h: Tensor, norms: Iterable[ops.Norm], scale: float, tp: parallel.Group) -> None:
        self.scale, self._norms, self._tp = scale, iter(norms), tp
        self.advance(h)

    def advance(self, total: Tensor) -> None:
        """For a sublayer that has added its output to `residual` itself."""
        self.x = self.residual = total
        self.norm: ops.Norm | None = next(self._norms)

    def add_projection(self, x: Tensor, weight: ops.Matrix, bias: Tensor | None) -> None:
        if self._tp.size == 1:
            self.advance(ops.linear(x, weight, bias, scale=self.scale, residual=self.residual))
        else:
            arguments = x, weight, bias, self.scale, self.residual, next(self._norms), self._tp
            (self.x, self.residual), self.norm = parallel.matmul_allreduce_add_rmsnorm(*arguments), None

    def add_partial(self, partial: Tensor) -> None:
        """Add the sum of every tensor rank's output, which is scaled already."""
        arguments = partial, self.residual, next(self._norms), self._tp
        (self.x, self.residual), self.norm = parallel.allreduce_add_rmsnorm(*arguments), None
