"""Paged grouped-query attention. One kernel serves decodes, extends and prefills.

Each block of keys and values is laid out as panels in the nearest cache, and then both products are `multiply`.
"""

from numba import boolean, types

from headrace.backends.cpu.attention import (
    END_KEY,
    END_PART,
    FIRST_KEY,
    FIRST_PART,
    FIRST_TOKEN,
    KEY_BLOCK,
    MAX_PARTS,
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
    MergeSegments,
    PlanAttention,
    WriteCache,
)
from headrace.backends.cpu.kernels.language import BFLOAT16, Kernel, called, inlined
from headrace.backends.cpu.kernels.maths import LOG2_E, inverse_rms
from headrace.backends.cpu.kernels.pointers import (
    LINE_BYTES,
    address_of,
    copy,
    element_bytes,
    pointer_cast,
    prefetch,
    present,
    stack_buffer,
)
from headrace.backends.cpu.kernels.softmax import merge, reset, weigh_block, write_result
from headrace.backends.cpu.kernels.tiles import (
    ELEMENT,
    OPERAND,
    TILE_ROWS,
    TRANSPOSED_DEPTHS,
    Panel,
    Rows,
    Streams,
    copy_into_strip,
    multiply,
    transpose_into_strip,
)
from headrace.backends.cpu.kernels.vectors import load, store
from headrace.backends.cpu.target import LANES, LEFT_STRIDE, PANEL, STRIPS

_QUERY_BATCH = 4 * TILE_ROWS  # whose scores are held at once
_as_panel = pointer_cast(BFLOAT16 if ELEMENT is BFLOAT16 else types.float32)
_as_operands = pointer_cast(OPERAND)
_row_offsets = stack_buffer(types.int64, KEY_BLOCK)
_scores = stack_buffer(types.float32, _QUERY_BATCH * KEY_BLOCK)
_weights = stack_buffer(OPERAND, _QUERY_BATCH * LEFT_STRIDE)


@Kernel
def plan_attention(args: PlanAttention, item, thread):
    work = 0
    merges = 0
    parts = 0
    for request in range(args.requests + 1):
        first_token = args.query_starts[request]
        if request < args.requests:
            tokens = args.query_starts[request + 1] - first_token
            length = args.lengths[request] + 0
        else:  # Padding sees no key, so it gets zeros.
            tokens = args.tokens - first_token
            length = 0
        segments = (length + SEGMENT - 1) // SEGMENT
        split = tokens == 1 and 1 < segments <= MAX_PARTS - parts
        if split:
            entry = args.merges + merges * MERGE_WORDS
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
            entry = args.work + work * WORK_WORDS
            entry[REQUEST] = request
            entry[FIRST_TOKEN] = first_token + skipped
            entry[TOKENS] = count
            entry[VISIBLE_KEYS] = visible
            entry[FIRST_KEY] = piece * SEGMENT if split else 0
            entry[END_KEY] = min((piece + 1) * SEGMENT, length) if split else visible + count - 1
            entry[PART] = parts + piece if split else -1
            work += 1
        if split:
            parts += segments
    args.num_work[0] = work
    args.num_merges[0] = merges


@called
def _rotate(out, head, width, angles, norm_weight, eps):
    """QK-norm if there is a weight, and then RoPE, which pairs column i with i + half."""
    half = width // 2
    factor = inverse_rms(head, width, eps) if present(norm_weight) else 1.0
    for column in range(0, half, LANES):
        count = half - column
        first = load(head + column, count)
        second = load(head + half + column, count)
        if present(norm_weight):
            first = first * factor * load(norm_weight + column, count)
            second = second * factor * load(norm_weight + half + column, count)
        cos = load(angles + column, count)
        sin = load(angles + half + column, count)
        store(out + column, first * cos - second * sin, count)
        store(out + half + column, second * cos + first * sin, count)


