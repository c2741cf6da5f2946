"""Top-k gating for a mixture of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.backends.triton.projection import linear
from headrace.ops.norm import Norm
from headrace.ops.routing import Gating, Routes
from headrace.ops.step import Step

_INF = tl.constexpr(float("inf"))


@triton.jit
def _keep_best_groups(
    scores, expert,
    EXPERTS: tl.constexpr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr,
    TOP_GROUPS: tl.constexpr, BY_BEST_TWO: tl.constexpr,
):  # fmt: skip
    """The scores, with -inf for the experts outside the best groups."""
    group = tl.arange(0, GROUP_BLOCK)
    is_member = expert[None, :] // (EXPERTS // GROUPS) == group[:, None]
    grouped = tl.where(is_member, scores[None, :], -_INF)
    group_scores, best = tl.max(grouped, 1, return_indices=True)
    if BY_BEST_TWO:
        group_scores += tl.max(tl.where(expert[None, :] == best[:, None], -_INF, grouped), 1)
    # [group, rival]: whether the rival comes first
    is_better = group_scores[None, :] > group_scores[:, None]
    wins_tie = (group_scores[None, :] == group_scores[:, None]) & (group[None, :] < group[:, None])
    rank = tl.sum((is_better | wins_tie).to(tl.int32), 1)
    return tl.max(tl.where((rank < TOP_GROUPS)[:, None], grouped, -_INF), 0)


@triton.jit
def _load_products(logits, logit_bias, rows, live):
    values = tl.load(logits + rows, live, other=-_INF)
    if logit_bias is not None:
        values += tl.load(logit_bias + rows, live, other=0.0).to(tl.float32)
    return values


@triton.jit
def _load_logits(logits, logit_bias, rows, live, ROWS: tl.constexpr, SPLIT_ROUTER: tl.constexpr):
    values = _load_products(logits, logit_bias, rows, live)
    if SPLIT_ROUTER:
        values += _load_products(logits, logit_bias, ROWS + rows, live)
    return values


@triton.jit
def _route(
    logits, logit_bias, bias, slots, experts, weights, factor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, GATES_SHARED: tl.constexpr,
    SPLIT_ROUTER: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr, GROUP_BLOCK: tl.constexpr, ROUTE_BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program for each token."""
    ROWS: tl.constexpr = EXPERTS + 1 if GATES_SHARED else EXPERTS
    wait_for_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    route = tl.arange(0, ROUTE_BLOCK)
    logits += token * (2 * ROWS if SPLIT_ROUTER else ROWS)
    scores = _load_logits(logits, logit_bias, expert, expert < EXPERTS, ROWS, SPLIT_ROUTER)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)

    biased = scores
    if bias is not None:
        biased += tl.load(bias + expert, expert < EXPERTS)
    # A NaN must not lead to an expert that does not exist. It stays in the weights.
    biased = tl.where((expert < EXPERTS) & (biased == biased), biased, -_INF)
    if TOP_GROUPS < GROUPS:
        biased = _keep_best_groups(biased, expert, EXPERTS, GROUPS, GROUP_BLOCK, TOP_GROUPS, BY_BEST_TWO=SIGMOID)

    route_experts = EXPERTS - TOP_K + route  # Past TOP_K these are the shared experts.
    route_weights = tl.zeros((ROUTE_BLOCK,), tl.float32)
    for rank in tl.static_range(TOP_K):
        best = tl.argmax(biased, 0)
        route_experts = tl.where(route == rank, best, route_experts)
        route_weights = tl.where(route == rank, tl.sum(tl.where(expert == best, scores, 0.0)), route_weights)
        biased = tl.where(expert == best, -_INF, biased)
    if RENORMALIZE:
        route_weights /= tl.sum(route_weights) + 1e-20

    shared_weight = 1.0
    if GATES_SHARED:
        shared_logit = _load_logits(logits, logit_bias, EXPERTS, live=True, ROWS=ROWS, SPLIT_ROUTER=SPLIT_ROUTER)
        shared_weight = tl.sigmoid(shared_logit)

    at = token * (TOP_K + SHARED) + route
    live = route < TOP_K + SHARED
    # A graph's padding tokens go to no expert.
    tl.store(experts + at, tl.where(tl.load(slots + token) != -1, route_experts, -1), live)
    tl.store(weights + at, tl.where(route < TOP_K, route_weights * factor, shared_weight), live)


def route(x: Tensor, norm: Norm | None, router: Tensor, gating: Gating, step: Step) -> Routes:
    num_tokens = len(x)
    num_experts = gating.count_routed(router)
    routes_per_token = gating.top_k + gating.shared
    logits = linear(x, router, norm=norm, out=x.new_empty(num_tokens, len(router), dtype=torch.float32))
    routes = Routes(
        experts=x.new_empty(num_tokens, routes_per_token, dtype=torch.int32),
        weights=x.new_empty(num_tokens, routes_per_token, dtype=torch.float32),
    )
    launch(
        _route,
        (num_tokens,),
        logits=logits,
        logit_bias=gating.logit_bias,
        bias=gating.bias,
        slots=step.slots,
        experts=routes.experts,
        weights=routes.weights,
        factor=float(gating.factor),
        EXPERTS=num_experts,
        TOP_K=gating.top_k,
        SHARED=gating.shared,
        GATES_SHARED=gating.gates_shared,
        SPLIT_ROUTER=gating.split_router,
        SIGMOID=gating.sigmoid,
        RENORMALIZE=gating.renormalize,
        GROUPS=gating.groups,
        TOP_GROUPS=gating.top_groups,
        BLOCK=padded(num_experts),
        GROUP_BLOCK=padded(gating.groups, least=2),
        ROUTE_BLOCK=padded(routes_per_token, least=2),
        num_warps=1,
    )
    return routes
