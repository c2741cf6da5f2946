import pytest
import torch
from support.steps import DEVICE, DTYPES, assert_close, randn

from headrace import ops
from headrace.backends.triton.backend import KERNELS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 3, 40, 70])
@pytest.mark.parametrize("fused", ["", "bias", "norm gated", "residual", "norm bias gated residual"])
def test_linear(dtype, tokens, fused):
    n, k = 21, 1100 if tokens == 1 else 300
    rows = 2 * n if "gated" in fused else n
    x, weight = randn(tokens, k + 8, dtype=dtype)[:, :k], randn(rows, k, dtype=dtype, scale=k**-0.5)
    options = {
        "bias": randn(rows, dtype=dtype) if "bias" in fused else None,
        "norm": ops.Norm(randn(k, dtype=dtype), 1e-5) if "norm" in fused else None,
        "gated": "gated" in fused,
        "residual": randn(tokens, n, dtype=dtype) if "residual" in fused else None,
        "scale": 0.7 if fused else 1.0,
    }
    assert_close(KERNELS["linear"](x, weight, **options), ops.linear.reference(x, weight, **options))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("biased", [False, True])
def test_add_rms_norm(dtype, biased):
    x, residual = randn(5, 72, dtype=dtype), randn(5, 72, dtype=dtype)
    x[2], residual[2] = 0, 0
    norm = ops.Norm(randn(72, dtype=dtype), 1e-6, randn(72, dtype=dtype) if biased else None)
    (normed, total), expected = (
        KERNELS["add_rms_norm"](x, residual, norm),
        ops.add_rms_norm.reference(x, residual, norm),
    )
    assert torch.equal(total, expected[1])
    assert_close(normed, expected[0])
    assert_close(KERNELS["rms_norm"](x, norm), ops.rms_norm.reference(x, norm))


def test_take_rows():
    table, indices = randn(9, 72), torch.tensor([8, 0, 8, 3], dtype=torch.int32, device=DEVICE)
    assert_close(KERNELS["take_rows"](table, indices, 1.5), ops.take_rows.reference(table, indices, 1.5))
