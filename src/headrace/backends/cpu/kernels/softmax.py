"""One query's running softmax: the sum of its weights, its peak score, and its weighted sum of values.

Scores are in units of log 2. Each weight is 2 ** (score - peak).
"""

import math

from headrace.backends.cpu.attention import KEY_BLOCK, PEAK, TOTALS, VALUES
from headrace.backends.cpu.kernels.language import called, inlined
from headrace.backends.cpu.kernels.maths import LN_2, LOG2_E, exp2, log, sigmoid
from headrace.backends.cpu.kernels.pointers import head_of, present
from headrace.backends.cpu.kernels.vectors import (
    any_of,
    fma,
    full,
    lane_numbers,
    load,
    max_of,
    maximum,
    store,
    sum_of,
    where,
)
from headrace.backends.cpu.target import LANES

_NO_PEAK = -1e30  # finite, so that two of them have a difference
_SLACK = 8.0  # A score may pass the peak by this much. The peak then seldom moves, and moving it is what costs.


@called
def reset(states, count, state_floats):
    for row in range(count):
        state = states + row * state_floats
        for at in range(0, state_floats, LANES):
            store(state + at, full(0.0))
        store(state + PEAK, full(_NO_PEAK))


@inlined
def weigh_block(state, state_floats, weights, scores, scale, visible, window):
    """Writes the weights of a block of keys, of which the query sees the last `window` of the first `visible`."""
    behind = visible - window
    for key in range(0, min(behind, KEY_BLOCK), LANES):
        store(scores + key, where(lane_numbers() < behind - key, -math.inf, load(scores + key)))
    if visible < KEY_BLOCK:
        for key in range(0, KEY_BLOCK, LANES):
            store(scores + key, where(lane_numbers() < visible - key, load(scores + key), -math.inf))
    highest = load(scores)
    for key in range(LANES, KEY_BLOCK, LANES):
        highest = maximum(highest, load(scores + key))
    highest *= scale

    peak = load(state + PEAK)
    if any_of(highest > peak + _SLACK):
        peak = full(max_of(highest))
        _move_peak(state, state_floats, peak)

    totals = load(state + TOTALS)
    for key in range(0, KEY_BLOCK, LANES):
        weight = exp2(fma(load(scores + key), scale, 0.0 - peak))
        store(weights + key, weight)
        totals += weight
    store(state + TOTALS, totals)


@inlined
def _move_peak(state, state_floats, peak):
    factor = exp2(load(state + PEAK) - peak)
    for at in range(0, state_floats, LANES):
        store(state + at, load(state + at) * factor)
    store(state + PEAK, peak)


@inlined
def _add_sink(state, state_floats, score):
    """Adds a key whose value is 0."""
    if score > state[PEAK]:
        _move_peak(state, state_floats, full(score))
    state[TOTALS] += max_of(exp2(full(score - state[PEAK])))


@called
def merge(state, later, state_floats):
    """Adds the state of later keys. Merging with a state that has seen no key changes no bit."""
    peak = maximum(load(state + PEAK), load(later + PEAK))
    factor = exp2(load(state + PEAK) - peak)
    later_factor = exp2(load(later + PEAK) - peak)
    for at in range(0, state_floats, LANES):
        store(state + at, fma(load(later + at), later_factor, load(state + at) * factor))
    store(state + PEAK, peak)


@called
def write_result(results, token, head, state):
    """Writes one head's output, and its log-sum-exp if those are wanted. With no keys they are 0 and -inf."""
    if present(results.sinks):
        _add_sink(state, results.state_floats, results.sinks[head] * LOG2_E)
    total = sum_of(load(state + TOTALS))
    factor = 0.0 if total == 0 else 1 / total
    index = token * results.heads + head
    out = results.out + index * results.width
    for column in range(0, results.width, LANES):
        count = results.width - column
        values = load(state + VALUES + column) * factor
        if present(results.gates.first):
            values *= sigmoid(load(head_of(results.gates, token, head) + column, count))
        store(out + column, values, count)
    if present(results.lses):
        results.lses[index] = -math.inf if total == 0 else state[PEAK] * LN_2 + max_of(log(full(total)))
