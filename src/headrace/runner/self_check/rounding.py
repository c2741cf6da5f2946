"""Tells a wrong result from one that was only rounded differently."""

from typing import Any

import torch
from torch import Tensor

from headrace import ops
from headrace.ops.cache_rows import decode_rows
from headrace.runner.self_check.calls import ACTIVATIONS, Call, map_tensors

TOLERANCE = 0.02  # a few roundings in bf16, relative to a token's values
_JITTER = 2**-8  # the most that one rounding in bf16 changes a value by
_NOISE_FACTOR = 3
_NOISE_DRAWS = 4
_PEAK_FACTOR = 3  # One value may be this much further off than a token's are on average.
_LEAST_LSE = -100.0  # stands for the -inf of a query without keys


def relative_errors(actual: Tensor, expected: Tensor, floor: float = 0.0) -> Tensor:
    """Each row's error as a share of its size, or of `floor`. Values that `expected` has no number for are skipped."""
    actual = actual.flatten(1).float()
    expected = expected.flatten(1).float()
    is_known = expected.isfinite()
    errors = torch.where(is_known, actual - expected, 0).abs().nan_to_num(torch.inf, posinf=torch.inf)
    sizes = torch.where(is_known, expected, 0).abs().clamp(min=floor)
    on_average = errors.norm(dim=1) / sizes.norm(dim=1)
    at_worst = errors.amax(1) / sizes.amax(1) / _PEAK_FACTOR
    return torch.maximum(on_average, at_worst).nan_to_num(0, posinf=torch.inf)


def compare(before: Call, actual: Call, expected: Call) -> tuple[str | None, float]:
    """How a kernel's outputs are wrong, if they are, and their greatest error.

    Some calls magnify rounding, as attention does with large keys. An error past the tolerance is therefore held
    against what rounding the inputs does to the reference itself.
    """
    errors = _errors(actual, expected)
    allowed = dict.fromkeys(errors, TOLERANCE)
    generator = torch.Generator(next(iter(expected.outputs().values())).device).manual_seed(0)
    for _ in range(_NOISE_DRAWS):
        if all(errors[name] <= allowed[name] for name in errors):
            break
        for name, noise in _errors(_run_with_noise(before, generator), expected).items():
            allowed[name] = max(allowed[name], TOLERANCE + _NOISE_FACTOR * noise)
    for name, error in errors.items():
        if error > allowed[name]:
            return f"its `{name}` is off by {error:.0%}, where rounding explains {allowed[name]:.0%}", error
    return None, max(errors.values(), default=0.0)


def _errors(actual: Call, expected: Call) -> dict[str, float]:
    ours = _values(actual, expected)
    errors = {}
    for name, reference in _values(expected, expected).items():
        if reference.numel():
            floor = 1.0 if name == "lses" else 0.0  # An error in a logarithm counts however small that is.
            errors[name] = float(relative_errors(ours[name], reference, floor).max())
    return errors


def _values(call: Call, expected: Call) -> dict[str, Tensor]:
    """The outputs that have a meaning, each with a row for every token."""
    values = call.outputs()
    if "cache" in values:
        values["cache"] = _cached_rows(call)
    if "state" in values:
        # The two parts of a row differ in size, so an error in one could hide beside the other.
        rows = values["state"].flatten(0, 2)
        history_start = ops.DeltaNetShape.of(call["weights"]).history_start
        values["state"], values["state.history"] = rows.tensor_split([history_start], 1)
    if call.op is ops.gqa_decode_part:
        values["result"] = values.pop("result.0")
        values["lses"] = values.pop("result.1")
        expected_lses = expected.result[1]
    elif call.op is ops.absorbed_attention and "lses" in values:
        expected_lses = expected["lses"]
    else:
        return values
    has_no_keys = expected_lses == -torch.inf
    values["result"] = values["result"].masked_fill(has_no_keys[..., None], 0)
    values["lses"] = values["lses"].clamp(min=_LEAST_LSE)
    return values


def _cached_rows(call: Call) -> Tensor:
    """[slots and heads, width], decoded if the cache is in FP8."""
    match call.arguments:
        case {"qkv": qkv, "spec": spec}:
            like = qkv
            parts = [spec.split(qkv, call["cache"]).width] * 2
        case {"inputs": inputs, "spec": spec}:
            like = inputs
            parts = [len(spec.key_norm.weight)]
        case {"h": h, "weights": weights}:
            like = h
            parts = [len(weights.kv_norm.weight)]
        case _:
            like = call["q"].absorbed
            parts = [like.shape[2]]
    return decode_rows(call["cache"].flatten(0, 2), like.dtype, *parts)


def _run_with_noise(before: Call, generator: torch.Generator) -> Call:
    """The reference, on inputs that are each off by about a rounding, and quantized wherever a kernel may do so."""

    def jitter(x: Tensor) -> Tensor:
        noise = torch.randn(x.shape, generator=generator, device=x.device)
        return (x * (1 + _JITTER * noise)).to(x.dtype)

    inputs = {name: map_tensors(jitter, before[name]) for name in ACTIVATIONS if name in before.arguments}
    return before.run_reference({ops.linear.name: _linear_on_quantized_inputs}, **inputs)


def _linear_on_quantized_inputs(
    x: Tensor, weight: ops.Matrix, bias: Tensor | None = None, *, norm: ops.Norm | None = None, **rest: Any
) -> Tensor:
    if norm:
        x = ops.rms_norm(x, norm)
    if isinstance(weight, ops.Quantized) and not weight.is_weights_only:
        x = ops.dequantize(ops.quantize(x, weight.values.dtype, weight.group), x.dtype)
    return ops.linear.reference(x, weight, bias, **rest)
