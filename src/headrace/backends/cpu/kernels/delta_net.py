"""Gated DeltaNet for one key head of one sequence, a block of tokens at a time.

A block is convolved, then each strip of each matrix takes all its tokens, and then its outputs are normed and gated.
After a token that saves, a strip is in that token's slot. After any other it is in the thread's scratch, where it is
contiguous: in a slot, its rows crowd a few sets of the nearest cache.
"""

from typing import Any, NamedTuple

from numba import float32, int64

from headrace.backends.cpu.delta_net import BLOCK_TOKENS, RunDeltaNet
from headrace.backends.cpu.kernels.delta_strips import Strip, Update, advance, recall
from headrace.backends.cpu.kernels.denormals import flush_denormals, restore_denormals
from headrace.backends.cpu.kernels.language import Kernel, called, inlined, never_inline
from headrace.backends.cpu.kernels.maths import LOG2_E, exp2, sigmoid, silu, softplus
from headrace.backends.cpu.kernels.norms import mean_square, sum_of_squares
from headrace.backends.cpu.kernels.pointers import LINE_BYTES, address_of, clear, copy, head_of
from headrace.backends.cpu.kernels.vectors import fma, full, load, square_root, store
from headrace.backends.cpu.target import LANES
from headrace.ops.delta_net import L2_NORM_EPS

# Where a token's row of scratch has these, past its channels. Each value head of the group has a lane.
_DECAYS = 0
_BETAS = LANES


class Block(NamedTuple):
    head: int
    first: int  # its first token's place in the step
    length: int
    slot_before: int  # of the state before it, or -1 if that is in the scratch
    tokens: Any  # their rows of scratch. Outputs replace the values there.
    matrices: Any  # in the scratch


@Kernel
def run_delta_net(args: RunDeltaNet, item, thread):
    if item == args.padding_item:
        first = args.sequences.query_starts[args.sequences.requests]
        clear(head_of(args.out, first, 0), (args.sequences.tokens - first) * args.out.token_stride)
        return
    # A row of a matrix that is no longer written decays into the denormals, and rounding would then keep it there.
    mode = flush_denormals()
    _run_sequence(args, item, thread)
    restore_denormals(mode)


@called
def _run_sequence(args, item, thread):
    never_inline()  # No arithmetic can then move past the changes of mode.
    sizes = args.sizes
    scratch = args.scratch
    head = item % args.out.heads
    request, end_request = _requests_of(args, item)
    start = int64(args.sequences.query_starts[request])
    end = int64(args.sequences.query_starts[end_request])
    if start == end:
        return
    inputs = scratch.inputs + thread * (sizes.history + BLOCK_TOKENS * sizes.channels)
    tokens = scratch.tokens + thread * BLOCK_TOKENS * scratch.token_width
    matrices = scratch.matrices + thread * sizes.history_start
    slot = int64(args.states.sources[request])
    if slot < 0:
        clear(matrices, sizes.history_start)
        clear(inputs, sizes.history)
    else:
        copy(inputs, _row_of(args, slot, head) + sizes.history_start, sizes.history)

    for first in range(start, end, BLOCK_TOKENS):
        count = min(end - first, BLOCK_TOKENS)
        block = Block(head=head, first=first, length=count, slot_before=slot, tokens=tokens, matrices=matrices)
        _convolve(args, block, inputs)
        for member in range(sizes.group):
            upcoming = _matrix_after(args, item, member)
            for column in range(0, sizes.value_dim, LANES):
                _run_strip(args, block, member, column, upcoming)
                upcoming += sizes.key_dim * LINE_BYTES
        _write_outputs(args, block)
        copy(inputs, inputs + count * sizes.channels, sizes.history)
        slot = int64(args.states.saves[first + count - 1])


@inlined
def _requests_of(args, item):
    """The first request of an item's sequence, and the one after its last."""
    sequences = args.sequences
    sequence = item // args.out.heads
    if sequence < sequences.runs:
        request = sequence * sequences.run
        return request, min(request + sequences.run, sequences.decodes)
    request = sequences.decodes + sequence - sequences.runs
    return request, request + 1


@inlined
def _row_of(args, slot, head):
    return args.states.rows + slot * args.states.slot_stride + head * args.states.head_stride


@inlined
def _strip_in(args, block, slot, member, column):
    sizes = args.sizes
    matrix = member * sizes.key_dim * sizes.value_dim
    if slot < 0:
        return Strip(block.matrices + matrix + column * sizes.key_dim, int64(LANES), sizes.key_dim)
    return Strip(_row_of(args, slot, block.head) + matrix + column, sizes.value_dim, sizes.key_dim)


