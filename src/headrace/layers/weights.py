"""How a layer asks for its tensors, or for this rank's share of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from headrace.ops import Norm
from headrace.parallel import Grid, Share

Dim = int | Share  # a whole dimension, or part of one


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

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source

    def empty(self, *dims: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty([as_share(dim).size for dim in dims], dtype=dtype or self.dtype, device=self.device)

    def read_into(self, out: Tensor, name: str, *dims: Dim) -> None:
        self.source.read_into(self.prefix + name, [as_share(dim) for dim in dims], out)

    def take(self, name: str, *dims: Dim, dtype: torch.dtype | None = None) -> Tensor:
        return self.stack({name: dims[0]}, *dims[1:], dtype=dtype)

    def stack(self, rows: dict[str, Dim], *columns: Dim, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors, one above another, read straight into place."""
        heights = [as_share(dim).size for dim in rows.values()]
        out = self.empty(sum(heights), *columns, dtype=dtype)
        for (name, dim), part in zip(rows.items(), out.split(heights)):
            self.read_into(part, name, dim, *columns)
        return out

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.take(f"{name}.weight", width), float(eps))
