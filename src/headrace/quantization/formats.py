"""A reader for each way that weights are stored. Layers use them through `Weights`, and never ask which it is."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace import ops
from headrace.backends import Backend
from headrace.errors import UserError
from headrace.parallel import Shard

Unpacked = Tensor | ops.Quantized  # a matrix whose rows can still be cut and filled
VALUES_AT_ONCE = 2**22  # bounds the memory that converting a matrix takes


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        """Fill `out` with this part of a tensor. Raises a UserError if it is missing or has another shape."""


class Scheme(NamedTuple):
    """The type of a quantized weight's values, and the block of them that shares a scale."""

    dtype: torch.dtype
    block_rows: int = 1
    block_columns: int = ops.WHOLE_ROW


class WeightFormat(ABC):
    is_quantized = False  # whether `empty` makes quantized matrices

    def __init__(self, source: WeightSource, backend: Backend) -> None:
        self.source = source
        self.backend = backend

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


class _QuantizedFormat(WeightFormat):
    is_quantized = True

    def __init__(self, source: WeightSource, backend: Backend, scheme: Scheme) -> None:
        super().__init__(source, backend)
        self.scheme = scheme

    def empty(self, name: str, shards: Sequence[Shard], period: int = 0) -> ops.Quantized:
        *rows, columns = [shard.size for shard in shards]
        group = self._group(name, math.gcd(shards[-1].start, period))
        return ops.Quantized(
            values=self.backend.new_weight([*rows, columns], self.scheme.dtype),
            scales=self.backend.new_weight([*rows, -(-columns // group)], torch.float32),
            group=group,
        )

    def _group(self, name: str, offset: int) -> int:
        """The widest group that stays within the scheme's blocks, for columns cut at multiples of `offset`."""
        if self.scheme.block_columns == ops.WHOLE_ROW:
            return ops.WHOLE_ROW
        group = math.gcd(ops.WIDEST_GROUP, self.scheme.block_columns, offset)
        if group < ops.NARROWEST_GROUP:
            raise UserError(
                f"the blocks of {name} cannot be cut at column {offset}, which is no multiple of "
                f"{ops.NARROWEST_GROUP}; choose another tensor_parallel_size, or for experts enable_expert_parallel"
            )
        return group


class QuantizeAtLoad(_QuantizedFormat):
    """The source is unquantized, and its linear layers are rounded as they are read."""

    def for_tensors(self) -> WeightFormat:
        return Unquantized(self.source, self.backend)

    def read_into(self, name: str, shards: Sequence[Shard], out: ops.Quantized) -> None:
        stored = self.backend.new_weight(out.shape, self.backend.dtype)
        self.source.read_into(name, shards, stored)
        quantized = ops.quantize.reference(stored, self.scheme.dtype, out.group)
        out.values.copy_(quantized.values)
        out.scales.copy_(quantized.scales)


class IntegersAtLoad(WeightFormat):
    """The source is unquantized, and its matrices are rounded to int8 or int4 as they are read."""

    is_quantized = True

    def __init__(self, source: WeightSource, backend: Backend, *, bits: int) -> None:
        super().__init__(source, backend)
        self._bits = bits

    def for_tensors(self) -> WeightFormat:
        return Unquantized(self.source, self.backend)

    def for_vocabulary(self) -> WeightFormat:
        return IntegersAtLoad(self.source, self.backend, bits=8)

    def empty(self, name: str, shards: Sequence[Shard], period: int = 0) -> ops.Quantized:
        *rows, columns = [shard.size for shard in shards]
        row_bytes = -(-columns * self._bits // 8)
        return ops.Quantized(
            values=self.backend.new_weight([*rows, row_bytes], torch.uint8 if self._bits == 4 else torch.int8),
            scales=self.backend.new_weight([*rows, -(-columns // ops.WEIGHT_GROUP)], torch.bfloat16),
            group=ops.WEIGHT_GROUP,
            columns=columns if columns * self._bits % 8 else None,
        )

    def read_into(self, name: str, shards: Sequence[Shard], out: ops.Quantized) -> None:
        stored = self.backend.new_weight(out.shape, self.backend.dtype)
        self.source.read_into(name, shards, stored)
        if stored.is_meta:
            return
        *_, rows, columns = stored.shape
        step = max(VALUES_AT_ONCE // columns, 1)
        for start in range(0, rows, step):
            part = (..., slice(start, start + step), slice(None))
            quantized = ops.quantize_weights(stored[part], self._bits)
            out.values[part] = quantized.values
            out.scales[part] = quantized.scales


class Prequantized(_QuantizedFormat):
    """The checkpoint has 8-bit values, and their scales under the weight's name plus a suffix."""

    def __init__(self, source: WeightSource, backend: Backend, scheme: Scheme, *, scale_suffix: str) -> None:
        super().__init__(source, backend, scheme)
        self._scale_suffix = scale_suffix

    def has_scales(self, name: str) -> bool:
        return name + self._scale_suffix in self.source

    def for_matrices(self, names: Sequence[str]) -> WeightFormat:
        return self if all(map(self.has_scales, names)) else self.for_tensors()

    def for_tensors(self) -> WeightFormat:
        return Dequantizing(self)

    def read_into(self, name: str, shards: Sequence[Shard], out: ops.Quantized) -> None:
        out.scales.copy_(self._read_scales(name + self._scale_suffix, shards, out.group))
        self.source.read_into(name, shards, out.values)

    def _read_scales(self, name: str, shards: Sequence[Shard], group: int) -> Tensor:
        """A scale for each row and group of this shard, by its place among the blocks of the whole tensor."""
        *outer, rows, columns = shards
        scheme = self.scheme
        row_blocks = Shard.all_of(-(-rows.whole // scheme.block_rows))
        column_blocks = Shard.all_of(-(-columns.whole // scheme.block_columns))
        blocks = [*outer, row_blocks, column_blocks]
        stored = self.backend.new_weight([shard.size for shard in blocks], torch.float32)
        self.source.read_into(name, blocks, stored)
        each_row = torch.arange(rows.start, rows.stop, device=stored.device)
        each_group = torch.arange(columns.start, columns.stop, group, device=stored.device)
        return stored[..., each_row[:, None] // scheme.block_rows, each_group // scheme.block_columns]


class Dequantizing(WeightFormat):
    """Reads a quantized checkpoint's tensors in the model's dtype, whether or not each is stored quantized."""

    def __init__(self, stored: Prequantized) -> None:
        super().__init__(stored.source, stored.backend)
        self._stored = stored

    def read_into(self, name: str, shards: Sequence[Shard], out: Tensor) -> None:
        if not self._stored.has_scales(name):
            self.source.read_into(name, shards, out)
            return
        quantized = self._stored.empty(name, shards)
        self._stored.read_into(name, shards, quantized)
        out.copy_(ops.dequantize(quantized, out.dtype))
