"""FP8 and int8 weights that are stored a value to a byte, and so are read straight into place."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.parallel import Shard
from headrace.quantization.formats import ALL_ROWS, QuantizedFormat, Unquantized, WeightFormat

_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # Whatever their names say, both multiply the values.


class _EightBitFormat(QuantizedFormat):
    def empty(self, name: str, shards: Sequence[Shard], period: int = 0) -> ops.Quantized:
        *rows, columns = [shard.size for shard in shards]
        offset = math.gcd(shards[-1].start, period)
        group = self.scheme.widest_group(offset)
        if group < ops.NARROWEST_GROUP:
            raise UserError(
                f"the blocks of {name} cannot be cut at column {offset}, which is no multiple of "
                f"{ops.NARROWEST_GROUP}; choose another tensor_parallel_size, or for experts enable_expert_parallel"
            )
        return ops.Quantized(
            values=self.backend.new_weight([*rows, columns], self.scheme.dtype),
            scales=self.backend.new_weight([*rows, -(-columns // group)], self._scale_dtype(name)),
            group=group,
        )

    def _scale_dtype(self, name: str) -> torch.dtype:
        return torch.float32  # which products of two 8-bit operands need


class QuantizeAtLoad(_EightBitFormat):
    """The source is unquantized, and its linear layers are rounded as they are read."""

    def for_tensors(self) -> WeightFormat:
        return Unquantized(self.source, self.backend)

    def read_into(self, name: str, shards: Sequence[Shard], out: ops.Quantized) -> None:
        stored = self.backend.new_weight(out.shape, self.backend.dtype)
        self.source.read_into(name, shards, stored)
        quantized = ops.quantize.reference(stored, self.scheme.dtype, out.group)
        out.values.copy_(quantized.values)
        out.scales.copy_(quantized.scales)


class Prequantized(_EightBitFormat):
    """The checkpoint has 8-bit values, and their scales under the weight's name plus a suffix."""

    def holds(self, name: str) -> bool:
        return any(name + suffix in self.source for suffix in _SCALE_SUFFIXES)

    def read_into(self, name: str, shards: Sequence[Shard], out: ops.Quantized) -> None:
        out.scales.copy_(self._read_scales(self._scale_name(name), shards, out.group))
        self.source.read_into(name, shards, out.values)

    def _scale_dtype(self, name: str) -> torch.dtype:
        if self.scheme.is_weights_only:
            return self._float_type(self._scale_name(name))
        return super()._scale_dtype(name)

    def _scale_name(self, name: str) -> str:
        names = [name + suffix for suffix in _SCALE_SUFFIXES]
        for each in names:
            if each in self.source:
                return each
        raise UserError(f"the checkpoint lacks the scales {' or '.join(names)}")

    def _read_scales(self, name: str, shards: Sequence[Shard], group: int) -> Tensor:
        """A scale for each row and group of this shard, by its place among the blocks of the whole tensor."""
        *outer, rows, columns = shards
        scheme = self.scheme
        if scheme.block_rows == ALL_ROWS:
            return self._read_tensor_scale(name, outer)
        row_blocks = Shard.all_of(-(-rows.whole // scheme.block_rows))
        column_blocks = Shard.all_of(-(-columns.whole // scheme.block_columns))
        stored = self._read_part(name, [*outer, row_blocks, column_blocks], torch.float32)
        each_row = torch.arange(rows.start, rows.stop, device=stored.device)
        each_group = torch.arange(columns.start, columns.stop, group, device=stored.device)
        return stored[..., each_row[:, None] // scheme.block_rows, each_group // scheme.block_columns]
