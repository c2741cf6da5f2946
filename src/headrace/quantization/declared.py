"""Reads a checkpoint's `quantization_config`, and refuses every scheme that is not served.

The scales that a checkpoint has for activations and for the cache are not read. They are found as the model runs.
"""

from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch
from msgspec import Meta, Struct

from headrace import ops
from headrace.errors import UserError
from headrace.quantization import readers
from headrace.quantization.eight_bit import Prequantized
from headrace.quantization.formats import ALL_ROWS, QuantizedFormat, Scheme

_Block = tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1, multiple_of=ops.NARROWEST_GROUP)]]
_Unused = Annotated[dict, Meta(max_length=0)] | None
_INTEGER_TYPES = {4: torch.uint8, 8: torch.int8}
_NVFP4 = Scheme(torch.uint8, block_columns=16, is_fp4=True)
_MXFP4 = Scheme(torch.uint8, block_columns=32, is_fp4=True)
_FP8_PER_TENSOR = Scheme(ops.FP8, block_rows=ALL_ROWS)


class Storage(NamedTuple):
    reader: type[QuantizedFormat]
    scheme: Scheme


def read_quantization_config(declared: Any, model: str) -> Storage | None:
    """How the weights are stored, or None if they are not quantized."""
    try:
        return msgspec.convert(declared, _Fp8 | _CompressedTensors | _Gptq | _Awq | _ModelOpt | _Mxfp4).storage()
    except (msgspec.ValidationError, UserError) as error:
        raise UserError(
            f"the quantization_config of {model} is not supported: {error}. Headrace loads FP8, 4-bit and 8-bit "
            "integers, MXFP4 and NVFP4, with the quant_method fp8, compressed-tensors, gptq, awq, modelopt or mxfp4"
        ) from None


def _block_columns(group_size: int) -> int:
    if group_size == -1:
        return ops.WHOLE_ROW
    if group_size <= 0 or group_size % ops.NARROWEST_GROUP:
        raise UserError(f"group_size is {group_size}, not -1 or a multiple of {ops.NARROWEST_GROUP}")
    return group_size


class _Fp8(Struct, tag_field="quant_method", tag="fp8"):
    weight_block_size: _Block | None = None
    activation_scheme: Literal["dynamic", "static"] = "dynamic"
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"

    def storage(self) -> Storage:
        if self.weight_block_size is None:
            return Storage(Prequantized, _FP8_PER_TENSOR)
        return Storage(Prequantized, Scheme(ops.FP8, *self.weight_block_size))


class _Numbers(Struct, frozen=True):
    """How compressed-tensors describes a group's weights."""

    num_bits: Literal[4, 8]
    type: Literal["float", "int"]
    strategy: str
    symmetric: bool = True
    group_size: int | None = None
    block_structure: _Block | None = None
    actorder: bool | Literal["group", "dynamic", "weight", "static"] | None = None

    def as_bytes(self) -> Scheme:
        self._require(num_bits=8)
        if not self.symmetric:
            raise UserError("asymmetric weights need the format pack-quantized")
        if self._has_order:
            raise UserError("actorder by group needs the format pack-quantized")
        dtype = ops.FP8 if self.type == "float" else torch.int8
        if self.strategy == "tensor":
            return Scheme(dtype, block_rows=ALL_ROWS)
        if self.strategy == "block" and self.block_structure:
            return Scheme(dtype, *self.block_structure)
        return Scheme(dtype, block_columns=self._block_columns())

    def as_packed_integers(self) -> Scheme:
        self._require(type="int")
        return Scheme(
            dtype=_INTEGER_TYPES[self.num_bits],
            block_columns=self._block_columns(),
            has_zeros=not self.symmetric,
            has_order=self._has_order and self.strategy == "group",
        )

    def as_fp4(self, scheme: Scheme) -> Scheme:
        self._require(num_bits=4, type="float", symmetric=True, group_size=scheme.block_columns)
        if self._has_order:
            raise UserError("actorder by group is not supported for FP4")
        return scheme

    @property
    def _has_order(self) -> bool:
        return self.actorder in (True, "group", "dynamic")  # The other kinds leave no trace in the tensors.

    def _block_columns(self) -> int:
        if self.strategy == "channel":
            return ops.WHOLE_ROW
        if self.strategy == "group" and self.group_size:
            return _block_columns(self.group_size)
        raise UserError(
            f"weights have the strategy {self.strategy!r}, which lacks its size or does not suit the format"
        )

    def _require(self, **wanted: object) -> None:
        for field, value in wanted.items():
            if getattr(self, field) != value:
                raise UserError(f"weights have {field} {getattr(self, field)!r}, and their format needs {value!r}")


