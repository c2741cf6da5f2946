"""Sampling and logprobs. `ops.sample` says what a draw is, and in which order the options apply."""

import math

from headrace.backends.cpu.kernels.batch import read_batch
from headrace.backends.cpu.kernels.language import Kernel, inlined
from headrace.backends.cpu.kernels.maths import LOG2_E, exp2, log, log1p
from headrace.backends.cpu.kernels.pointers import as_floats, as_ints
from headrace.backends.cpu.kernels.scores import first_with, keep_top, peak_of, sort_best_first, widen_logits
from headrace.backends.cpu.kernels.vectors import (
    any_of,
    full,
    lane_numbers,
    load,
    max_of,
    maximum,
    store,
    sum_of,
    to_floats,
    where,
)
from headrace.backends.cpu.sampling import Sample, ScoreTokens
from headrace.backends.cpu.target import LANES
from headrace.messages import FAILED
from headrace.ops import request_table as layout
from headrace.ops.logprobs import LOWEST_LOGPROB
from headrace.ops.sampling import BELOW_ONE, MIX_A, MIX_B, MIX_C


@Kernel
def sample(args: Sample, item, thread):
    batch = read_batch(args.batch)
    scores = args.scratch + thread * 3 * args.padded_vocab
    for entry in range(item * args.width, min((item + 1) * args.width, batch.entries)):
        row = batch.rows[entry]
        settings = args.settings + row * args.row_stride
        position = batch.starts[entry] + batch.counts[entry]
        widen_logits(scores, args.logits + entry * args.logits_stride, args.vocab)
        peak = peak_of(scores, args.vocab)
        token = 0 if math.isfinite(peak) else FAILED
        if position >= settings[layout.JOIN_LENGTH]:  # Otherwise this chunk ends inside its prompt.
            if token != FAILED:
                token = _choose(args, scores, peak, row, position)
            args.row_tokens[row * args.row_stride + position] = max(token, 0)
            if settings[layout.ADJUSTS]:
                args.seen[row * args.vocab_stride + max(token, 0)] += layout.PER_OUTPUT
        args.out[entry] = token


@inlined
def _choose(args, scores, peak, row, position):
    settings = args.settings + row * args.row_stride
    vocab = args.vocab
    if not args.all_argmax and (settings[layout.ADJUSTS] or settings[layout.MASKED]):
        if settings[layout.ADJUSTS]:
            at = row * args.vocab_stride
            _adjust(scores, vocab, settings, args.seen + at, args.bias + at, position)
        if settings[layout.MASKED]:
            _mask(scores, vocab, args.allowed + row * args.allowed_stride)
        peak = peak_of(scores, vocab)
        if not math.isfinite(peak):
            return FAILED
    if args.all_argmax or as_floats(settings)[layout.TEMPERATURE] == 0:
        return first_with(scores, vocab, peak)
    return _draw(scores, vocab, args.padded_vocab, peak, settings, position)


@inlined
def _adjust(scores, vocab, settings, seen, bias, position):
    """The logit bias, the penalties and min_tokens."""
    floats = as_floats(settings)
    repetition = floats[layout.REPETITION]
    may_stop = position >= settings[layout.MIN_LENGTH]
    for token in range(0, vocab, LANES):
        values = load(scores + token) + load(bias + token, vocab - token)
        marks = load(seen + token, vocab - token)
        if any_of(marks != 0):
            repeated = where(values > 0.0, values / repetition, values * repetition)
            values = where(marks & ~layout.IS_STOP != 0, repeated, values)
            count = to_floats(marks & -layout.PER_OUTPUT) / layout.PER_OUTPUT
            values -= count * floats[layout.FREQUENCY] + where(count > 0.0, floats[layout.PRESENCE], 0.0)
            if not may_stop:
                values = where(marks & layout.IS_STOP != 0, -math.inf, values)
        store(scores + token, values)


