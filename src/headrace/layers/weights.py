"""How a layer asks for its tensors, or for this rank's share of them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from headrace import ops
from headrace.backends import Backend
from headrace.kv_cache.field import CacheField
from headrace.layers.scheme import Scheme
from headrace.ops import Matrix, Norm, Quantized
from headrace.parallel import Mesh, Shard

Dim = int | Shard  # a whole dimension, or part of one
M = TypeVar("M", bound=Matrix)


def as_shard(dim: Dim) -> Shard:
    return dim if isinstance(dim, Shard) else Shard(0, dim, dim)


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        """Fill `out`, or raise a ValueError that names the tensor if it is missing or has another shape."""


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of a checkpoint: `weights / "mlp" / "up_proj"`."""

    source: WeightSource
    backend: Backend
    mesh: Mesh
    on_layer_loaded: Callable[[], None] = lambda: None
    prefix: str = ""
    scheme: Scheme | None = None
    fp8_cache: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.backend.dtype

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source

    def empty(self, *dims: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty([as_shard(dim).size for dim in dims], dtype=dtype or self.dtype, device=self.device)

    def empty_matrix(self, names: Iterable[str], *dims: Dim, period: int = 0) -> Matrix:
        """Room for linear layers' weights, which is quantized if all those named are.

        `period` is for matrices whose columns lie that far apart in one stored tensor.
        """
        scheme, names, columns = self.scheme, list(names), as_shard(dims[-1])
        if not scheme or (scheme.suffix and not all(name + scheme.suffix in self for name in names)):
            return self.empty(*dims)
        group = scheme.group(self.prefix + names[0], math.gcd(columns.start, period))
        scales = self.empty(*dims[:-1], -(-columns.size // group), dtype=torch.float32)
        return Quantized(self.empty(*dims, dtype=scheme.dtype), scales, group)

    def read_into(self, out: Matrix, name: str, *dims: Dim) -> None:
        """Quantizes or dequantizes the stored tensor, if `out` is of the other kind."""
        scheme, shards = self.scheme, [as_shard(dim) for dim in dims]
        if isinstance(out, Tensor):
            if scheme and scheme.suffix and name + scheme.suffix in self:
                out.copy_(ops.dequantize(self.matrix({name: dims[0]}, *dims[1:]), out.dtype))
            else:
                self.source.read_into(self.prefix + name, shards, out)
        elif scheme and scheme.suffix:
            out.scales.copy_(self._scales(name + scheme.suffix, shards, scheme.block, out.group))
            self.source.read_into(self.prefix + name, shards, out.values)
        else:
            made = ops.quantize.reference(self.take(name, *dims), out.values.dtype, out.group)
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
            self.read_into(out[start : (start := start + as_shard(dim).size)], name, dim, *columns)
        return out

    def _scales(self, name: str, shards: list[Shard], block: tuple[int, int], group: int) -> Tensor:
        """A scale for each row and group of this share, by its place among the blocks of the whole tensor."""
        *outer, rows, columns = shards
        blocks = [Shard(0, count := -(-shard.whole // side), count) for shard, side in zip((rows, columns), block)]
        stored = self.empty(*outer, *blocks, dtype=torch.float32)
        self.source.read_into(self.prefix + name, [*outer, *blocks], stored)
        row = torch.arange(rows.start, rows.stop, device=self.device)
        column = torch.arange(columns.start, columns.stop, group, device=self.device)
        return stored[..., row[:, None] // block[0], column // block[1]]


def _height(rows: dict[str, Dim]) -> int:
    return sum(as_shard(dim).size for dim in rows.values())
