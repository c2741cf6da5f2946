"""Passes over one row of scores. A row is fp32, and is padded with -inf to whole vectors."""

import math

from headrace.backends.cpu.kernels.language import called, inlined
from headrace.backends.cpu.kernels.vectors import any_of, full, lane_numbers, load, max_of, maximum, store, where
from headrace.backends.cpu.target import LANES


@called
def widen_logits(scores, logits, size):
    for token in range(0, size, LANES):
        values = load(logits + token, size - token)
        if size - token < LANES:
            values = where(lane_numbers() < size - token, values, -math.inf)
        store(scores + token, values)


@called
def peak_of(scores, size):
    """The highest score, or NaN if any is NaN."""
    highest = full(-math.inf)
    broken = full(0.0)
    for token in range(0, size, LANES):
        values = load(scores + token)
        highest = maximum(values, highest)
        broken = where(values != values, values, broken)
    return math.nan if any_of(broken != broken) else max_of(highest)


@called
def first_with(scores, size, score):
    """The lowest token that has this score."""
    for first in range(0, size, LANES):
        if any_of(load(scores + first) == score):
            for token in range(first, first + LANES):
                if scores[token] == score:
                    return token
    return 0


@called
def keep_top(heap, count, scores, size):
    """Fills `heap` with the `count` best tokens. The worst of them is its root."""
    for token in range(count):
        heap[token] = token
    for node in range(count // 2 - 1, -1, -1):
        _sift_down(heap, count, node, scores)
    for first in range(count - count % LANES, size, LANES):
        if any_of(load(scores + first) > scores[heap[0]]):
            for token in range(max(first, count), min(first + LANES, size)):
                if scores[token] > scores[heap[0]]:
                    heap[0] = token
                    _sift_down(heap, count, 0, scores)


@called
def sort_best_first(heap, count, scores):
    for last in range(count - 1, 0, -1):
        heap[0], heap[last] = heap[last], heap[0]
        _sift_down(heap, last, 0, scores)


@called
def _sift_down(heap, count, node, scores):
    token = heap[node]
    while 2 * node + 1 < count:
        child = 2 * node + 1
        if child + 1 < count and _is_worse(heap[child + 1], heap[child], scores):
            child += 1
        if not _is_worse(heap[child], token, scores):
            break
        heap[node] = heap[child]
        node = child
    heap[node] = token


@inlined
def _is_worse(token, other, scores):
    return scores[token] < scores[other] or (scores[token] == scores[other] and token > other)
