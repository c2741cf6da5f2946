"""Reads a checkpoint's `quantization_config`, and refuses every scheme that is not served."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, Literal

import msgspec
import torch
from msgspec import Meta, Struct

from headrace import ops
from headrace.backends import Backend
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.quantization.formats import (
    IntegersAtLoad,
    Prequantized,
    QuantizeAtLoad,
    Scheme,
    Unquantized,
    WeightFormat,
    WeightSource,
)

logger = logging.getLogger(__name__)

_BITS_AT_LOAD = {"int8": 8, "int4": 4}
_Block = tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1, multiple_of=ops.NARROWEST_GROUP)]]
_Unused = Annotated[dict, Meta(max_length=0)] | None


class _BlockFp8(Struct, tag_field="quant_method", tag="fp8"):
    scale_suffix: ClassVar[str] = "_scale_inv"

    weight_block_size: _Block
    activation_scheme: Literal["dynamic"] = "dynamic"
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"

    def scheme(self) -> Scheme:
        return Scheme(ops.FP8, *self.weight_block_size)


class _Numbers(Struct, frozen=True):
    num_bits: Literal[8]
    type: Literal["float", "int"]
    strategy: str
    symmetric: bool = True
    dynamic: bool = False
    block_structure: _Block | None = None


class _Group(Struct, frozen=True):
    weights: _Numbers
    input_activations: _Numbers
    output_activations: None = None

    def __post_init__(self) -> None:
        weights = self.weights
        inputs = self.input_activations
        if weights.strategy != ("block" if weights.block_structure else "channel"):
            raise UserError(f"weights have the strategy {weights.strategy!r}, not 'channel' or 'block'")
        if not inputs.dynamic:
            raise UserError("activation scales are static, not dynamic")
        if not (weights.symmetric and inputs.symmetric):
            raise UserError("values are asymmetric")


class _CompressedTensors(Struct, tag_field="quant_method", tag="compressed-tensors"):
    scale_suffix: ClassVar[str] = "_scale"

    format: Literal["float-quantized", "int-quantized", "naive-quantized"]
    config_groups: dict[str, _Group]
    kv_cache_scheme: None = None
    sparsity_config: _Unused = None
    transform_config: _Unused = None

    def __post_init__(self) -> None:
        if len({group.weights for group in self.config_groups.values()}) != 1:
            raise UserError("config_groups must all quantize their weights alike")

    def scheme(self) -> Scheme:
        (weights,) = {group.weights for group in self.config_groups.values()}
        dtype = ops.FP8 if weights.type == "float" else torch.int8
        return Scheme(dtype, *(weights.block_structure or ()))


def choose_format(checkpoint: Checkpoint) -> Callable[[WeightSource, Backend], WeightFormat]:
    """What makes the checkpoint's reader, given its `quantization_config` and the `quantization` option."""
    options = checkpoint.options
    asked = options.quantization
    declared = checkpoint.config.quantization_config
    if not declared:
        if asked is None:
            return Unquantized
        if asked in _BITS_AT_LOAD:
            return partial(IntegersAtLoad, bits=_BITS_AT_LOAD[asked])
        if asked != "fp8":
            raise UserError(
                f"quantization={asked} needs a checkpoint in that format; only fp8, int8 and int4 are applied at load"
            )
        return partial(QuantizeAtLoad, scheme=Scheme(ops.FP8))
    try:
        stored = msgspec.convert(declared, _BlockFp8 | _CompressedTensors)
    except msgspec.ValidationError as error:
        raise UserError(
            f"the quantization_config of {options.model} is not supported: {error}. Headrace loads block-scaled fp8, "
            "and compressed-tensors FP8 and W8A8 int8 with dynamic activations"
        ) from None
    if asked not in (None, declared["quant_method"]):
        raise UserError(f"quantization={asked}, but {options.model} is quantized as {declared['quant_method']}")
    if options.load_format == "dummy":
        return partial(_runnable, partial(QuantizeAtLoad, scheme=stored.scheme()))
    return partial(_runnable, partial(Prequantized, scheme=stored.scheme(), scale_suffix=stored.scale_suffix))


def _runnable(
    make_format: Callable[[WeightSource, Backend], Prequantized | QuantizeAtLoad],
    source: WeightSource,
    backend: Backend,
) -> WeightFormat:
    """A checkpoint's own format, unless that is FP8 and the back end's kernels cannot use it on this device."""
    stored = make_format(source, backend)
    if stored.scheme.dtype == ops.FP8 and backend.kernels and not backend.platform.has_fp8:
        logger.warning("This GPU has no FP8, so the weights are dequantized as they load, and take twice the memory")
        return stored.for_tensors()
    return stored
