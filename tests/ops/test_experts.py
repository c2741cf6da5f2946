import pytest
import torch
from support.steps import DEVICE, Batch, assert_close, randn

from headrace import ops

HIDDEN, WIDTH, EXPERTS = 72, 20, 12


def gatings(dtype):
    # Every biased score is negative, so a dropped group masked with 0 would win.
    bias = randn(EXPERTS, scale=0.3) - 3
    return [
        ops.Gating(3),
        ops.Gating(2, renormalize=True, shared=2),
        ops.Gating(3, factor=1.5, groups=3, top_groups=2),
        ops.Gating(4, sigmoid=True, renormalize=True, factor=2.5, bias=bias, groups=3, top_groups=2, shared=1),
        ops.Gating(4, renormalize=True, shared=2, gates_shared=True, logit_bias=randn(EXPERTS, dtype=dtype)),
    ]


@pytest.mark.parametrize("which", range(5))
def test_route(kernels, which):
    dtype = kernels.dtype
    batch, gating = Batch([(0, 6)]), gatings(dtype)[which]
    x, router = randn(9, HIDDEN, dtype=dtype), randn(EXPERTS, HIDDEN, dtype=dtype, scale=0.2)
    x[4], x[5] = 0, torch.nan  # All scores tie in one row, and are broken in the next.
    routes = kernels.route(x, None, kernels.pack(router), gating, batch.kernel_step(padded=True, kernels=kernels))
    expected = ops.route.reference(x[:5], None, router, gating, batch.step())
    assert torch.equal(routes.experts[:5], expected.experts)
    assert_close(routes.weights[:5], expected.weights)
    assert routes.experts[5].min() >= 0 and routes.experts[5, : gating.top_k].max() < EXPERTS
    assert (routes.experts[6:] == -1).all()


def test_route_over_hundreds_of_experts(kernels):
    batch = Batch([(0, 2)])
    gating = ops.Gating(10, renormalize=True, shared=1, gates_shared=True)
    x = randn(2, 16, dtype=kernels.dtype)
    router = randn(513, 16, dtype=kernels.dtype, scale=0.3)
    routes = kernels.route(x, None, kernels.pack(router), gating, batch.kernel_step(padded=False, kernels=kernels))
    expected = ops.route.reference(x, None, router, gating, batch.step())
    assert torch.equal(routes.experts, expected.experts)
    assert_close(routes.weights, expected.weights)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_split_router_tells_apart_experts_that_round_alike(kernels, tokens):
    batch = Batch([(0, tokens)])
    gating = ops.Gating(3, sigmoid=True, shared=1, gates_shared=True)
    x = randn(tokens, HIDDEN, dtype=kernels.dtype).abs()
    common_row = randn(HIDDEN, dtype=torch.bfloat16, scale=0.1).float()
    router = common_row + common_row.abs() * torch.arange(EXPERTS + 1, device=DEVICE)[:, None] * 2**-16
    split = kernels.pack(ops.split_router(router, kernels.dtype))
    routes = kernels.route(x, None, split, gating._replace(split_router=True), batch.kernel_step(kernels=kernels))
    assert routes.experts.tolist() == [[11, 10, 9, 12]] * tokens
    expected = ops.route.reference(x.float(), None, router, gating, batch.step())
    torch.testing.assert_close(routes.weights, expected.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_mixture_of_one_expert_is_that_mlp_times_its_gate(kernels, tokens):
    """A gated shared expert runs so, if it cannot join the others."""
    dtype = kernels.dtype
    x = randn(tokens, HIDDEN, dtype=dtype)
    gate, gate_up = randn(1 + 2 * WIDTH, HIDDEN, dtype=dtype, scale=HIDDEN**-0.5).split([1, 2 * WIDTH])
    down = randn(HIDDEN, WIDTH, dtype=dtype, scale=WIDTH**-0.5)
    step = Batch([(0, tokens)]).kernel_step(kernels=kernels)
    routes = kernels.route(x, None, kernels.pack(gate), ops.Gating(1, sigmoid=True), step)
    weights = ops.ExpertWeights(kernels.pack(gate_up[None], gated=True), kernels.pack(down[None]))
    mlp = ops.linear.reference(ops.linear.reference(x, gate_up, gated=True), down)
    assert_close(kernels.run_experts(x, None, weights, routes, 1.0, None), mlp * (x @ gate.T).sigmoid())


@pytest.mark.parametrize("tokens", [1, 5])
def test_experts_with_biases_and_clamps(kernels, tokens):
    dtype = kernels.dtype
    weights = ops.ExpertWeights(
        gate_up=randn(4, 2 * WIDTH, HIDDEN, dtype=dtype, scale=HIDDEN**-0.5),
        down=randn(4, HIDDEN, WIDTH, dtype=dtype, scale=WIDTH**-0.5),
        gate_up_bias=randn(4, 2 * WIDTH, dtype=dtype),
        down_bias=randn(4, HIDDEN, dtype=dtype),
        activation=ops.Activation(slope=1.702, limit=0.8, up_offset=1.0),
    )
    packed = weights._replace(gate_up=kernels.pack(weights.gate_up, gated=True), down=kernels.pack(weights.down))
    experts = torch.tensor([[3, -1, 1], [0, 3, 2]], dtype=torch.int32, device=DEVICE).repeat(tokens, 1)[:tokens]
    x = randn(tokens, HIDDEN, dtype=dtype)
    rest = (ops.Routes(experts, torch.rand(tokens, 3, device=DEVICE)), 0.7, x)
    assert_close(kernels.run_experts(x, None, packed, *rest), ops.run_experts.reference(x, None, weights, *rest))


@pytest.mark.parametrize("tokens, crowded", [(1, False), (2, False), (21, False), (70, True), (240, True)])
def test_run_experts(kernels, tokens, crowded):
    dtype = kernels.dtype
    gate_up = randn(EXPERTS, 2 * WIDTH, HIDDEN, dtype=dtype, scale=HIDDEN**-0.5)
    down = randn(EXPERTS, HIDDEN, WIDTH, dtype=dtype, scale=WIDTH**-0.5)
    experts = torch.rand(tokens, EXPERTS, device=DEVICE).topk(3).indices.int()
    if crowded:
        experts[:] = torch.tensor([11, 0, 5])
    experts[-1, 1] = -1
    unused = [expert for expert in range(EXPERTS) if expert not in experts]
    gate_up[unused], down[unused] = torch.nan, torch.nan
    x, norm = randn(tokens, HIDDEN, dtype=dtype), ops.Norm(randn(HIDDEN, dtype=dtype), 1e-6)
    routes = ops.Routes(experts, torch.rand(tokens, 3, device=DEVICE))
    rest = (routes, 0.7, None if tokens == 2 else x)
    packed = ops.ExpertWeights(kernels.pack(gate_up, gated=True), kernels.pack(down))
    expected = ops.run_experts.reference(x, norm, ops.ExpertWeights(gate_up, down), *rest)
    assert_close(kernels.run_experts(x, norm, packed, *rest), expected)
