"""Paged attention. One kernel serves decodes, extends and prefills, of GQA and of absorbed MLA.

Each block of keys and values is laid out as panels in the nearest cache, and then both products are `multiply`.
"""

import math

from numba import boolean, int64, types

from headrace.backends.cpu.attention import (
    END_KEY,
    END_PART,
    FIRST_KEY,
    FIRST_PART,
    FIRST_TOKEN,
    KEY_BLOCK,
    MERGE_WORDS,
    MERGED_TOKEN,
    PART,
    REQUEST,
    SEGMENT,
    TOKENS,
    VALUES,
    VISIBLE_KEYS,
    WORK_WORDS,
    Attend,
    MergeParts,
    MergeSegments,
    PlanAttention,
)
from headrace.backends.cpu.kernels.cache_rows import row_buffer
from headrace.backends.cpu.kernels.key_blocks import (
    as_strips,
    block_streams,
    find_rows,
    key_offset,
    lay_out_keys,
    lay_out_values,
    offsets_buffer,
    open_rows,
    part_of,
)
from headrace.backends.cpu.kernels.language import ELEMENT_BYTES, OPERAND, Kernel, called, inlined
from headrace.backends.cpu.kernels.maths import LOG2_E, exp2
from headrace.backends.cpu.kernels.norms import write_normed, write_rotated_head
from headrace.backends.cpu.kernels.pointers import address_of, as_operands, copy, head_of, present, stack_buffer
from headrace.backends.cpu.kernels.softmax import merge, reset, weigh_block, write_result
from headrace.backends.cpu.kernels.tiles import TILE_ROWS, Panel, Rows, divide_up, left_offset, multiply
from headrace.backends.cpu.kernels.vectors import fma, full, load, store, store_exact
from headrace.backends.cpu.mla import ListChosen
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, MAX_DEPTH, PANEL

_QUERY_BATCH = 4 * TILE_ROWS  # whose scores are held at once
_scores = stack_buffer(types.float32, _QUERY_BATCH * KEY_BLOCK)
_weights = stack_buffer(OPERAND, _QUERY_BATCH * LEFT_STRIDE)
_normed_query = stack_buffer(types.float32, MAX_DEPTH)


@Kernel
def list_chosen(args: ListChosen, token, thread):
    slots = args.slots + token * args.top_k
    length = 0
    for index in range(token * args.top_k, (token + 1) * args.top_k):
        if args.chosen[index] >= 0:
            slots[length] = args.chosen[index]
            length += 1
    args.lengths[token] = length
    args.query_starts[token + 1] = token + 1
    if token == 0:
        args.query_starts[0] = 0


@Kernel
def plan_attention(args: PlanAttention, item, thread):
    work = 0
    merges = 0
    parts = 0
    for request in range(args.requests + 1):
        first_token = args.query_starts[request]
        if request < args.requests:
            tokens = args.query_starts[request + 1] - first_token
            length = int64(args.lengths[request])
        else:  # Padding sees no key, so it gets zeros.
            tokens = args.tokens - first_token
            length = 0
        first_segment = max(length - args.window, 0) // SEGMENT  # of a decode
        segments = (length + SEGMENT - 1) // SEGMENT - first_segment
        split = tokens == 1 and 1 < segments <= args.lists.max_parts - parts
        if split:
            entry = args.lists.merges + merges * MERGE_WORDS
            entry[MERGED_TOKEN] = first_token
            entry[FIRST_PART] = parts
            entry[END_PART] = parts + segments
            merges += 1
        pieces = segments if split else (tokens + args.item_tokens - 1) // args.item_tokens
        for piece in range(pieces):
            # A prefill's last tokens see the most keys. They go first, so that threads finish together.
            skipped = 0 if split else (pieces - 1 - piece) * args.item_tokens
            count = min(args.item_tokens, tokens - skipped)
            visible = length - tokens + skipped + 1
            entry = args.lists.work + work * WORK_WORDS
            entry[REQUEST] = request
            entry[FIRST_TOKEN] = first_token + skipped
            entry[TOKENS] = count
            entry[VISIBLE_KEYS] = visible
            entry[FIRST_KEY] = max(visible - args.window, 0)
            entry[END_KEY] = visible + count - 1
            entry[PART] = -1
            if split:
                segment_start = (first_segment + piece) * SEGMENT
                entry[FIRST_KEY] = max(entry[FIRST_KEY], segment_start)
                entry[END_KEY] = min(segment_start + SEGMENT, length)
                entry[PART] = parts + piece
            work += 1
        if split:
            parts += segments
    args.lists.num_work[0] = work
    args.lists.num_merges[0] = merges


