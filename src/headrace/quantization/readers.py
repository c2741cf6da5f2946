"""A reader for each packing of integers or FP4 that checkpoints use. All assume a little-endian machine."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from headrace import ops
from headrace.parallel import Shard
from headrace.quantization.grouped import GroupedFormat, Region, Stored

_AWQ_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # where in its word each of 8 neighboring rows lies


class _Reader(GroupedFormat):
    """A layer's tensors are named after its unquantized one, with these words in place of `weight`."""

    VALUES: ClassVar[str]
    SCALES: ClassVar[str]
    ORDER: ClassVar[str | None] = None

    def holds(self, name: str) -> bool:
        return name.endswith(".weight") and _beside(name, self.VALUES) in self.source

    def _scale_dtype(self, name: str) -> torch.dtype:
        return self._float_type(_beside(name, self.SCALES))

    def _order_name(self, name: str) -> str | None:
        if self.ORDER is None or not self.holds(name):
            return None
        order_name = _beside(name, self.ORDER)
        return order_name if self.scheme.has_order or order_name in self.source else None


class _IntegerReader(_Reader):
    """Unsigned codes fill int32 words from the lowest bits up."""

    def _words(self, codes: Shard) -> Shard:
        return _containers(codes, 32 // self.scheme.bits)

    def _as_values(self, words: Tensor) -> Tensor:
        """From words that run along each row."""
        values = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return values if self.scheme.bits == 4 else _centered(values)

    def _as_zeros(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8) if self.scheme.bits == 4 else _centered(codes)

    def _split_rows(self, words: Tensor, rows: Shard, places: Sequence[int] | None = None) -> Tensor:
        """[..., words, n] -> [..., rows, n] in uint8, for words that each hold a code of several rows."""
        bits = self.scheme.bits
        words = words.contiguous()
        places = places or range(32 // bits)
        codes = [(words >> (place * bits)).to(torch.uint8) & (2**bits - 1) for place in places]
        return torch.stack(codes, dim=-2).flatten(-3, -2).narrow(-2, rows.start % len(places), rows.size)


class CompressedIntegers(_IntegerReader):
    """compressed-tensors' `pack-quantized`. Values are packed along the rows, and zeros down the columns."""

    VALUES = "weight_packed"
    SCALES = "weight_scale"
    ORDER = "weight_g_idx"

    def _read(self, name: str, region: Region) -> Stored:
        outer, rows, columns, blocks = region
        words = self._read_part(_beside(name, self.VALUES), [*outer, rows, self._words(columns)], torch.int32)
        scales = self._read_part(_beside(name, self.SCALES), [*outer, rows, blocks], torch.float32)
        zeros = None
        if self.scheme.has_zeros:
            zeros_name = _beside(name, "weight_zero_point")
            zero_words = self._read_part(zeros_name, [*outer, self._words(rows), blocks], torch.int32)
            zeros = self._as_zeros(self._split_rows(zero_words, rows))
        return Stored(self._as_values(words), scales, zeros)


class _TransposedReader(_IntegerReader):
    """GPTQ and AWQ store every tensor with a column for each output."""

    VALUES = "qweight"
    SCALES = "scales"

    def _read_transposed(self, name: str, shards: Sequence[Shard], dtype: torch.dtype) -> Tensor:
        *outer, rows, columns = shards
        return self._read_part(name, [*outer, columns, rows], dtype).mT

    def _read_scales(self, name: str, region: Region) -> Tensor:
        shards = [*region.outer, region.rows, region.blocks]
        return self._read_transposed(_beside(name, self.SCALES), shards, torch.float32)

    def _read_zero_words(self, name: str, region: Region) -> Tensor:
        shards = [*region.outer, self._words(region.rows), region.blocks]
        return self._read_transposed(_beside(name, "qzeros"), shards, torch.int32)


class GptqV2(_TransposedReader):
    ORDER = "g_idx"

    def _read(self, name: str, region: Region) -> Stored:
        shards = [*region.outer, region.rows, self._words(region.columns)]
        words = self._read_transposed(_beside(name, self.VALUES), shards, torch.int32)
        zeros = None
        if self.scheme.has_zeros:
            zeros = self._as_zeros(self._split_rows(self._read_zero_words(name, region), region.rows))
        return Stored(self._as_values(words), self._read_scales(name, region), zeros)


class Gptq(GptqV2):
    """The first and usual version stores each zero less 1."""

    def _read_zero_words(self, name: str, region: Region) -> Tensor:
        # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from its neighbor.
        ones = 0x11111111 if self.scheme.bits == 4 else 0x01010101
        return super()._read_zero_words(name, region) + ones


class Awq(_TransposedReader):
    """AutoAWQ's GEMM layout, in which a word of values holds one input's weight in 8 outputs."""

    def _read(self, name: str, region: Region) -> Stored:
        shards = [*region.outer, self._words(region.rows), region.columns]
        words = self._read_transposed(_beside(name, self.VALUES), shards, torch.int32)
        zeros = self._split_rows(self._read_zero_words(name, region), region.rows, _AWQ_PLACES)
        return Stored(
            values=ops.pack_codes(self._split_rows(words, region.rows, _AWQ_PLACES)),
            scales=self._read_scales(name, region),
            zeros=self._as_zeros(zeros),
        )


class _Fp4Reader(_Reader):
    """The codes are packed as `ops.Quantized` has them, so formats differ only in their scales."""

    VALUES = "weight_packed"
    SCALES = "weight_scale"

    def _read_values(self, name: str, region: Region) -> Tensor:
        shards = [*region.outer, region.rows, _containers(region.columns, 2)]
        return self._read_part(_beside(name, self.VALUES), shards, torch.uint8)

    def _read_scales(self, name: str, region: Region, dtype: torch.dtype) -> Tensor:
        return self._read_part(_beside(name, self.SCALES), [*region.outer, region.rows, region.blocks], dtype)


class Mxfp4(_Fp4Reader):
    """Each 32 values share a power of two, which bf16 holds exactly."""

    def _scale_dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def _read(self, name: str, region: Region) -> Stored:
        exponents = self._read_scales(name, region, torch.uint8)
        return Stored(self._read_values(name, region), _powers_of_two(exponents))


class Mxfp4Blocks(GroupedFormat):
    """gpt-oss's MXFP4. Its tensors have a suffix after the unquantized name, and each block's bytes are a dimension."""

    def holds(self, name: str) -> bool:
        return f"{name}_blocks" in self.source

    def _scale_dtype(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def _read(self, name: str, region: Region) -> Stored:
        shards = [*region.outer, region.rows, region.blocks]
        block_bytes = Shard.all_of(self.scheme.block_columns // 2)
        values = self._read_part(f"{name}_blocks", [*shards, block_bytes], torch.uint8)
        exponents = self._read_part(f"{name}_scales", shards, torch.uint8)
        return Stored(values.flatten(-2), _powers_of_two(exponents))


class Nvfp4(_Fp4Reader):
    """Each 16 values share an FP8 scale, and the matrix has one more, by which compressed-tensors divides."""

    def _scale_dtype(self, name: str) -> torch.dtype:
        return self.backend.dtype

    def _read(self, name: str, region: Region) -> Stored:
        scales = self._read_scales(name, region, ops.FP8).float() * self._read_global_scale(name, region)
        return Stored(self._read_values(name, region), scales)

    def _read_global_scale(self, name: str, region: Region) -> Tensor:
        return 1 / self._read_tensor_scale(_beside(name, "weight_global_scale"), region.outer)


class ModelOptNvfp4(Nvfp4):
    """ModelOpt keeps the weight's name for the codes, and multiplies by the matrix's scale."""

    VALUES = "weight"

    def holds(self, name: str) -> bool:
        return name.endswith(".weight") and _beside(name, self.SCALES) in self.source

    def _read_global_scale(self, name: str, region: Region) -> Tensor:
        return self._read_tensor_scale(_beside(name, "weight_scale_2"), region.outer)


def _beside(name: str, word: str) -> str:
    return name.removesuffix("weight") + word


def _containers(codes: Shard, capacity: int) -> Shard:
    """The words or bytes in which these codes lie."""
    return Shard(codes.start // capacity, -(-codes.stop // capacity), -(-codes.whole // capacity))


def _powers_of_two(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _centered(codes: Tensor) -> Tensor:
    """From uint8 to int8, less 128."""
    return (codes ^ 128).view(torch.int8)
