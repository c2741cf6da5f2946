"""How a layer asks for its tensors, or for this rank's share of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.cache_field import CacheField
from headrace.layers.scheme import Scheme
from headrace.ops import Matrix, Norm, Quantised
from headrace.parallel import Grid, Share

Dim = int | Share  # a whole dimension, or part of one
M = TypeVar("M", bound=Matrix)


def as_share(dim: Dim) -> Share:
    return dim if isinstance(dim, Share) else Share(0, dim, dim)


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read_into(self, name: str, shares: Sequence[Share], out: Tensor) -> None:
        """Fill `out`, or raise a ValueError that names the tensor if it is missing or has another shape."""


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of a checkpoint: `weights / "mlp" / "up_proj"`."""

    source: WeightSource
    dtype: torch.dtype
    device: torch.device
    grid: Grid
    on_layer_loaded: Callable[[], None] = lambda: None
    prefix: str = ""
    scheme: Scheme | None = None
    fp8_cache: bool = False

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source

    def empty(self, *dims: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty([as_share(dim).size for dim in dims], dtype=dtype or self.dtype, device=self.device)

    def empty_matrix(self, names: Iterable[str], *dims: Dim, period: int = 0) -> Matrix:
        """Room for linear layers' weights, which is quantised if all those named are.

        `period` is for matrices whose columns lie that far apart in one stored tensor.
        """
        scheme, names, columns = self.scheme, list(names), as_share(dims[-1])
        if not scheme or (scheme.suffix and not all(name + scheme.suffix in self for name in names)):
            return self.empty(*dims)
        group = scheme.group(self.prefix + names[0], math.gcd(columns.start, period))
        scales = self.empty(*dims[:-1], -(-columns.size // group), dtype=torch.float32)
        return Quantised(self.empty(*dims, dtype=scheme.dtype), scales, group)

    def read_into(self, out: Matrix, name: str, *dims: Dim) -> None:
        """Quantises or dequantises the stored tensor, if `out` is of the other kind."""
        scheme, shares = self.scheme, [as_share(dim) for dim in dims]
        if isinstance(out, Tensor):
            if scheme and scheme.suffix and name + scheme.suffix in self:
                out.copy_(ops.dequantise(self.matrix({name: dims[0]}, *dims[1:]), out.dtype))
            else:
                self.source.read_into(self.prefix + name, shares, out)
        elif scheme and scheme.suffix:
            out.scales.copy_(self._scales(name + scheme.suffix, shares, scheme.block, out.group))
            self.source.read_into(self.prefix + name, shares, out.values)
        else:
            made = ops.quantise.definition(self.take(name, *dims), out.values.dtype, out.group)
            out.values.copy_(made.values)
            out.scales.copy_(made.scales)

    def take(self, name: str, *dims: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return self.stack({name: dims[0]}, *dims[1:], dtype=dtype)

    def stack(self, rows: dict[str, Dim], *columns: Dim, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors, one above another, read straight into place."""
        return self._fill(self.empty(_height(rows), *columns, dtype=dtype), rows, columns)

    def matrix(self, rows: dict[str, Dim], *columns: Dim) -> Matrix:
        """As `stack`, for the weights of linear layers."""
        return self._fill(self.empty_matrix(rows, _height(rows), *columns), rows, columns)

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.take(f"{name}.weight", width), float(eps))

    def cache_field(self, heads: int, *parts: int, rest: int = 0) -> CacheField:
        """For each token and head: `parts`, which an FP8 cache rounds with a scale each, and then `rest` values."""
        if self.fp8_cache:
            return CacheField(heads, ops.fp8_row_bytes(parts, rest, self.dtype), torch.uint8)
        return CacheField(heads, sum(parts) + rest)

    def _fill(self, out: M, rows: dict[str, Dim], columns: Sequence[Dim]) -> M:
        start = 0
        for name, dim in rows.items():
            self.read_into(out[start : (start := start + as_share(dim).size)], name, dim, *columns)
        return out

    def _scales(self, name: str, shares: list[Share], block: tuple[int, int], group: int) -> Tensor:
        """A scale for each row and group of this share, by its place among the blocks of the whole tensor."""
        *outer, rows, columns = shares
        blocks = [Share(0, count := -(-share.whole // side), count) for share, side in zip((rows, columns), block)]
        stored = self.empty(*outer, *blocks, dtype=torch.float32)
        self.source.read_into(self.prefix + name, [*outer, *blocks], stored)
        row = torch.arange(rows.start, rows.stop, device=self.device)
        column = torch.arange(columns.start, columns.stop, group, device=self.device)
        return stored[..., row[:, None] // block[0], column // block[1]]


def _height(rows: dict[str, Dim]) -> int:
    return sum(as_share(dim).size for dim in rows.values())
