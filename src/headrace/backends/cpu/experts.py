"""Launches routing and experts. Routes are sorted by expert, so each chosen expert is read once, and no other is."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.cpu.arguments import Elements, Floats, Ints
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.cpu.products import GROUP_WORDS, MAX_ITEM_TOKENS, Groups, Inputs, Outputs
from headrace.backends.cpu.projection import project, rms_norm
from headrace.backends.cpu.target import LANES, round_up
from headrace.backends.cpu.views import NO_HEADS, Heads
from headrace.backends.cpu.weights import Paneled

# A thread's scratch for routing has these rows, each as long as the experts.
SCORES, BIASED, GROUP_SCORES, BEST_GROUPS, SCRATCH_ROWS = range(5)


class Gating(NamedTuple):
    """The fields of `ops.Gating`, but for the logits' bias, which their product adds."""

    top_k: int
    sigmoid: bool
    renormalize: bool
    factor: float
    bias: Floats
    groups: int
    top_groups: int
    shared: int
    gates_shared: bool
    split_router: bool


class ChooseRoutes(NamedTuple):
    """An item is a token."""

    experts: Ints
    weights: Floats
    logits: Floats
    num_experts: int
    gating: Gating
    slots: Ints
    scratch: Floats
    scratch_stride: int


class GroupRoutes(NamedTuple):
    """Gives each route a row, in order of expert, and lists the rows of each expert that has any."""

    groups: Groups
    sources: Ints  # the token in each row, or -1
    route_rows: Ints  # the row of each route, or -1
    experts: Ints
    num_experts: int
    routes: int
    routes_per_token: int


class CombineExperts(NamedTuple):
    """An item is a token. Its experts are added in the order of its routes."""

    out: Heads
    outputs: Elements
    route_rows: Ints
    weights: Floats
    routes_per_token: int
    scale: float
    residual: Heads


def route(
    launcher: Launcher, x: Tensor, norm: ops.Norm | None, router: ops.Matrix, gating: ops.Gating, step: ops.Step
) -> ops.Routes:
    if not (isinstance(router, Paneled) and launcher.reads(x, gating.logit_bias)):
        return launcher.fall_back(ops.route, x, norm, router, gating, step)
    assert len(x) == len(step.slots)
    logits = launcher.empty(len(x), len(router), dtype=torch.float32)
    project(launcher, Inputs.of(_normed(launcher, x, norm)), router, Outputs.of(logits, bias=gating.logit_bias))

    shape = (len(x), gating.top_k + gating.shared)
    routes = ops.Routes(launcher.empty(*shape, dtype=torch.int32), launcher.empty(*shape, dtype=torch.float32))
    scratch_stride = round_up(len(router), LANES)
    arguments = ChooseRoutes(
        experts=routes.experts,
        weights=routes.weights,
        logits=logits,
        num_experts=gating.count_routed(router),
        gating=Gating(*(getattr(gating, field) for field in Gating._fields)),
        slots=step.slots,
        scratch=launcher.empty(launcher.threads, SCRATCH_ROWS, scratch_stride, dtype=torch.float32),
        scratch_stride=scratch_stride,
    )
    launcher.launch(arguments, len(x))
    return routes


def run_experts(
    launcher: Launcher,
    x: Tensor,
    norm: ops.Norm | None,
    weights: ops.ExpertWeights,
    routes: ops.Routes,
    scale: float,
    residual: Tensor | None,
) -> Tensor:
    gate_up = weights.gate_up
    down = weights.down
    readable = launcher.reads(x, residual, weights.gate_up_bias, weights.down_bias)
    if not (isinstance(gate_up, Paneled) and isinstance(down, Paneled) and readable):
        return launcher.fall_back(ops.run_experts, x, norm, weights, routes, scale, residual)
    tokens, routes_per_token = routes.experts.shape
    num_routes = tokens * routes_per_token
    num_experts, hidden, width = down.shape
    assert x.shape == (tokens, hidden)

    most_groups = min(num_routes, num_experts) + num_routes // MAX_ITEM_TOKENS
    groups = Groups(
        entries=launcher.empty(most_groups, GROUP_WORDS, dtype=torch.int32),
        total=launcher.empty(1, dtype=torch.int32),
        ends=launcher.empty(num_experts, dtype=torch.int32),
    )
    grouping = GroupRoutes(
        groups,
        sources=launcher.empty(num_routes, dtype=torch.int32),
        route_rows=launcher.empty(num_routes, dtype=torch.int32),
        experts=routes.experts.contiguous(),
        num_experts=num_experts,
        routes=num_routes,
        routes_per_token=routes_per_token,
    )
    launcher.launch(grouping)

    inner = launcher.empty(num_routes, width)
    inputs = Inputs.of(_normed(launcher, x, norm), sources=grouping.sources)
    activated = Outputs.of(inner, bias=weights.gate_up_bias, activation=weights.activation)
    project(launcher, inputs, gate_up, activated, groups)
    outputs = launcher.empty(num_routes, hidden)
    project(launcher, Inputs.of(inner), down, Outputs.of(outputs, bias=weights.down_bias), groups)

    out = launcher.empty(tokens, hidden)
    combine = CombineExperts(
        out=Heads.of(out),
        outputs=outputs,
        route_rows=grouping.route_rows,
        weights=routes.weights.contiguous(),
        routes_per_token=routes_per_token,
        scale=scale,
        residual=NO_HEADS if residual is None else Heads.of(residual),
    )
    launcher.launch(combine, tokens)
    return out


def _normed(launcher: Launcher, x: Tensor, norm: ops.Norm | None) -> Tensor:
    """A layer passes its norm only for one token. It is not fused, so that it rounds as it does in any batch."""
    return rms_norm(launcher, x, norm) if norm else x
