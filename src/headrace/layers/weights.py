"""How a layer asks for its tensors."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from headrace.ops import Norm


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read_into(self, name: str, out: Tensor) -> None:
        """Fill `out`, or raise a ValueError that names the tensor if it is missing or has another shape."""


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of a checkpoint: `weights / "mlp" / "up_proj"`."""

    source: WeightSource
    dtype: torch.dtype
    device: torch.device
    on_layer_loaded: Callable[[], None] = lambda: None
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.source

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def read_into(self, name: str, out: Tensor) -> None:
        self.source.read_into(self.prefix + name, out)

    def take(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.stack({name: shape[0]}, *shape[1:], dtype=dtype)

    def stack(self, rows: dict[str, int], *columns: int, dtype: torch.dtype | None = None) -> Tensor:
        """The named tensors, one above another, read straight into place."""
        out = self.empty(sum(rows.values()), *columns, dtype=dtype)
        for name, part in zip(rows, out.split(list(rows.values()))):
            self.read_into(name, part)
        return out

    def norm(self, name: str, width: int, eps: float) -> Norm:
        return Norm(self.take(f"{name}.weight", width), float(eps))
