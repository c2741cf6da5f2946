"""Formats that round their weights as they read them."""

from collections.abc import Sequence

import torch

from headrace import ops
from headrace.quantization.formats import QuantizedFormat, Scheme, Unquantized, WeightFormat, bands_of
from headrace.quantization.grouped import GroupedFormat, Region, Stored

_DUMMY_STEP = 2.0**-7  # Dummy weights reach about 7 of these, so they fit 4 bits.


class IntegersAtLoad(GroupedFormat):
    """Rounds matrices to int8 or int4. Groups are those of the whole matrix, so every layout runs the same weights."""

    def __init__(self, stored: WeightFormat, *, bits: int, kept: QuantizedFormat | None = None) -> None:
        """`stored` reads the checkpoint's tensors in the model's dtype. Matrices that `kept` holds stay as they are."""
        scheme = Scheme(torch.uint8 if bits == 4 else torch.int8, block_columns=ops.WEIGHT_GROUP)
        super().__init__(stored.source, stored.backend, scheme)
        self._stored = stored
        self._kept = kept

    def for_matrices(self, names: Sequence[str]) -> WeightFormat:
        if self._kept and all(map(self._kept.holds, names)):
            return self._kept
        return self

    def for_tensors(self) -> WeightFormat:
        return self._stored

    def for_vocabulary(self) -> WeightFormat:
        return IntegersAtLoad(self._stored, bits=8)

    def _scale_dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def _read(self, name: str, region: Region) -> Stored:
        shards = [*region.outer, region.rows, region.columns]
        weights = self.backend.new_weight([shard.size for shard in shards], self.backend.dtype)
        self._stored.read_into(name, shards, weights)
        parts = [ops.quantize_weights(weights[band], self.scheme.bits) for band in bands_of(weights)]
        del weights
        return Stored(
            values=torch.cat([part.values for part in parts], dim=-2),
            scales=torch.cat([part.scales for part in parts], dim=-2),
        )


class DummyGroups(GroupedFormat):
    """Random weights in the shape that a checkpoint of this scheme would have."""

    def for_tensors(self) -> WeightFormat:
        return Unquantized(self.source, self.backend)

    def _scale_dtype(self, name: str) -> torch.dtype:
        return self.backend.dtype

    def _read(self, name: str, region: Region) -> Stored:
        scheme = self.scheme
        weights = self._read_part(name, [*region.outer, region.rows, region.columns], self.backend.dtype)
        values = weights.div_(_DUMMY_STEP).round_().clamp_(-7, 7).to(torch.int8)
        zero = ops.INT4_ZERO if scheme.bits == 4 else 0
        if scheme.is_fp4:
            values = torch.where(values < 0, 8 - values, values)  # The fourth bit is the sign.
        else:
            values += zero
        if scheme.bits == 4:
            values = ops.pack_codes(values.view(torch.uint8))
        groups = (*weights.shape[:-1], region.blocks.size)
        zeros = weights.new_full(groups, zero, dtype=torch.int8)
        return Stored(values, weights.new_full(groups, _DUMMY_STEP), zeros)
