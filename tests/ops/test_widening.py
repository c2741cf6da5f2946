"""Triton's kernels on weights that they widen: 4 bits, int8 with groups or zeros, and FP8 on a card without it."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from support.steps import DEVICE, assert_accurate, assert_close, randn
from support.tuning_candidates import results_of_every_candidate

from headrace import ops
from headrace.backends.triton import operands
from headrace.backends.triton.backend import KERNELS
from headrace.backends.triton.launch import hardware

BF16 = torch.bfloat16


class Kind(NamedTuple):
    dtype: torch.dtype
    group: int
    scales: torch.dtype = BF16
    has_zeros: bool = False
    is_fp4: bool = False
    has_order: bool = False


KINDS = {
    "int4": Kind(torch.uint8, 32),
    "awq": Kind(torch.uint8, 96, torch.float16, has_zeros=True),
    "gptq-ordered": Kind(torch.uint8, 128, torch.float16, has_zeros=True, has_order=True),
    "int4-row": Kind(torch.uint8, ops.WHOLE_ROW, torch.float32),
    "mxfp4": Kind(torch.uint8, 32, is_fp4=True),
    "nvfp4": Kind(torch.uint8, 16, torch.float32, is_fp4=True),
    "int8": Kind(torch.int8, 32),
    "int8-zeros": Kind(torch.int8, ops.WHOLE_ROW, torch.float32, has_zeros=True),
    "fp8": Kind(ops.FP8, 128, torch.float32),
}


@pytest.fixture(autouse=True)
def card_without_fp8(monkeypatch):
    monkeypatch.setattr(operands, "hardware", lambda: hardware()._replace(has_fp8=False))


def matrix(name, *shape):
    """Every code occurs, and scales differ in size and sign. With an order, 32 more columns are stored."""
    kind = KINDS[name]
    *rows, columns = shape
    stored = columns + 32 * kind.has_order
    is_4_bit = kind.dtype == torch.uint8
    values = torch.randint(256, (*rows, stored // (1 + is_4_bit)), dtype=torch.uint8, device=DEVICE)
    if kind.dtype == ops.FP8:
        values[values & 127 == 127] = 0  # These are NaN.
    groups = (*rows, -(-stored // kind.group))
    limit = 16 if is_4_bit else 128
    scales = randn(*groups, scale=2 / limit / columns**0.5).to(kind.scales)
    weight = ops.Quantized(values.view(kind.dtype), scales, kind.group, is_fp4=kind.is_fp4)
    if kind.has_zeros:
        least = 0 if is_4_bit else -limit
        weight = replace(weight, zeros=torch.randint(least, limit, groups, dtype=torch.int8, device=DEVICE))
    if kind.has_order:
        values[..., columns // 2 :] = weight.zeros[..., -1:].view(torch.uint8) * 0x11
        order = torch.rand(*rows[:-1], columns, device=DEVICE).argsort().int()
        weight = replace(weight, order=torch.cat([order, order[..., :32]], -1), columns=columns)
    return weight


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("tokens, dtype", [(1, torch.float32), (5, BF16), (40, torch.float32)])
def test_linear(name, tokens, dtype):
    """In fp32, any rounding of the tokens would show."""
    n = 3 if tokens == 1 else 21
    x = randn(tokens, 296, dtype=dtype)[:, :288]
    weight = matrix(name, 2 * n, 288)
    options = {
        "bias": randn(2 * n, dtype=dtype),
        "norm": ops.Norm(randn(288, dtype=dtype), 1e-5),
        "gated": True,
        "residual": randn(tokens, n, dtype=dtype),
        "scale": 0.7,
    }
    assert_close(KERNELS["linear"](x, weight, **options), ops.linear.reference(x, weight, **options))


@pytest.mark.parametrize("name", ["int4", "mxfp4", "fp8"])
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_a_token_of_any_likely_size_keeps_its_precision(name, size):
    x = randn(1, 64, scale=size)
    weight = matrix(name, 4, 64)
    assert_accurate(KERNELS["linear"](x, weight), ops.linear.reference(x, weight))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("tokens", [1, 3])
def test_rows_of_odd_length(bits, tokens):
    x = randn(tokens, 45)
    norm = ops.Norm(randn(45), 1e-5)
    weight = ops.quantize_weights(randn(7, 45), bits)
    assert_close(KERNELS["linear"](x, weight, norm=norm), ops.linear.reference(x, weight, norm=norm))

    experts = ops.ExpertWeights(*(ops.quantize_weights(randn(2, *shape), bits) for shape in [(62, 45), (45, 31)]))
    chosen = torch.tensor([[1, 0]] * tokens, dtype=torch.int32, device=DEVICE)
    arguments = x, norm, experts, ops.Routes(chosen, torch.rand(tokens, 2, device=DEVICE)), 1.0, None
    assert_close(KERNELS["run_experts"](*arguments), ops.run_experts.reference(*arguments))


@pytest.mark.parametrize("tokens, rows, k", [(1, 2, 4224), (5, 20, 4096), (130, 520, 96)])
def test_every_candidate_of_a_linear(tokens, rows, k):
    """One token takes several blocks, five split K, and many fill the largest tile."""
    x = randn(tokens, k, dtype=BF16)
    weight = matrix("awq", rows, k)
    exact = ops.linear.reference(x.float(), weight)
    for actual in results_of_every_candidate(lambda: KERNELS["linear"](x, weight)):
        assert_accurate(actual, exact)


@pytest.mark.parametrize("name, tokens", [("gptq-ordered", 1), ("gptq-ordered", 7), ("nvfp4", 1), ("fp8", 36)])
def test_run_experts(name, tokens):
    """Some routes go to no expert, and expert 3 gets none."""
    hidden = 32 if tokens == 1 else 96
    weights = ops.ExpertWeights(matrix(name, 4, 64, hidden), matrix(name, 4, hidden, 32))
    for stack in weights.gate_up, weights.down:
        stack.scales[3] = torch.nan
    experts = torch.tensor([[2, -1, 0], [1, 0, 2]], dtype=torch.int32, device=DEVICE).repeat(tokens, 1)[:tokens]
    routes = ops.Routes(experts, torch.rand(tokens, 3, device=DEVICE))
    arguments = randn(tokens, hidden), ops.Norm(randn(hidden), 1e-6), weights, routes, 0.7, None
    assert_close(KERNELS["run_experts"](*arguments), ops.run_experts.reference(*arguments))


@pytest.mark.parametrize("name", KINDS)
def test_take_rows_gives_the_very_weights(name):
    table = matrix(name, 9, 1120)
    indices = torch.tensor([8, 0, 3, 3], dtype=torch.int32, device=DEVICE)
    for dtype in BF16, torch.float32:
        actual = KERNELS["take_rows"](table, indices, 1.5, dtype=dtype)
        assert torch.equal(actual, ops.take_rows.reference(table, indices, 1.5, dtype=dtype))
