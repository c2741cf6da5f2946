"""Chooses a format from the checkpoint's `quantization_config` and the `quantization` option."""

from collections.abc import Callable
from functools import partial

from headrace import ops
from headrace.backends import Backend
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.quantization.declared import Storage, read_quantization_config
from headrace.quantization.eight_bit import Prequantized, QuantizeAtLoad
from headrace.quantization.formats import QuantizedFormat, Scheme, Unquantized, WeightFormat, WeightSource
from headrace.quantization.rounding import DummyGroups, IntegersAtLoad

MakeFormat = Callable[[WeightSource, Backend], WeightFormat]

_BITS_AT_LOAD = {"int8": 8, "int4": 4}
# vLLM names some methods after the kernels that it runs them with.
_METHOD_OF_ALIAS = {
    "auto_awq": "awq",
    "awq_marlin": "awq",
    "auto_gptq": "gptq",
    "gptq_marlin": "gptq",
    "gpt_oss_mxfp4": "mxfp4",
    "modelopt_fp4": "modelopt",
}


def choose_format(checkpoint: Checkpoint) -> MakeFormat:
    """What makes the checkpoint's reader. It reads no weights, and refuses a scheme that is not served."""
    options = checkpoint.options
    asked = options.quantization
    declared = checkpoint.config.quantization_config
    storage = read_quantization_config(declared, options.model) if declared else None
    make_stored = _stored_format(storage, is_dummy=options.load_format == "dummy")
    if asked is None:
        return make_stored
    if asked in _BITS_AT_LOAD:
        return partial(_integers_at_load, make_stored, bits=_BITS_AT_LOAD[asked])
    if asked == "fp8" and storage is None:
        return partial(QuantizeAtLoad, scheme=Scheme(ops.FP8))
    if not declared:
        raise UserError(
            f"quantization={asked} needs a checkpoint in that format; only fp8, int8 and int4 are applied at load"
        )
    if _METHOD_OF_ALIAS.get(asked, asked) != declared["quant_method"]:
        raise UserError(f"quantization={asked}, but {options.model} is quantized as {declared['quant_method']}")
    return make_stored


def _stored_format(storage: Storage | None, *, is_dummy: bool) -> MakeFormat:
    if storage is None:
        return Unquantized
    reader = storage.reader
    if is_dummy:
        reader = QuantizeAtLoad if reader is Prequantized else DummyGroups
    return partial(reader, scheme=storage.scheme)


def _integers_at_load(make_stored: MakeFormat, source: WeightSource, backend: Backend, *, bits: int) -> WeightFormat:
    stored = make_stored(source, backend)
    if isinstance(stored, QuantizedFormat) and stored.scheme.is_experts_only:
        return IntegersAtLoad(stored.for_tensors(), bits=bits, kept=stored)
    return IntegersAtLoad(stored.for_tensors(), bits=bits)
