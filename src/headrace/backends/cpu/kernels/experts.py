"""Routing, the sorting of routes by expert, and the experts' weighted sum. The products are `Project`'s."""

import math

from headrace.backends.cpu.experts import (
    BEST_GROUPS,
    BIASED,
    GROUP_SCORES,
    SCORES,
    SCRATCH_ROWS,
    ChooseRoutes,
    CombineExperts,
    GroupRoutes,
)
from headrace.backends.cpu.kernels.language import Kernel, inlined
from headrace.backends.cpu.kernels.maths import LOG2_E, exp2, sigmoid
from headrace.backends.cpu.kernels.pointers import as_ints, head_of, present
from headrace.backends.cpu.kernels.scores import keep_top, peak_of, sort_best_first, widen_logits
from headrace.backends.cpu.kernels.vectors import fma, full, load, max_of, store, sum_of
from headrace.backends.cpu.products import FIRST_ROW, GROUP_WORDS, MATRIX, MAX_ITEM_TOKENS, ROWS
from headrace.backends.cpu.target import LANES


@Kernel
def choose_routes(args: ChooseRoutes, token, thread):
    gating = args.gating
    count = args.num_experts
    routes = gating.top_k + gating.shared
    experts = args.experts + token * routes
    weights = args.weights + token * routes
    if args.slots[token] == -1:  # Padding goes to no expert.
        for route in range(routes):
            experts[route] = -1
            weights[route] = 0
        return

    scratch = args.scratch + thread * SCRATCH_ROWS * args.scratch_stride
    scores = scratch + SCORES * args.scratch_stride
    biased = scratch + BIASED * args.scratch_stride
    rows = count + gating.gates_shared
    logits = args.logits + token * rows * (1 + gating.split_router)
    if gating.split_router:
        for row in range(rows):
            logits[row] += logits[rows + row]
    widen_logits(scores, logits, count)
    _activate(scores, count, gating)
    widen_logits(biased, scores, count)
    if present(gating.bias):
        for first in range(0, count, LANES):
            store(biased + first, load(biased + first) + load(gating.bias + first, count - first))
    if gating.top_groups < gating.groups:
        group_scores = scratch + GROUP_SCORES * args.scratch_stride
        _drop_groups(biased, count, gating, group_scores, as_ints(scratch + BEST_GROUPS * args.scratch_stride))
    keep_top(experts, gating.top_k, biased, count)
    sort_best_first(experts, gating.top_k, biased)

    factor = gating.factor
    if gating.renormalize:
        total = 1e-20
        for route in range(gating.top_k):
            total += scores[experts[route]]
        factor /= total
    for route in range(gating.top_k):
        weights[route] = scores[experts[route]] * factor
    shared_weight = 1.0
    if gating.gates_shared:
        shared_weight = max_of(sigmoid(full(logits[count])))
    for shared in range(gating.shared):
        experts[gating.top_k + shared] = count + shared
        weights[gating.top_k + shared] = shared_weight


@inlined
def _activate(scores, count, gating):
    """Turns logits into scores, in place."""
    if gating.sigmoid:
        for first in range(0, count, LANES):
            store(scores + first, sigmoid(load(scores + first)))
        return
    peak = peak_of(scores, count)
    totals = full(0.0)
    for first in range(0, count, LANES):
        values = exp2((load(scores + first) - peak) * LOG2_E)
        store(scores + first, values)
        totals += values
    total = sum_of(totals)
    for first in range(0, count, LANES):
        store(scores + first, load(scores + first) / total)


@inlined
def _drop_groups(biased, count, gating, group_scores, ranking):
    """Gives -inf to the experts outside the best groups."""
    size = count // gating.groups
    for group in range(gating.groups):
        best = -math.inf
        second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            second = max(second, min(best, biased[expert]))
            best = max(best, biased[expert])
        group_scores[group] = best + second if gating.sigmoid else best
    keep_top(ranking, gating.groups, group_scores, gating.groups)
    sort_best_first(ranking, gating.groups, group_scores)
    for place in range(gating.top_groups, gating.groups):
        for expert in range(ranking[place] * size, (ranking[place] + 1) * size):
            biased[expert] = -math.inf


@Kernel
def group_routes(args: GroupRoutes, item, thread):
    next_rows = args.groups.ends  # First it counts each expert's rows, and then it moves through them.
    for expert in range(args.num_experts):
        next_rows[expert] = 0
    for route in range(args.routes):
        if args.experts[route] >= 0:
            next_rows[args.experts[route]] += 1

    row = 0
    groups = 0
    for expert in range(args.num_experts):
        end = row + next_rows[expert]
        next_rows[expert] = row
        for remaining in range((end - row + MAX_ITEM_TOKENS - 1) // MAX_ITEM_TOKENS, 0, -1):
            group = args.groups.entries + groups * GROUP_WORDS
            group[MATRIX] = expert
            group[FIRST_ROW] = row
            group[ROWS] = (end - row) // remaining
            row += group[ROWS]
            groups += 1
    args.groups.total[0] = groups
    for unused in range(row, args.routes):
        args.sources[unused] = -1

    for route in range(args.routes):
        expert = args.experts[route]
        args.route_rows[route] = -1
        if expert >= 0:
            args.route_rows[route] = next_rows[expert]
            args.sources[next_rows[expert]] = route // args.routes_per_token
            next_rows[expert] += 1


@Kernel
def combine_experts(args: CombineExperts, token, thread):
    width = args.out.width
    for column in range(0, width, LANES):
        count = width - column
        values = full(0.0)
        for route in range(token * args.routes_per_token, (token + 1) * args.routes_per_token):
            row = args.route_rows[route]
            if row >= 0:
                values = fma(load(args.outputs + row * width + column, count), args.weights[route], values)
        values *= args.scale
        if present(args.residual.first):
            values += load(head_of(args.residual, token, 0) + column, count)
        store(head_of(args.out, token, 0) + column, values, count)
