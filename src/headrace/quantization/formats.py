"""The interface of a way to store weights. Layers use a format through `Weights`, and never ask which it is."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from headrace import ops
from headrace.backends import Backend
from headrace.errors import UserError
from headrace.parallel import Shard

Unpacked = Tensor | ops.Quantized  # a matrix whose rows can still be cut and filled
ALL_ROWS = 2**30  # as the height of a block
VALUES_AT_ONCE = 2**22
_SHORT_FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16}


class WeightSource(Protocol):
    """Each method raises a UserError if the tensor is missing."""

    def __contains__(self, name: str) -> bool: ...

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        """Fill `out` with this part of a tensor. Raises a UserError if it has another shape."""

    def read_whole(self, name: str) -> Tensor:
        """A small tensor as it is stored, on the host."""

    def type_name(self, name: str) -> str:
        """A tensor's type as safetensors spells it, such as BF16."""


class Scheme(NamedTuple):
    """The type of a quantized weight's values, and the block of them that shares a scale."""

    dtype: torch.dtype  # uint8 for 4-bit codes
    block_rows: int = 1
    block_columns: int = ops.WHOLE_ROW
    has_zeros: bool = False
    is_fp4: bool = False
    has_order: bool = False  # whether a block's columns are scattered over the row
    is_weights_only: bool = False  # for FP8 and int8 in bytes, whose inputs may otherwise be quantized
    is_experts_only: bool = False  # whether the scheme leaves every other layer unquantized

    @property
    def bits(self) -> int:
        return 4 if self.dtype is torch.uint8 else 8

    def widest_group(self, offset: int = 0) -> int:
        """The widest group that stays within the blocks, for columns cut at multiples of `offset`."""
        if self.block_columns == ops.WHOLE_ROW:
            return ops.WHOLE_ROW
        return math.gcd(ops.WIDEST_GROUP, self.block_columns, offset)


class WeightFormat(ABC):
    is_quantized = False  # whether `empty` makes quantized matrices

    def __init__(self, source: WeightSource, backend: Backend) -> None:
        self.source = source
        self.backend = backend

    def viewing(self, view: Callable[[WeightSource], WeightSource]) -> Self:
        """The same format, which reads from `view(source)`."""
        viewer = copy.copy(self)
        viewer.source = view(self.source)
        for name, inner in vars(self).items():
            if isinstance(inner, WeightFormat):  # It reads on this one's behalf.
                setattr(viewer, name, inner.viewing(view))
        return viewer

    def for_matrices(self, names: Sequence[str]) -> "WeightFormat":
        """The format for these linear layers, which are to run as one matrix."""
        return self

    def for_tensors(self) -> "WeightFormat":
        """The format for what is never run quantized."""
        return self

    def for_vocabulary(self) -> "WeightFormat":
        """The format for the embedding and the output head."""
        return self.for_tensors()

    def empty(self, name: str, shards: Sequence[Shard], period: int = 0) -> Unpacked:
        """Room for this part of a matrix. `period` is for matrices whose columns lie that far apart in `name`."""
        return self.backend.new_weight([shard.size for shard in shards], self.backend.dtype)

    @abstractmethod
    def read_into(self, name: str, shards: Sequence[Shard], out: Any) -> None:
        """Fill some rows of what `empty` made."""


class Unquantized(WeightFormat):
    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        self.source.read_into(name, shards, out)


class QuantizedFormat(WeightFormat):
    is_quantized = True

    def __init__(self, source: WeightSource, backend: Backend, scheme: Scheme) -> None:
        super().__init__(source, backend)
        self.scheme = scheme

    def holds(self, name: str) -> bool:
        """Whether this weight is among the quantized ones. The tensors decide that, not the config's lists."""
        return ".experts." in name or not self.scheme.is_experts_only

    def for_matrices(self, names: Sequence[str]) -> WeightFormat:
        return self if all(map(self.holds, names)) else self.for_tensors()

    def for_tensors(self) -> WeightFormat:
        return Dequantizing(self)

    def _float_type(self, name: str) -> torch.dtype:
        """The smallest type of those that scales may have which holds this tensor."""
        return _SHORT_FLOATS.get(self.source.type_name(name), torch.float32)

    def _read_part(self, name: str, shards: Sequence[Shard], dtype: torch.dtype) -> Tensor:
        part = torch.empty([shard.size for shard in shards], dtype=dtype, device=self.backend.device)
        self.source.read_into(name, shards, part)
        return part

    def _read_tensor_scale(self, name: str, outer: Sequence[Shard]) -> Tensor:
        """[..., 1, 1]: a matrix's one scale, or one for each matrix of a stack. Tools differ in its dimensions."""
        scales = self.source.read_whole(name).to(self.backend.device, torch.float32)
        if scales.numel() == 1:
            return scales.reshape([1] * (len(outer) + 2))
        stack = [shard.whole for shard in outer]
        if scales.numel() != math.prod(stack):
            raise UserError(
                f"the tensor {name} has shape {list(scales.shape)}; quantization_config implies one scale for a matrix"
            )
        return scales.reshape(*stack, 1, 1)[tuple(slice(shard.start, shard.stop) for shard in outer)]


class Dequantizing(WeightFormat):
    """Reads a quantized checkpoint's tensors in the model's dtype, whether or not each is stored quantized."""

    def __init__(self, stored: QuantizedFormat) -> None:
        super().__init__(stored.source, stored.backend)
        self._stored = stored

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        if not self._stored.holds(name):
            self.source.read_into(name, shards, out)
            return
        quantized = self._stored.empty(name, shards)
        self._stored.read_into(name, shards, quantized)
        assert isinstance(quantized, ops.Quantized)
        for band in bands_of(out):
            out[band] = ops.dequantize(quantized.map_rows(itemgetter(band)), out.dtype)


def bands_of(matrix: Tensor) -> list[tuple[Any, ...]]:
    """Indices that each take a few rows, so that converting a large matrix needs little memory."""
    *_, rows, columns = matrix.shape
    height = max(VALUES_AT_ONCE // columns, 1)
    return [(..., slice(start, start + height), slice(None)) for start in range(0, rows, height)]
