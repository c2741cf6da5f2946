import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.backends.triton.launch import launch, padded, wait_for_inputs
from headrace.backends.triton.projection import linear
from headrace.ops.norm import Norm
from headrace.ops.routing import Gating, Routes
from headrace.ops.step import Step

INF = tl.constexpr(float("inf"))


@triton.jit
def _keep_best_groups(
    choice,
    expert,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    TOP: tl.constexpr,
    TWO: tl.constexpr,
):
    group = tl.arange(0, GROUP_BLOCK)
    member = expert[None, :] // (EXPERTS // GROUPS) == group[:, None]
    grouped = tl.where(member, choice[None, :], -INF)
    merit, best = tl.max(grouped, 1, return_indices=True)
    if TWO:
        merit += tl.max(tl.where(expert[None, :] == best[:, None], -INF, grouped), 1)
    ahead = (merit[None, :] > merit[:, None]) | ((merit[None, :] == merit[:, None]) & (group[None, :] < group[:, None]))
    return tl.max(tl.where((tl.sum(ahead.to(tl.int32), 1) < TOP)[:, None], grouped, -INF), 0)


@triton.jit
def _route(
    logits, bias, slots, experts, weights, factor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, SIGMOID: tl.constexpr,
    RENORMALISE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, ROUTES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    wait_for_inputs(PDL)
    token, expert, route = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, ROUTES)
    scores = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, other=-INF)
    if SIGMOID:
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    choice = scores
    if bias is not None:
        choice += tl.load(bias + expert, expert < EXPERTS)
    # A NaN must not lead to an expert that does not exist. It stays in the weights.
    choice = tl.where((expert < EXPERTS) & (choice == choice), choice, -INF)
    if TOP_GROUPS < GROUPS:
        choice = _keep_best_groups(choice, expert, EXPERTS, GROUPS, GROUP_BLOCK, TOP_GROUPS, SIGMOID)
    ids, shares = EXPERTS - TOP_K + route, tl.zeros((ROUTES,), tl.float32)
    for rank in tl.static_range(TOP_K):
        best = tl.argmax(choice, 0)
        ids = tl.where(route == rank, best, ids)
        shares = tl.where(route == rank, tl.sum(tl.where(expert == best, scores, 0.0)), shares)
        choice = tl.where(expert == best, -INF, choice)
    if RENORMALISE:
        shares /= tl.sum(shares) + 1e-20
    at, live = token * (TOP_K + SHARED) + route, route < TOP_K + SHARED
    tl.store(experts + at, tl.where(tl.load(slots + token) != -1, ids, -1), live)
    tl.store(weights + at, tl.where(route < TOP_K, shares * factor, 1.0), live)


def route(x: Tensor, norm: Norm | None, router: Tensor, gating: Gating, step: Step) -> Routes:
    logits = linear(x, router, norm=norm, out=x.new_empty(len(x), len(router), dtype=torch.float32))
    count = gating.top_k + gating.shared
    routes = Routes(step.slots.new_empty(len(x), count), logits.new_empty(len(x), count))
    launch(
        _route, (len(x),), logits, gating.bias, step.slots, *routes, float(gating.factor),
        EXPERTS=len(router), TOP_K=gating.top_k, SHARED=gating.shared, SIGMOID=gating.sigmoid,
        RENORMALISE=gating.renormalize, GROUPS=gating.groups, TOP_GROUPS=gating.top_groups,
        BLOCK=padded(len(router)), GROUP_BLOCK=padded(gating.groups, 2), ROUTES=padded(count, 2), num_warps=1,
    )  # fmt: skip
    return routes
