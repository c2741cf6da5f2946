import pytest
import torch
import torch.nn.functional as F
from support.steps import DEVICE, assert_accurate, assert_close, randn

from headrace import ops


def linear_options(fused, tokens, outputs, inputs, dtype):
    rows = 2 * outputs if "gated" in fused else outputs
    weight = randn(rows, inputs, dtype=dtype, scale=inputs**-0.5)
    return weight, {
        "bias": randn(rows, dtype=dtype) if "bias" in fused else None,
        "norm": ops.Norm(randn(inputs, dtype=dtype), 1e-5) if "norm" in fused else None,
        "gated": "gated" in fused,
        "residual": randn(tokens, outputs, dtype=dtype) if "residual" in fused else None,
        "scale": 0.7 if fused else 1.0,
    }


def in_fp32(option):
    if isinstance(option, ops.Norm):
        return option._replace(weight=option.weight.float())
    return option.float() if isinstance(option, torch.Tensor) else option


@pytest.mark.parametrize("tokens", [1, 3, 40, 70])
@pytest.mark.parametrize("fused", ["", "bias", "norm gated", "residual", "norm bias gated residual"])
def test_linear(kernels, tokens, fused):
    inputs = 1100 if tokens == 1 else 300
    x = randn(tokens, inputs + 8, dtype=kernels.dtype)[:, :inputs]
    weight, options = linear_options(fused, tokens, 21, inputs, kernels.dtype)
    actual = kernels.linear(x, kernels.pack(weight, options["gated"]), **options)
    assert_close(actual, ops.linear.reference(x, weight, **options))


@pytest.mark.parametrize(
    "tokens, outputs, inputs, fused",
    [
        (1, 1536, 576, "norm gated"),
        (2, 2048, 8192, "residual"),
        (16, 960, 576, "norm bias"),
        (253, 576, 1536, "residual"),
        (4, 65, 257, "norm bias gated"),
        (5, 1, 1, "bias"),
        (121, 33, 15, "gated residual"),
    ],
)
def test_linear_at_real_and_awkward_sizes(kernels, tokens, outputs, inputs, fused):
    if kernels.interpreted and inputs > 500:
        pytest.skip("too large for the interpreter")
    x = randn(tokens, inputs, dtype=kernels.dtype)
    weight, options = linear_options(fused, tokens, outputs, inputs, kernels.dtype)
    exact = ops.linear.reference(x.float(), weight.float(), **{name: in_fp32(each) for name, each in options.items()})
    wider = torch.zeros(tokens, outputs + 5, dtype=kernels.dtype, device=DEVICE)
    kernels.linear(x, kernels.pack(weight, options["gated"]), **options, out=wider[:, :outputs])
    assert_accurate(wider[:, :outputs], exact)
    assert not wider[:, outputs:].any()


def test_swiglu_of_extreme_gates(kernels):
    gates = torch.tensor([[-60000.0], [-200.0], [-20.0], [0.0], [200.0], [60000.0]], device=DEVICE)
    weight = torch.cat([gates, torch.ones_like(gates)]).to(kernels.dtype)
    x = torch.ones(1, 1, dtype=kernels.dtype, device=DEVICE)
    actual = kernels.linear(x, kernels.pack(weight, True), gated=True)
    assert_close(actual, ops.linear.reference(x, weight, gated=True))


def clamped_swiglu(gate, up):
    gate = gate.clamp(max=2)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-2, 2) + 1)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    "activation, definition",
    [
        (ops.GEGLU, lambda gate, up: F.gelu(gate, approximate="tanh") * up),
        (ops.Activation(slope=1.702, limit=2.0, up_offset=1.0), clamped_swiglu),
    ],
    ids=["geglu", "clamped"],
)
def test_other_activations_keep_their_definitions_and_a_nan(kernels, activation, definition, tokens):
    gates = torch.tensor([-9000, -20, -2.5, -1, 0, 0.5, 1.5, 3, 9000, torch.nan, 1], device=DEVICE)
    ups = torch.tensor([1, 3, -5, 0.5, 2, -3, 1.5, 4, 0.25, 1, torch.nan], device=DEVICE)
    weight = torch.cat([gates, ups])[:, None].to(kernels.dtype)
    x = torch.ones(tokens, 1, dtype=kernels.dtype, device=DEVICE)
    expected = definition(*weight[:, 0].float().chunk(2)).to(kernels.dtype).expand(tokens, -1)
    for actual in (
        kernels.linear(x, kernels.pack(weight, True), gated=True, activation=activation),
        ops.linear.reference(x, weight, gated=True, activation=activation),
    ):
        assert_close(actual[:, :-2], expected[:, :-2])
        assert actual[:, -2:].isnan().all()


@pytest.mark.parametrize("biased", [False, True])
def test_add_rms_norm(kernels, biased):
    dtype = kernels.dtype
    x = randn(5, 72, dtype=dtype)
    residual = randn(5, 72, dtype=dtype)
    x[2] = residual[2] = 0
    norm = ops.Norm(randn(72, dtype=dtype), 1e-6, randn(72, dtype=dtype) if biased else None)
    normed, total = kernels.add_rms_norm(x, residual, norm)
    expected_normed, expected_total = ops.add_rms_norm.reference(x, residual, norm)
    assert torch.equal(total, expected_total)
    assert_close(normed, expected_normed)
    assert_close(kernels.rms_norm(x, norm), ops.rms_norm.reference(x, norm))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("width", [72, 7])
def test_take_rows(kernels, packed, width):
    table = randn(130, width, dtype=kernels.dtype)
    indices = torch.tensor([129, 0, 129, 3, 64], dtype=torch.int32, device=DEVICE)
    stored = kernels.pack(table) if packed else table
    assert torch.equal(kernels.take_rows(stored, indices), table[indices])
    assert_close(kernels.take_rows(stored, indices, 1.5), ops.take_rows.reference(table, indices, 1.5))


@pytest.mark.parametrize("tokens", [1, 3, 70])
@pytest.mark.parametrize("fused", ["residual", "bias residual", "gated residual"])
def test_the_residual_is_added_in_place(kernels, tokens, fused):
    x = randn(tokens, 72, dtype=kernels.dtype)
    weight, options = linear_options(fused, tokens, 40, 72, kernels.dtype)
    expected = ops.linear.reference(x, weight, **options)
    kernels.linear(x, kernels.pack(weight, options["gated"]), **options, out=options["residual"])
    assert_close(options["residual"], expected)