@Kernel
def attend(args: Attend, item, thread):
    results = args.results
    kv_heads = args.keys.cache.heads
    work = args.work + item // kv_heads * WORK_WORDS
    group = results.heads // kv_heads
    first_head = item % kv_heads * group
    rows = work[TOKENS] * group  # A row is one head of one token.
    state_floats = results.state_floats

    segment_states = args.scratch + thread * args.scratch_stride
    states = segment_states + rows * state_floats
    queries = states + rows * state_floats
    block_scratch = queries + divide_up(args.keys.width, MAX_DEPTH) * rows * LEFT_STRIDE
    if work[PART] >= 0:
        states = results.parts + (work[PART] * results.heads + first_head) * state_floats

    for row in range(rows):
        token = work[FIRST_TOKEN] + row // group
        _stage_query(as_operands(queries), rows, row, args.queries, token, first_head + row % group)

    reset(states, rows, state_floats)
    first_block = work[FIRST_KEY] // KEY_BLOCK * KEY_BLOCK
    for segment in range(first_block // SEGMENT * SEGMENT, work[END_KEY], SEGMENT):
        reset(segment_states, rows, state_floats)
        for first_key in range(max(segment, first_block), min(segment + SEGMENT, work[END_KEY]), KEY_BLOCK):
            _attend_block(args, item, first_key, as_operands(queries), segment_states, block_scratch)
        for row in range(rows):
            merge(states + row * state_floats, segment_states + row * state_floats, state_floats)

    if work[PART] < 0:
        for row in range(rows):
            token = work[FIRST_TOKEN] + row // group
            write_result(results, token, first_head + row % group, states + row * state_floats)


@called
def _stage_query(left, rows, row, queries, token, head):
    query = head_of(queries.heads, token, head)
    width = queries.heads.width
    if present(queries.rope.table):
        normed = _normed_query()
        write_normed(normed, query, width, queries.norm)
        write_rotated_head(left + row * LEFT_STRIDE, normed, width, queries.rope, token)
        return
    joined = row_buffer()
    copy(joined, query, width)
    copy(joined + width, head_of(queries.rotated, token, head), queries.rotated.width)
    width += queries.rotated.width
    for column in range(0, width, LANES):
        store_exact(left + left_offset(rows, row, column), load(joined + column, width - column))


@inlined
def _attend_block(args, item, first_key, queries, states, scratch):
    """Adds one block of keys to the running softmax of every query that sees any of them."""
    cache = args.keys.cache
    work = args.work + item // cache.heads * WORK_WORDS
    group = args.results.heads // cache.heads
    state_floats = args.results.state_floats
    keys = min(KEY_BLOCK, work[END_KEY] - first_key)
    key_depth = args.keys.width + args.keys.width % 2
    value_width = args.results.width

    padded_depth = divide_up(key_depth, PANEL) * PANEL
    key_panel = Panel(as_strips(scratch), padded_depth * LANES, key_depth)
    value_strips = key_panel.first + KEY_BLOCK * padded_depth
    spare = scratch + KEY_BLOCK * (padded_depth + state_floats - VALUES)

    # Each of the four passes below fetches a quarter of the next block.
    ahead = block_streams(_next_block(args, item, first_key), cache)
    offsets = offsets_buffer()
    skipped = max(work[FIRST_KEY] - first_key, 0)
    find_rows(offsets, cache, args.keys.table, work[REQUEST], item % cache.heads, first_key, skipped, keys)
    rows_start = open_rows(offsets, cache, keys, key_depth, spare)
    lay_out_keys(key_panel, rows_start, offsets, keys, part_of(ahead, 0, 4))
    values_start = rows_start + args.keys.value_start * ELEMENT_BYTES
    lay_out_values(value_strips, values_start, offsets, keys, value_width, part_of(ahead, 1, 4))

    scores = Rows(_scores(), KEY_BLOCK)
    weights = _weights()
    visible = work[VISIBLE_KEYS] - first_key  # to the first token
    window = args.keys.window
    all_rows = work[TOKENS] * group
    end_row = min((KEY_BLOCK + window - visible) * group, all_rows)  # Later tokens have left this block behind.
    is_all_seen = KEY_BLOCK <= visible <= window - work[TOKENS] + 1  # by every token
    scale = args.scale * LOG2_E
    for first_row in range(max(1 - visible, 0) * group, end_row, _QUERY_BATCH):
        rows = min(_QUERY_BATCH, end_row - first_row)
        batch_states = states + first_row * state_floats
        for depth in range(0, key_depth, MAX_DEPTH):
            left = queries + left_offset(all_rows, first_row, depth)
            panel = Panel(key_panel.first + depth * LANES, key_panel.strip_stride, min(MAX_DEPTH, key_depth - depth))
            third_quarter = part_of(part_of(ahead, 2, 4), depth // MAX_DEPTH, divide_up(key_depth, MAX_DEPTH))
            multiply(scores, depth > 0, left, rows, panel, third_quarter)
        for row in range(rows):
            seen = visible if is_all_seen else visible + (first_row + row) // group
            state = batch_states + row * state_floats
            row_scores = scores.first + row * KEY_BLOCK
            weigh_block(state, state_floats, weights + row * LEFT_STRIDE, row_scores, scale, seen, window)
        for column in range(0, value_width, PANEL):
            sums = Rows(batch_states + VALUES + column, state_floats)
            panel = Panel(value_strips + column * KEY_BLOCK, KEY_BLOCK * LANES, keys + keys % 2)
            last_quarter = part_of(part_of(ahead, 3, 4), column // PANEL, divide_up(value_width, PANEL))
            # The flag is cast, since Numba would compile `multiply` again for a literal.
            multiply(sums, boolean(True), weights, rows, panel, last_quarter)


@inlined
def _next_block(args, item, first_key):
    """The address of the block that this thread will probably read next."""
    cache = args.keys.cache
    work = args.work + item // cache.heads * WORK_WORDS
    key = first_key + KEY_BLOCK
    if key >= work[END_KEY]:
        item += 1
        if item == args.num_work[0] * cache.heads:
            return address_of(args.work)
        work = args.work + item // cache.heads * WORK_WORDS
        key = int64(work[FIRST_KEY])
        if key >= work[END_KEY]:
            return address_of(args.work)
    return address_of(cache.memory + key_offset(cache, args.keys.table, work[REQUEST], item % cache.heads, key))


@Kernel
def merge_segments(args: MergeSegments, item, thread):
    results = args.results
    entry = args.merges + item // results.heads * MERGE_WORDS
    head = item % results.heads
    state = results.parts + (entry[FIRST_PART] * results.heads + head) * results.state_floats
    for part in range(entry[FIRST_PART] + 1, entry[END_PART]):
        merge(state, results.parts + (part * results.heads + head) * results.state_floats, results.state_floats)
    write_result(results, int64(entry[MERGED_TOKEN]), head, state)


@Kernel
def merge_parts(args: MergeParts, row, thread):
    peak = -math.inf
    for part in range(args.parts):
        peak = max(peak, args.lses[part * args.rows + row])
    for column in range(0, args.width, LANES):
        totals = full(0.0)
        values = full(0.0)
        for part in range(args.parts):
            index = part * args.rows + row
            if args.lses[index] != -math.inf:
                weight = exp2(full((args.lses[index] - peak) * LOG2_E))
                totals += weight
                values = fma(weight, load(args.outs + index * args.width + column, args.width - column), values)
        if peak != -math.inf:
            values /= totals
        store(args.out + row * args.width + column, values, args.width - column)