@Kernel
def write_cache(args: WriteCache, token, thread):
    slot = args.slots[token]
    if slot < 0:
        return
    width = args.width
    rows = args.cache + slot // args.page_size * args.page_stride + slot % args.page_size * 2 * width
    keys = args.qkv + token * args.qkv_stride + args.heads * width
    values = keys + args.kv_heads * width
    angles = args.rope + args.positions[token] * width
    for head in range(args.kv_heads):
        row = rows + head * args.head_stride
        _rotate(row, keys + head * width, width, angles, args.norm_weight, args.eps)
        copy(row + width, values + head * width, width)


@Kernel
def attend(args: Attend, item, thread):
    work = args.work + item // args.kv_heads * WORK_WORDS
    group = args.heads // args.kv_heads
    first_head = item % args.kv_heads * group
    rows = work[TOKENS] * group  # A row is one head of one token.
    state_floats = args.state_floats
    padded_width = state_floats - VALUES

    panels = args.scratch + thread * args.scratch_stride
    segment_states = panels + 2 * KEY_BLOCK * padded_width
    states = segment_states + rows * state_floats
    queries = _as_operands(states + rows * state_floats)
    if work[PART] >= 0:
        states = args.parts + (work[PART] * args.heads + first_head) * state_floats

    for row in range(rows):
        token = work[FIRST_TOKEN] + row // group
        query = args.qkv + token * args.qkv_stride + (first_head + row % group) * args.width
        angles = args.rope + args.positions[token] * args.width
        _rotate(queries + row * LEFT_STRIDE, query, args.width, angles, args.norm_weight, args.eps)

    reset(states, rows, state_floats)
    for segment in range(work[FIRST_KEY], work[END_KEY], SEGMENT):
        reset(segment_states, rows, state_floats)
        for first_key in range(segment, min(segment + SEGMENT, work[END_KEY]), KEY_BLOCK):
            _attend_block(args, item, first_key, queries, segment_states, _as_panel(panels))
        for row in range(rows):
            merge(states + row * state_floats, segment_states + row * state_floats, state_floats)

    if work[PART] < 0:
        for row in range(rows):
            index = (work[FIRST_TOKEN] + row // group) * args.heads + first_head + row % group
            write_result(args.out, args.lses, index, states + row * state_floats, args.width)


@inlined
def _attend_block(args, item, first_key, queries, states, key_strips):
    """Adds one block of keys to the running softmax of every query that sees any of them."""
    work = args.work + item // args.kv_heads * WORK_WORDS
    group = args.heads // args.kv_heads
    width = args.width
    state_floats = args.state_floats
    keys = min(KEY_BLOCK, work[END_KEY] - first_key)
    value_strips = key_strips + KEY_BLOCK * (state_floats - VALUES)
    key_panel = Panel(key_strips, (state_floats - VALUES) * LANES, width)

    # Each of the four passes below fetches a quarter of the next block.
    ahead = _next_block(args, item, first_key)
    quarter = KEY_BLOCK * 2 * width * element_bytes(args.cache) // 4
    offsets = _row_offsets()
    _find_rows(offsets, args, item, first_key, keys)
    _lay_out_keys(key_panel, args.cache, offsets, keys, ahead)
    _lay_out_values(value_strips, args.cache + width, offsets, keys, width, ahead + quarter)

    scores = Rows(_scores(), KEY_BLOCK)
    weights = _weights()
    visible = work[VISIBLE_KEYS] - first_key  # to the first token
    end_row = work[TOKENS] * group
    for first_row in range(max(1 - visible, 0) * group, end_row, _QUERY_BATCH):
        rows = min(_QUERY_BATCH, end_row - first_row)
        batch_states = states + first_row * state_floats
        batch_queries = queries + first_row * LEFT_STRIDE
        # The flags are cast, since Numba would compile `multiply` again for each literal.
        multiply(scores, boolean(False), batch_queries, rows, key_panel, _one_run(ahead + 2 * quarter, quarter))
        for row in range(rows):
            seen = KEY_BLOCK if visible >= KEY_BLOCK else visible + (first_row + row) // group
            state = batch_states + row * state_floats
            row_scores = scores.first + row * KEY_BLOCK
            weigh_block(state, state_floats, weights + row * LEFT_STRIDE, row_scores, args.scale * LOG2_E, seen)
        for column in range(0, width, PANEL):
            sums = Rows(batch_states + VALUES + column, state_floats)
            panel = Panel(value_strips + column * KEY_BLOCK, KEY_BLOCK * LANES, keys + keys % 2)
            share = PANEL * KEY_BLOCK // 2 * element_bytes(args.cache)
            last_quarter = _one_run(ahead + 3 * quarter + column // PANEL * share, share)
            multiply(sums, boolean(True), weights, rows, panel, last_quarter)


@inlined
def _one_run(address, length):
    return Streams(address, length // STRIPS, length // STRIPS)


@inlined
def _row_offset(args, item, key):
    """Where a key of an item's request and head lies in the cache."""
    request = args.work[item // args.kv_heads * WORK_WORDS + REQUEST]
    page = args.page_table[request * args.table_stride + key // args.page_size]
    return page * args.page_stride + item % args.kv_heads * args.head_stride + key % args.page_size * 2 * args.width


@inlined
def _next_block(args, item, first_key):
    """The address of the block that this thread will probably read next."""
    work = args.work + item // args.kv_heads * WORK_WORDS
    key = first_key + KEY_BLOCK
    if key >= work[END_KEY]:
        item += 1
        if item == args.num_work[0] * args.kv_heads:
            return address_of(args.work)
        work = args.work + item // args.kv_heads * WORK_WORDS
        key = work[FIRST_KEY] + 0
        if key >= work[END_KEY]:
            return address_of(args.work)
    return address_of(args.cache + _row_offset(args, item, key))


@inlined
def _find_rows(offsets, args, item, first_key, keys):
    """Past `keys` the last row is repeated: unwritten memory may hold NaN, which a weight of 0 would not hide."""
    found = 0
    while found < keys:
        key = first_key + found
        in_page = min(args.page_size - key % args.page_size, keys - found)
        first = _row_offset(args, item, key)
        for index in range(in_page):
            offsets[found + index] = first + index * 2 * args.width
        found += in_page
    for index in range(keys, KEY_BLOCK):
        offsets[index] = offsets[keys - 1]


@inlined
def _lay_out_keys(panel, cache, offsets, keys, ahead):
    """A key is a column of the panel. The last read may run on into the row's value, which is not used."""
    for key in range(0, keys, LANES):
        strip = panel.first + key // LANES * panel.strip_stride
        for depth in range(0, panel.depth, TRANSPOSED_DEPTHS):
            for _ in range(LANES * TRANSPOSED_DEPTHS * element_bytes(cache) // 2 // LINE_BYTES):
                prefetch(ahead)
                ahead += LINE_BYTES
            transpose_into_strip(strip + depth * LANES, cache + depth, offsets + key)


@inlined
def _lay_out_values(strips, cache, offsets, keys, width, ahead):
    """A key is a depth of the strips, of which there is one for each 16 columns of a value."""
    for column in range(0, width, LANES):
        strip = strips + column * KEY_BLOCK
        rows = cache + column
        for key in range(0, keys, 2):
            prefetch(ahead)
            ahead += LANES * element_bytes(cache)
            copy_into_strip(strip + key * LANES, rows + offsets[key], rows + offsets[key + 1], width - column)


@Kernel
def merge_segments(args: MergeSegments, item, thread):
    entry = args.merges + item // args.heads * MERGE_WORDS
    head = item % args.heads
    state = args.parts + (entry[FIRST_PART] * args.heads + head) * args.state_floats
    for part in range(entry[FIRST_PART] + 1, entry[END_PART]):
        merge(state, args.parts + (part * args.heads + head) * args.state_floats, args.state_floats)
    write_result(args.out, args.lses, entry[MERGED_TOKEN] * args.heads + head, state, args.width)