@inlined
def _matrix_after(args, item, member):
    """The address of the matrix that this thread will probably read next. It is only for prefetching."""
    member += 1
    if member == args.sizes.group:
        item = min(item + 1, args.padding_item - 1)
        member = 0
    request, _ = _requests_of(args, item)
    row = _row_of(args, max(args.states.sources[request], 0), item % args.out.heads)
    return address_of(row + member * args.sizes.key_dim * args.sizes.value_dim)


@called
def _convolve(args, block, inputs):
    """Fills each token's row of scratch, and saves the convolution's history where the step asks."""
    sizes = args.sizes
    key_dim = sizes.key_dim
    channels = sizes.channels
    weights = args.weights.conv + block.head * sizes.taps * channels
    for index in range(block.length):
        token = block.first + index
        window = inputs + index * channels
        newest = window + sizes.history
        _widen(newest, args.inputs.q, token, block.head)
        _widen(newest + key_dim, args.inputs.k, token, block.head)
        _widen(newest + 2 * key_dim, args.inputs.v, token, block.head)
        slot = args.states.saves[token]
        if slot >= 0:
            copy(_row_of(args, slot, block.head) + sizes.history_start, window + channels, sizes.history)

        row = block.tokens + index * args.scratch.token_width
        for column in range(0, channels, LANES):
            total = full(0.0)
            for tap in range(sizes.taps):
                at = tap * channels + column
                total = fma(load(window + at), load(weights + at), total)
            store(row + column, silu(total))
        _l2_norm(row, key_dim, 1 / square_root(key_dim))
        _l2_norm(row + key_dim, key_dim, float32(1))
        _write_gates(args, row + channels, token, block.head)


@inlined
def _widen(out, heads, token, head):
    values = head_of(heads, token, head)
    for column in range(0, heads.width, LANES):
        store(out + column, load(values + column))


@inlined
def _l2_norm(x, width, scale):
    factor = scale / square_root(sum_of_squares(x, width) + L2_NORM_EPS)
    for column in range(0, width, LANES):
        store(x + column, load(x + column) * factor)


@inlined
def _write_gates(args, gates, token, head):
    group = args.sizes.group
    a = load(head_of(args.inputs.a, token, head), group)
    b = load(head_of(args.inputs.b, token, head), group)
    rates = load(args.weights.decay_rates + head * group, group)
    dt_bias = load(args.weights.dt_bias + head * group, group)
    store(gates + _DECAYS, exp2(rates * softplus(a + dt_bias) * -LOG2_E))
    store(gates + _BETAS, sigmoid(b))


@called
def _run_strip(args, block, member, column, upcoming):
    """Takes a strip through a block's tokens."""
    never_inline()
    sizes = args.sizes
    width = args.scratch.token_width
    strip = _strip_in(args, block, block.slot_before, member, column)
    recalled = recall(strip, block.tokens + sizes.key_dim, upcoming)
    upcoming += sizes.key_dim // 2 * LINE_BYTES
    for index in range(block.length):
        query = block.tokens + index * width
        key = query + sizes.key_dim
        values = key + sizes.key_dim + member * sizes.value_dim + column
        gates = query + sizes.channels + member
        decay = gates[_DECAYS]
        delta = (load(values) - recalled * decay) * gates[_BETAS]
        next_key = key + width if index + 1 < block.length else key  # The last token's is not used.
        after = _strip_in(args, block, args.states.saves[block.first + index], member, column)
        out, recalled = advance(strip, after, Update(decay, key, delta), query, next_key, upcoming)
        store(values, out)
        strip = after


@called
def _write_outputs(args, block):
    sizes = args.sizes
    value_dim = sizes.value_dim
    for index in range(block.length):
        token = block.first + index
        for member in range(sizes.group):
            x = block.tokens + index * args.scratch.token_width + 2 * sizes.key_dim + member * value_dim
            z = head_of(args.inputs.z, token, block.head) + member * value_dim
            out = head_of(args.out, token, block.head) + member * value_dim
            factor = 1 / square_root(mean_square(x, value_dim) + args.weights.eps)
            for column in range(0, value_dim, LANES):
                normed = load(x + column) * factor * load(args.weights.norm + column)
                store(out + column, normed * silu(load(z + column)))
