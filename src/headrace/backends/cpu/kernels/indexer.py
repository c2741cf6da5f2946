"""The lightning indexer: each token scores its keys, and takes the best."""

import math

from numba import boolean, int64, types

from headrace.backends.cpu.attention import KEY_BLOCK
from headrace.backends.cpu.indexer import ChooseKeys, ScoreKeys
from headrace.backends.cpu.kernels.key_blocks import (
    as_strips,
    block_streams,
    find_rows,
    key_offset,
    lay_out_keys,
    offsets_buffer,
    open_rows,
    part_of,
)
from headrace.backends.cpu.kernels.language import Kernel, called, inlined
from headrace.backends.cpu.kernels.pointers import address_of, as_ints, as_operands, head_of, present, stack_buffer
from headrace.backends.cpu.kernels.tiles import TILE_ROWS, Panel, Rows, divide_up, multiply
from headrace.backends.cpu.kernels.vectors import (
    bits_of,
    fma,
    full,
    lane_numbers,
    load,
    maximum,
    store,
    store_exact,
    sum_of,
    where,
)
from headrace.backends.cpu.target import LANES, LEFT_STRIDE

_HEAD_BATCH = 4 * TILE_ROWS  # whose products are held at once
_products = stack_buffer(types.float32, _HEAD_BATCH * KEY_BLOCK)
_totals = stack_buffer(types.float32, KEY_BLOCK)
_BELOW_ALL = -(2**31)
_ALL_BUT_SIGN = 2**31 - 1  # Flipping these in a negative float makes floats order as integers do.


@called
def _request_and_keys(slab, token):
    """A token's request, and how many keys it sees. Padding sees none."""
    for request in range(slab.requests):
        end = slab.query_starts[request + 1]
        if token < end:
            return request, slab.lengths[request] - (end - 1 - token)
    return 0, 0


@inlined
def _needs_scores(slab, length):
    return length > slab.top_k or slab.always_scores != 0


@Kernel
def score_keys(args: ScoreKeys, item, thread):
    slab = args.slab
    cache = args.cache
    row = item // args.shares
    token = slab.first_token + row
    request, length = _request_and_keys(slab, token)
    share = divide_up(divide_up(length, KEY_BLOCK), args.shares) * KEY_BLOCK
    first = item % args.shares * share
    end = min(first + share, length)
    if first >= end or not _needs_scores(slab, length):
        return

    heads = args.queries.heads
    width = args.queries.width
    queries = args.scratch + thread * args.scratch_stride
    head_weights = queries + heads * LEFT_STRIDE
    strips = head_weights + divide_up(heads, LANES) * LANES
    panel = Panel(as_strips(strips), divide_up(width, LANES) * LANES * LANES, width + width % 2)
    for head in range(heads):
        query = head_of(args.queries, token, head)
        for column in range(0, width, LANES):
            store_exact(as_operands(queries) + head * LEFT_STRIDE + column, load(query + column, width - column))
    for head in range(0, heads, LANES):
        store(head_weights + head, load(head_of(args.head_weights, token, 0) + head, heads - head))

    offsets = offsets_buffer()
    for first_key in range(first, end, KEY_BLOCK):
        keys = min(KEY_BLOCK, end - first_key)
        find_rows(offsets, cache, slab.table, request, int64(0), first_key, int64(0), keys)
        rows = open_rows(offsets, cache, keys, panel.depth, strips + KEY_BLOCK * LEFT_STRIDE)
        next_key = min(first_key + KEY_BLOCK, end - 1)
        next_block = address_of(cache.memory + key_offset(cache, slab.table, request, int64(0), next_key))
        ahead = block_streams(next_block, cache)
        lay_out_keys(panel, rows, offsets, keys, part_of(ahead, 0, 2))
        scores = slab.scores + row * slab.scores_stride + first_key
        _score_block(scores, as_operands(queries), head_weights, heads, panel, keys, part_of(ahead, 1, 2))


@inlined
def _score_block(scores, queries, head_weights, heads, panel, keys, ahead):
    products = _products()
    totals = _totals()
    for key in range(0, KEY_BLOCK, LANES):
        store(totals + key, full(0.0))
    for first_head in range(0, heads, _HEAD_BATCH):
        count = min(_HEAD_BATCH, heads - first_head)
        multiply(Rows(products, KEY_BLOCK), boolean(False), queries + first_head * LEFT_STRIDE, count, panel, ahead)
        for key in range(0, KEY_BLOCK, LANES):
            total = load(totals + key)
            for head in range(count):
                rectified = maximum(0.0, load(products + head * KEY_BLOCK + key))
                total = fma(rectified, head_weights[first_head + head], total)
            store(totals + key, total)

    for key in range(0, KEY_BLOCK, LANES):
        total = load(totals + key)
        # A NaN is chosen, so that it reaches the logits and the request fails openly. The sum turns -0 into 0.
        bits = bits_of(where(total != total, math.inf, total + 0.0))
        ordered = where(bits < 0, bits ^ _ALL_BUT_SIGN, bits)
        store(scores + key, where(lane_numbers() < keys - key, ordered, _BELOW_ALL))


@Kernel
def choose_keys(args: ChooseKeys, row, thread):
    slab = args.slab
    token = slab.first_token + row
    request, length = _request_and_keys(slab, token)
    scores = slab.scores + row * slab.scores_stride
    pages = slab.table.entries + request * slab.table.stride
    takes_all = length <= slab.top_k
    threshold = _BELOW_ALL
    ties = 0  # still to take, of the keys that score exactly the threshold
    if not takes_all:
        threshold = _kth_best(scores, length, slab.top_k)
        ties = slab.top_k - _count_at_least(scores, length, threshold + 1)

    place = token * slab.top_k
    for key in range(length):
        if not takes_all and scores[key] <= threshold:
            if scores[key] < threshold or ties == 0:
                continue
            ties -= 1
        args.chosen[place] = pages[key // args.page_size] * args.page_size + key % args.page_size
        if present(args.found_keys):
            args.found_keys[place] = key
            as_ints(args.found_scores)[place] = scores[key] ^ _ALL_BUT_SIGN if scores[key] < 0 else scores[key]
        place += 1
    for unused in range(place, (token + 1) * slab.top_k):
        args.chosen[unused] = -1


@inlined
def _kth_best(scores, length, k):
    """Finds it one bit at a time. All 32 passes take a small part of the time that the scores did."""
    threshold = _BELOW_ALL
    for bit in range(31, -1, -1):
        if _count_at_least(scores, length, threshold + (1 << bit)) >= k:
            threshold += 1 << bit
    return threshold


@called
def _count_at_least(scores, length, least):
    counts = full(0.0)
    for key in range(0, length, LANES):
        counts += where(load(scores + key) >= least, 1.0, 0.0)
    return int(sum_of(counts))
