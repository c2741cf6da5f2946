"""Cuts a rank's shard out of weights whose rows are quantized in blocks of columns, however they are stored.

A kernel's group is a run of stored columns with one scale. A shard's blocks may be no such runs, because of activation
order or of where the cut falls. Its columns are then sorted by block, and each block is padded to whole groups.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.parallel import Shard
from headrace.quantization.formats import QuantizedFormat, WeightFormat

_PADDING = -1  # in place of a column
_UNSET = -1  # in an order that no rows have been read into


class Region(NamedTuple):
    """The part of a stored matrix that covers a shard."""

    outer: Sequence[Shard]  # the matrices of a stack
    rows: Shard
    columns: Shard  # It starts at a multiple of 32, and ends at one or with the row.
    blocks: Shard


class Stored(NamedTuple):
    """A region's tensors, with the types and the packing of `ops.Quantized`. Values may run past its columns."""

    values: Tensor
    scales: Tensor  # [..., rows, blocks]
    zeros: Tensor | None = None


class _Placement(NamedTuple):
    columns: Tensor  # for each stored column, the shard's column or _PADDING
    blocks: Tensor  # for each group, the block whose scale it takes


class GroupedFormat(QuantizedFormat):
    @abstractmethod
    def _read(self, name: str, region: Region) -> Stored: ...

    @abstractmethod
    def _scale_dtype(self, name: str) -> torch.dtype: ...

    def _order_name(self, name: str) -> str | None:
        """The tensor that gives each column's block, if the checkpoint has one."""
        return None

    def for_matrices(self, names: Sequence[str]) -> WeightFormat:
        orders = [self.source.read_whole(order) for order in map(self._order_name, names) if order]
        if not all(torch.equal(order, orders[0]) for order in orders[1:]):
            return self.for_tensors()  # One matrix has one order.
        return super().for_matrices(names)

    def empty(self, name: str, shards: Sequence[Shard], period: int = 0) -> ops.Quantized:
        *rows, columns = [shard.size for shard in shards]
        scheme = self.scheme
        new_weight = self.backend.new_weight
        group = scheme.widest_group(math.gcd(shards[-1].start, period))
        stored = columns + columns % 2 if scheme.bits == 4 else columns
        order = None
        narrowest = min(ops.NARROWEST_GROUP, scheme.block_columns)
        if scheme.has_order or group < narrowest:
            is_cut = columns < shards[-1].whole
            group = narrowest if is_cut else group
            stored = group * self._count_sorted_groups(name, shards, group=group, is_cut=is_cut)
            order = new_weight([*rows[:-1], stored], torch.int32).fill_(_UNSET)
        groups = [*rows, -(-stored // group)]
        return ops.Quantized(
            values=new_weight([*rows, stored * scheme.bits // 8], scheme.dtype),
            scales=new_weight(groups, self._scale_dtype(name)),
            group=group,
            zeros=new_weight(groups, torch.int8) if scheme.has_zeros else None,
            is_fp4=scheme.is_fp4,
            order=order,
            columns=None if stored == columns else columns,
        )

    def read_into(self, name: str, shards: Sequence[Shard], out: ops.Quantized) -> None:
        if out.values.is_meta or not out.values.numel():
            return
        *outer, rows, columns = shards
        placement = self._place(name, columns, out)
        blocks = Shard(
            start=int(placement.blocks.min()),
            stop=int(placement.blocks.max()) + 1,
            whole=self._count_blocks(columns),
        )
        region = Region(outer=outer, rows=rows, columns=_aligned(columns), blocks=blocks)
        stored = self._read(name, region)

        each_group = (placement.blocks - blocks.start).to(out.values.device)
        out.scales.copy_(_take_columns(stored.scales, each_group))
        if out.zeros is not None:
            assert stored.zeros is not None
            out.zeros.copy_(_take_columns(stored.zeros, each_group))
        skipped = columns.start - region.columns.start
        splits_bytes = out.bits == 4 and (skipped % 2 or columns.size % 2)
        if out.order is None and not splits_bytes:
            out.values.copy_(stored.values.narrow(-1, skipped * out.bits // 8, out.values.shape[-1]))
            return
        wanted = placement.columns.to(out.values.device)
        _move_values(stored.values, wanted, skipped=skipped, out=out)
        if out.order is not None:
            _set_order(name, out.order, wanted.clamp(min=0))

    def _count_blocks(self, columns: Shard) -> int:
        return -(-columns.whole // self.scheme.block_columns)

    def _count_sorted_groups(self, name: str, shards: Sequence[Shard], *, group: int, is_cut: bool) -> int:
        """The groups that the columns fill once sorted. For a stack, the most that any of its matrices can need."""
        *rows, columns = shards
        if len(rows) == 1:
            return len(_sort_columns(self._read_blocks(name, columns), group).blocks)
        if self.scheme.has_order and is_cut:
            blocks = min(columns.size, self._count_blocks(columns))
            return (columns.size + blocks * (group - 1)) // group
        return -(-columns.size // group) + is_cut  # A cut run needs padding only at its two ends.

    def _read_blocks(self, name: str, columns: Shard) -> Tensor:
        """The block of each of these columns."""
        in_sequence = torch.arange(columns.whole) // self.scheme.block_columns
        order_name = self._order_name(name)
        if order_name is None:
            return in_sequence[columns.start : columns.stop]
        blocks = self.source.read_whole(order_name).long()
        if not torch.equal(blocks.sort().values, in_sequence):
            raise UserError(f"the tensor {order_name} does not deal {columns.whole} columns into groups of group_size")
        if not self.scheme.has_order and not torch.equal(blocks, in_sequence):
            raise UserError(f"the tensor {order_name} holds an activation order, and quantization_config implies none")
        return blocks[columns.start : columns.stop]

    def _place(self, name: str, columns: Shard, out: ops.Quantized) -> _Placement:
        blocks = self._read_blocks(name, columns)
        if out.order is None:
            placement = _Placement(columns=torch.arange(columns.size), blocks=blocks[:: out.group])
        else:
            placement = _sort_columns(blocks, out.group)
        spare_columns = out.stored_columns - len(placement.columns)
        spare_groups = out.scales.shape[-1] - len(placement.blocks)
        assert spare_columns >= 0, "`empty` left room for any placement"
        return _Placement(
            columns=F.pad(placement.columns, (0, spare_columns), value=_PADDING),
            blocks=F.pad(placement.blocks, (0, spare_groups), value=int(placement.blocks[-1])),
        )


def _aligned(columns: Shard) -> Shard:
    unit = ops.NARROWEST_GROUP
    stop = min(-(-columns.stop // unit) * unit, columns.whole)
    return Shard(columns.start // unit * unit, stop, columns.whole)


def _sort_columns(blocks: Tensor, group: int) -> _Placement:
    """Given each column's block, gather each block's columns and pad them to whole groups."""
    counts = blocks.bincount()
    padding = -counts % group
    padding_before = padding.cumsum(0) - padding
    sorted_blocks, by_block = blocks.sort(stable=True)
    columns = torch.full((len(blocks) + int(padding.sum()),), _PADDING)
    columns[torch.arange(len(blocks)) + padding_before[sorted_blocks]] = by_block
    return _Placement(columns=columns, blocks=torch.repeat_interleave((counts + padding) // group))


def _take_columns(matrix: Tensor, columns: Tensor) -> Tensor:
    return matrix.gather(-1, columns.expand(*matrix.shape[:-1], -1))


def _move_values(values: Tensor, columns: Tensor, *, skipped: int, out: ops.Quantized) -> None:
    """Fill `out.values` with these columns, counted from `skipped`. Padding gets the value that means 0."""
    if out.bits == 4:
        values = ops.unpack_codes(values)
    values = _take_columns(values, columns.clamp(min=0) + skipped)
    (padding,) = torch.where(columns == _PADDING)
    if out.zeros is not None:
        values[..., padding] = _take_columns(out.zeros, padding // out.group).view(values.dtype)
    else:
        values[..., padding] = ops.INT4_ZERO if out.bits == 4 and not out.is_fp4 else 0
    out.values.copy_(ops.pack_codes(values) if out.bits == 4 else values)


def _set_order(name: str, order: Tensor, columns: Tensor) -> None:
    """The rows of one matrix, which may come from several tensors, share an order."""
    if not ((order == _UNSET) | (order == columns)).all():
        raise UserError(f"{name} has another activation order than the projection that shares its input")
    order.copy_(columns)
