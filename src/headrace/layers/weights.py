"""How a layer asks for its tensors, or for this rank's shard of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from headrace import ops
from headrace.backends import Backend
from headrace.cache_groups import Group
from headrace.kv_cache.field import CacheField
from headrace.ops import Norm
from headrace.parallel import Mesh, Shard
from headrace.quantization import Unpacked, WeightFormat

Dim = int | Shard  # a whole dimension, or part of one
Rows = Mapping[str, Dim | list[Shard]]  # each tensor's rows, or several runs of them


def as_shard(dim: Dim) -> Shard:
    return dim if isinstance(dim, Shard) else Shard.all_of(dim)


@dataclass(frozen=True, kw_only=True)
class Weights:
    """The tensors under one prefix of a checkpoint: `weights / "mlp" / "up_proj"`."""

    format: WeightFormat
    backend: Backend
    mesh: Mesh
    fp8_cache: bool
    on_layer_loaded: Callable[[], None]
    norm_weight_offset: float = 0.0
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.format.source

    def is_quantized(self, name: str) -> bool:
        """Whether this matrix would run quantized."""
        return self.for_matrices([name]).format.is_quantized

    def take(self, name: str, *dims: Dim, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor, in the model's dtype unless another is given."""
        return self.stack({name: dims[0]}, *dims[1:], dtype=dtype)

    def stack(self, rows: Rows, *columns: Dim, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors, one above another, read straight into place."""
        out = self.empty(_height(rows), *columns, dtype=dtype)
        self.for_tensors()._fill(out, rows, *columns)
        return out

    def matrix(self, rows: Rows, columns: Dim) -> Unpacked:
        """As `stack`, for the weights of linear layers, which stay quantized if they all are. It is not yet packed."""
        weights = self.for_matrices(rows)
        out = weights.empty_matrix(next(iter(rows)), _height(rows), columns)
        weights._fill(out, rows, columns)
        return out

    def norm(self, name: str, width: int, eps: float) -> Norm:
        """An RMSNorm. Where the model adds 1 to the weight, the sum stays in fp32: 16 bits would lose small ones."""
        if not self.norm_weight_offset:
            return Norm(self.take(f"{name}.weight", width), float(eps))
        weight = self.take(f"{name}.weight", width, dtype=torch.float32)
        return Norm(weight.add_(self.norm_weight_offset), float(eps))

    def cache_field(self, heads: int, *parts: int, rest: int = 0, window: int = 0) -> CacheField:
        """For each token and head: `parts`, which an FP8 cache rounds with a scale each, and then `rest` values."""
        group: Group = "window" if window else "full"
        if self.fp8_cache:
            row_bytes = ops.fp8_row_bytes(parts, rest, self.backend.dtype)
            return CacheField(heads, row_bytes, torch.uint8, group=group, window=window)
        return CacheField(heads, sum(parts) + rest, group=group, window=window)

    # A layer that lays out its own memory chooses a format, makes room in it, and then reads into that.

    def for_tensors(self) -> Self:
        return replace(self, format=self.format.for_tensors())

    def for_vocabulary(self) -> Self:
        return replace(self, format=self.format.for_vocabulary())

    def for_matrices(self, names: Iterable[str]) -> Self:
        return replace(self, format=self.format.for_matrices([self.prefix + name for name in names]))

    def empty(self, *dims: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return self.backend.new_weight([as_shard(dim).size for dim in dims], dtype or self.backend.dtype)

    def empty_matrix(self, name: str, *dims: Dim, period: int = 0) -> Unpacked:
        return self.format.empty(self.prefix + name, [as_shard(dim) for dim in dims], period)

    def read_into(self, out: Unpacked, name: str, *dims: Dim) -> None:
        if self.backend.device.type == "meta":  # Such tensors have no data to fill.
            return
        self.format.read_into(self.prefix + name, [as_shard(dim) for dim in dims], out)

    def _fill(self, out: Unpacked, rows: Rows, *columns: Dim) -> None:
        start = 0
        for name, run in _runs_of(rows):
            stop = start + run.size
            self.read_into(out[start:stop], name, run, *columns)
            start = stop


def _runs_of(rows: Rows) -> Iterator[tuple[str, Shard]]:
    for name, runs in rows.items():
        if isinstance(runs, list):
            yield from ((name, run) for run in runs)
        else:
            yield name, as_shard(runs)


def _height(rows: Rows) -> int:
    return sum(run.size for _, run in _runs_of(rows))
