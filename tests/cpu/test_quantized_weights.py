"""The integer kernels, on every kind of quantized weight."""

from dataclasses import replace

import pytest
import torch
from support.backends import cpu_kernels, cpu_targets
from support.steps import assert_close

from headrace import ops
from headrace.backends.cpu.quantized_weights import QuantizedPanels
from headrace.backends.cpu.target import Target

TARGETS = [name for name in cpu_targets() if Target.parse(name).multiplies_integers]


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name != TARGETS[0])) for name in TARGETS])
def kernels(request):
    torch.manual_seed(0)
    return cpu_kernels(request.param)


KINDS = {
    "int8": {"bits": 8, "group": 32},
    "int8, a scale for each row": {"bits": 8, "group": ops.WHOLE_ROW, "scale_dtype": torch.float32},
    "int8 with zeros": {"bits": 8, "group": 128, "has_zeros": True},
    "int4": {"bits": 4, "group": 32},
    "int4 with zeros": {"bits": 4, "group": 96, "has_zeros": True, "scale_dtype": torch.float16},
    "int4 in activation order": {"bits": 4, "group": 64, "has_zeros": True, "has_order": True},
    "mxfp4": {"bits": 4, "group": 32, "is_fp4": True},
    "nvfp4": {"bits": 4, "group": 16, "is_fp4": True, "scale_dtype": torch.float32},
}


def random_matrix(*shape, bits, group, has_zeros=False, has_order=False, is_fp4=False, scale_dtype=torch.bfloat16):
    """Every code occurs, and scales differ widely, so that a wrong one shows."""
    *rows, columns = shape
    values = torch.randint(256, (*rows, columns * bits // 8), dtype=torch.uint8)
    groups = (*rows, -(-columns // group))
    scales = (0.2 + torch.rand(groups)) * columns**-0.5 / 2 ** (bits - 2)
    matrix = ops.Quantized(values.view(torch.int8) if bits == 8 else values, scales.to(scale_dtype), group)
    if has_zeros:
        matrix = replace(matrix, zeros=torch.randint(16, groups, dtype=torch.int8))
    if has_order:
        matrix = replace(matrix, order=torch.rand(*rows[:-1], columns).argsort().int())
    return replace(matrix, is_fp4=is_fp4)


def relative_error(actual, exact):
    return ((actual.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).max()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gated", [False, True])
def test_linear_is_accurate_and_the_same_in_any_batch(kernels, kind, gated):
    weight = random_matrix(140, 588, **KINDS[kind])
    packed = kernels.pack(weight, gated)
    assert isinstance(packed, QuantizedPanels)
    assert torch.equal(ops.dequantize(packed, torch.float32), ops.dequantize(weight, torch.float32))

    x = torch.randn(127, 600).to(kernels.dtype)[:, :588]
    norm = ops.Norm((1 + torch.randn(588) / 4).to(kernels.dtype), 1e-6)
    actual = kernels.linear(x, packed, norm=norm, gated=gated)
    # Inputs round by about 0.5%. SwiGLU multiplies two such sums, and leaves a few outputs to dominate.
    exact = ops.linear.reference(x.float(), weight, norm=norm, gated=gated)
    assert relative_error(actual, exact) < (0.04 if gated else 0.012)
    for tokens in (1, 2, 3, 4, 5):
        assert torch.equal(kernels.linear(x[-tokens:], packed, norm=norm, gated=gated), actual[-tokens:])


@pytest.mark.parametrize("kind", ["int8", "int4", "mxfp4"])
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_the_largest_products_do_not_overflow(kernels, kind, byte):
    weight = random_matrix(16, 64, **KINDS[kind])
    weight.values.view(torch.uint8).fill_(byte)
    x = torch.tensor([[3.0], [-3.0]]).repeat(1, 64).to(kernels.dtype)
    assert_close(kernels.linear(x, kernels.pack(weight)), ops.linear.reference(x, weight))


def test_an_outlier_coarsens_only_its_own_group_and_a_nan_only_its_own_token(kernels):
    weight = random_matrix(64, 256, **KINDS["int4"])
    weight.scales[:, 0] = 0
    x = torch.randn(4, 256).to(kernels.dtype)
    x[0, 3] = 5000
    x[1] = 0
    x[2, 100] = torch.nan
    x[3, 100] = torch.inf
    actual = kernels.linear(x, kernels.pack(weight))
    assert relative_error(actual[0], ops.linear.reference(x[0].float(), weight)) < 0.02
    assert not actual[1].any() and not actual[2:].isfinite().any()


@pytest.mark.parametrize("kind", ["int8", "int4 in activation order", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 130])
def test_run_experts(kernels, kind, tokens):
    weights = ops.ExpertWeights(random_matrix(5, 80, 96, **KINDS[kind]), random_matrix(5, 96, 40, **KINDS[kind]))
    packed = ops.ExpertWeights(kernels.pack(weights.gate_up, True), kernels.pack(weights.down))
    assert torch.equal(ops.dequantize(packed.down[3], torch.float32), ops.dequantize(weights.down[3], torch.float32))
    experts = torch.tensor([[4, 2, -1], [1, 4, 0]], dtype=torch.int32).repeat(tokens, 1)[:tokens]
    routes = ops.Routes(experts, torch.rand(tokens, 3))
    x = torch.randn(tokens, 96).to(kernels.dtype)
    exact = ops.run_experts.reference(x.float(), None, weights, routes, 0.7, None)
    assert relative_error(kernels.run_experts(x, None, packed, routes, 0.7, None), exact) < 0.04


@pytest.mark.parametrize("kind", ["int8", "int4 with zeros", "nvfp4"])
def test_take_rows(kernels, kind):
    table = random_matrix(130, 300, **KINDS[kind])
    indices = torch.tensor([129, 0, 77, 130], dtype=torch.int32)
    rows = kernels.take_rows(kernels.pack(table), indices, dtype=kernels.dtype)
    assert torch.equal(rows[:3], ops.dequantize(table, kernels.dtype)[indices[:3]])
    assert rows[3].isnan().all()


@pytest.mark.parametrize("bits", [4, 8])
def test_weights_are_quantized_as_closely_as_by_the_reference(kernels, bits):
    weights = (torch.distributions.StudentT(4).sample((3, 50, 256)) * 0.02).to(kernels.dtype)
    weights[0, 0] = 0
    weights[0, 1, 5] = torch.nan
    weights[0, 2, 5] = torch.inf
    made = ops.dequantize(kernels.quantize_weights(weights, bits), torch.float32)
    expected = ops.dequantize(ops.quantize_weights.reference(weights, bits), torch.float32)
    for each in (made, expected):
        assert not each[0, 0].any() and not each[0, 1:3, 5].isfinite().any() and each[0, 1:3, 32:].isfinite().all()
    assert (made[1:] == expected[1:]).float().mean() > 0.97
    assert (made - weights)[1:].norm() <= 1.002 * (expected - weights)[1:].norm()


def test_fp8_weights_become_int8_with_little_more_error(kernels):
    weights = torch.randn(2, 70, 256) * 0.02
    fp8 = ops.quantize.reference(weights, ops.FP8, 128)
    packed = kernels.pack(fp8)
    assert isinstance(packed, QuantizedPanels)
    errors = [(ops.dequantize(each, torch.float32) - weights).norm() for each in (packed, fp8)]
    assert errors[0] < 1.04 * errors[1]
