"""The choices that Triton's matrix products make, each against the reference."""

import pytest
import torch
from support.steps import DEVICE, Batch, assert_accurate, assert_close, randn
from support.tuning_candidates import results_of_every_candidate

from headrace import ops
from headrace.backends.triton import route_sort
from headrace.backends.triton.backend import KERNELS
from headrace.backends.triton.tiles import matmul as tiles
from headrace.backends.triton.tiles.tunable import watching_entries

BF16 = torch.bfloat16
KINDS = {"bf16": None, "fp8-block": (ops.FP8, 128), "int8": (torch.int8, ops.WHOLE_ROW)}


def matrix(kind, *shape):
    values = randn(*shape, scale=shape[-1] ** -0.5)
    if KINDS[kind] is None:
        return values.to(BF16)
    sizes = 1 + torch.arange(shape[-1], device=DEVICE) // 128 % 7  # so that another group's scale shows
    return ops.quantize.reference(values * sizes / 4, *KINDS[kind])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens, outputs", [(1, 5), (5, 50)])
def test_every_candidate_of_a_deep_linear(kind, tokens, outputs):
    """Five tokens' product has too few rows to fill the SMs, and so K is split."""
    x = randn(tokens, 4096, dtype=BF16)
    weight = matrix(kind, 2 * outputs, 4096)
    bias = randn(2 * outputs, dtype=BF16)
    residual = randn(tokens, outputs, dtype=BF16, scale=0.1)
    wide_weight = ops.dequantize(weight, torch.float32).float()
    exact = ops.linear.reference(x.float(), wide_weight, bias.float(), gated=True, residual=residual.float())
    for actual in results_of_every_candidate(lambda: KERNELS["linear"](x, weight, bias, gated=True, residual=residual)):
        assert_accurate(actual, exact)


def test_a_deep_product_with_few_rows_is_split_and_a_shallow_one_is_not():
    sizes = {"tokens": 16, "rows": 32, "group": ops.WHOLE_ROW, "itemsize": 2, "weight_itemsize": 2}
    assert tiles.linear_tile(k=7168, **sizes).splits > 1
    assert tiles.linear_tile(k=2048, **sizes).splits == 1


def experts_and_routes(kind, tokens):
    weights = ops.ExpertWeights(matrix(kind, 3, 2 * 12, 40), matrix(kind, 3, 40, 12))
    experts = torch.rand(tokens, 3, device=DEVICE).topk(2).indices.int()
    return weights, ops.Routes(experts, torch.rand(tokens, 2, device=DEVICE))


@pytest.mark.parametrize("kind, tokens", [("bf16", 1), ("bf16", 5), ("bf16", 40), ("bf16", 100), ("int8", 5)])
def test_every_candidate_of_the_experts(kind, tokens):
    x = randn(tokens, 40, dtype=BF16)
    arguments = x, None, *experts_and_routes(kind, tokens), 1.0, None
    expected = ops.run_experts.reference(*arguments)
    for actual in results_of_every_candidate(lambda: KERNELS["run_experts"](*arguments)):
        assert_close(actual, expected)


def test_a_rank_tiles_for_its_own_share_of_the_routes_and_runs_all_that_come():
    x = randn(100, 40, dtype=BF16)
    weights, routes = experts_and_routes("bf16", 100)
    with watching_entries() as entries:
        actual = KERNELS["run_experts"](x, None, weights, routes._replace(local_share=1 / 8), 1.0, None)
    assert entries == [tiles.EXPERTS_FEW_ROUTES]
    assert_close(actual, ops.run_experts.reference(x, None, weights, routes, 1.0, None))


@pytest.mark.parametrize("num_routes, num_experts", [(1024, 5), (1025, 5), (20_000, 257)])
def test_routes_are_sorted_by_expert(num_routes, num_experts):
    experts = torch.randint(-1, num_experts, (num_routes, 1), dtype=torch.int32, device=DEVICE)
    experts[experts == 3] = 0
    result = route_sort.sort_routes(ops.Routes(experts, experts.float()), num_experts)
    taken = (experts[:, 0] >= 0).nonzero()[:, 0]
    order = result.order[: len(taken)].long()
    assert torch.equal(order.sort().values, taken)
    assert torch.equal(experts[order, 0], experts[taken, 0].sort().values)
    assert result.counts.tolist() == experts[taken, 0].bincount(minlength=num_experts).tolist()


def test_a_large_steps_router_keeps_its_logits_in_fp32():
    batch = Batch([(0, 70)])
    arguments = randn(70, 72, dtype=BF16), None, randn(12, 72, dtype=BF16, scale=0.2), ops.Gating(3)
    actual = KERNELS["route"](*arguments, batch.kernel_step())
    expected = ops.route.reference(*arguments, batch.step())
    assert torch.equal(actual.experts, expected.experts)
    assert_close(actual.weights, expected.weights)