@inlined
def _mask(scores, vocab, allowed):
    for token in range(0, vocab, LANES):
        bits = allowed[token // 32] >> token % 32
        is_allowed = (1 << lane_numbers()) & bits != 0
        store(scores + token, load(scores + token) + where(is_allowed, 0.0, -math.inf))


@inlined
def _draw(scores, vocab, padded_vocab, peak, settings, position):
    floats = as_floats(settings)
    noisy = scores + padded_vocab
    weights = noisy + padded_vocab
    for token in range(0, vocab, LANES):
        store(scores + token, (load(scores + token) - peak) / floats[layout.TEMPERATURE])

    floor = floats[layout.LOG_MIN_P]
    if 0 < settings[layout.TOP_K] < vocab:
        heap = as_ints(weights)
        keep_top(heap, settings[layout.TOP_K] + 0, scores, vocab)
        floor = max(floor, scores[heap[0]])

    seed_low = settings[layout.SEED_LOW]
    stream = settings[layout.SEED_HIGH] + position * MIX_A
    for token in range(0, vocab, LANES):
        values = load(scores + token)
        values = where(values >= floor, values, -math.inf)
        store(scores + token, values)
        if any_of(values > -math.inf):
            values += _gumbel_noise(lane_numbers() + token, seed_low, stream)
        store(noisy + token, values)
    choice = first_with(noisy, vocab, peak_of(noisy, vocab))
    if floats[layout.TOP_P] < 1:
        return _redraw_within_nucleus(choice, scores, noisy, weights, vocab, floats[layout.TOP_P])
    return choice


@inlined
def _redraw_within_nucleus(choice, scores, noisy, weights, vocab, top_p):
    """A draw outside the nucleus rules out itself and all below it, so no sort is needed."""
    totals = full(0.0)
    for token in range(0, vocab, LANES):
        weight = exp2(load(scores + token) * LOG2_E)
        store(weights + token, weight)
        totals += weight
    nucleus = top_p * sum_of(totals)
    while True:
        masses = full(0.0)
        highest = full(-math.inf)
        for token in range(0, vocab, LANES):
            is_above = load(scores + token) > scores[choice]
            masses += where(is_above, load(weights + token), 0.0)
            remaining = where(is_above, load(noisy + token), -math.inf)
            store(noisy + token, remaining)
            highest = maximum(remaining, highest)
        mass = sum_of(masses)
        if not (mass >= nucleus and mass > 0):
            return choice
        choice = first_with(noisy, vocab, max_of(highest))


@inlined
def _gumbel_noise(tokens, seed_low, stream):
    """The same hash as `ops.sampling.gumbel_noise`."""
    bits = tokens * MIX_A + seed_low
    bits = (bits ^ bits >> 16) * MIX_B ^ stream
    bits = (bits ^ bits >> 15) * MIX_C
    bits = (bits ^ bits >> 15) * MIX_B
    bits = bits ^ bits >> 16
    below_zero = maximum((to_floats(bits & 0x7FFFFFFF) + 0.5) * -(2.0**-31), -BELOW_ONE)
    return 0.0 - log(0.0 - log1p(below_zero))


@Kernel
def score_tokens(args: ScoreTokens, item, thread):
    row = args.rows[item]
    scores = args.scratch + thread * args.padded_vocab
    widen_logits(scores, args.logits + row * args.logits_stride, args.vocab)
    peak = peak_of(scores, args.vocab)
    chosen = scores[min(max(args.tokens[row], 0), args.vocab - 1)]
    totals = full(0.0)
    better = full(0.0)
    for token in range(0, args.vocab, LANES):
        values = load(scores + token)
        totals += exp2((values - peak) * LOG2_E)
        is_real = lane_numbers() < args.num_real_tokens - token
        better += where((values > chosen) & is_real, 1.0, 0.0)
    log_total = max_of(log(full(sum_of(totals))))

    args.out_tokens[item] = args.tokens[row]
    args.logprobs[item] = max(chosen - peak - log_total, LOWEST_LOGPROB)
    args.ranks[item] = int(sum_of(better)) + 1
    if args.top:
        best = args.top_tokens + item * args.top
        keep_top(best, args.top, scores, args.num_real_tokens)
        sort_best_first(best, args.top, scores)
        for place in range(args.top):
            args.top_logprobs[item * args.top + place] = max(scores[best[place]] - peak - log_total, LOWEST_LOGPROB)