class _Group(Struct, frozen=True):
    weights: _Numbers
    input_activations: dict | None = None
    output_activations: None = None


class _Sparsity(Struct):
    format: Literal["dense"] = "dense"  # Pruned weights are then stored as zeros, like any others.


class _CompressedTensors(Struct, tag_field="quant_method", tag="compressed-tensors"):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    sparsity_config: _Sparsity | None = None
    transform_config: _Unused = None

    def storage(self) -> Storage | None:
        groups = (self.config_groups or {}).values()
        kinds = {group.weights for group in groups}
        if not kinds:
            return None
        if len(kinds) > 1:
            raise UserError("config_groups must all quantize their weights alike")
        (weights,) = kinds
        match self.format:
            case "float-quantized" | "int-quantized" | "naive-quantized":
                is_weights_only = not all(group.input_activations for group in groups)
                return Storage(Prequantized, weights.as_bytes()._replace(is_weights_only=is_weights_only))
            case "pack-quantized":
                return Storage(readers.CompressedIntegers, weights.as_packed_integers())
            case "mxfp4-pack-quantized":
                return Storage(readers.Mxfp4, weights.as_fp4(_MXFP4))
            case "nvfp4-pack-quantized":
                return Storage(readers.Nvfp4, weights.as_fp4(_NVFP4))
        raise UserError(f"the format is {self.format!r}")


class _Gptq(Struct, tag_field="quant_method", tag="gptq"):
    bits: Literal[4, 8]
    group_size: int
    sym: bool = False  # Unless it is stated, the zeros are read.
    desc_act: bool = False
    static_groups: bool = False  # With it, the groups are formed before the columns are ordered.
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # a newer name for the same
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, Any] | None = None
    adapter: _Unused = None

    def storage(self) -> Storage:
        if self.is_marlin_format:
            raise UserError("is_marlin_format is set")
        for pattern, settings in (self.dynamic or {}).items():
            if settings and not pattern.startswith("-:"):
                raise UserError(f"dynamic gives the layers {pattern!r} settings of their own")
        scheme = Scheme(
            dtype=_INTEGER_TYPES[self.bits],
            block_columns=_block_columns(self.group_size),
            has_zeros=not self.sym,
            has_order=self.desc_act and not self.static_groups and self.group_size != -1,
        )
        is_v2 = (self.checkpoint_format or self.format) == "gptq_v2"
        return Storage(readers.GptqV2 if is_v2 else readers.Gptq, scheme)


class _Awq(Struct, tag_field="quant_method", tag="awq"):
    bits: Literal[4]
    group_size: int
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"  # a newer name for the same
    backend: str | None = None

    def storage(self) -> Storage:
        if self.backend == "llm-awq":
            raise UserError("the backend is 'llm-awq'")
        return Storage(readers.Awq, Scheme(torch.uint8, block_columns=_block_columns(self.group_size), has_zeros=True))


class _Mxfp4(Struct, tag_field="quant_method", tag="mxfp4"):
    def storage(self) -> Storage:
        return Storage(readers.Mxfp4Blocks, _MXFP4._replace(is_experts_only=True))


class _ModelOpt(Struct, tag_field="quant_method", tag="modelopt"):
    quant_algo: Literal["FP8", "NVFP4", "W4A16_NVFP4"] | None

    def storage(self) -> Storage | None:
        if self.quant_algo is None:
            return None
        if self.quant_algo == "FP8":
            return Storage(Prequantized, _FP8_PER_TENSOR)
        return Storage(readers.ModelOptNvfp4, _NVFP4)
