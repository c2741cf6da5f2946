"""What comes before attention: norms, RoPE and the cache write, for GQA, MLA and the indexer."""

from numba import int64, types

from headrace.backends.cpu.gqa import WriteKeysAndValues
from headrace.backends.cpu.indexer import WriteIndexKeys
from headrace.backends.cpu.joint_norm import JointQkNorm, QkMeanSquares
from headrace.backends.cpu.kernels.cache_rows import row_buffer, write_row
from headrace.backends.cpu.kernels.language import Kernel, inlined
from headrace.backends.cpu.kernels.norms import mean_square, write_normed, write_rotated, write_rotated_head
from headrace.backends.cpu.kernels.pointers import copy, head_of, present, stack_buffer
from headrace.backends.cpu.kernels.vectors import fma, full, lane_numbers, load, square_root, store, sum_of, where
from headrace.backends.cpu.mla import WriteLatents
from headrace.backends.cpu.target import LANES
from headrace.backends.cpu.views import MAX_ROW
from headrace.ops.joint_norm import MEAN_SQUARES_WIDTH

_float_buffer = stack_buffer(types.float32, MAX_ROW)


@Kernel
def qk_mean_squares(args: QkMeanSquares, token, thread):
    qkv = head_of(args.qkv, token, 0)
    out = args.out + token * MEAN_SQUARES_WIDTH
    store(out, full(0.0), MEAN_SQUARES_WIDTH)
    out[0] = mean_square(qkv, args.q_width)
    out[1] = mean_square(qkv + args.q_width, args.k_width)


@Kernel
def joint_qk_norm(args: JointQkNorm, token, thread):
    qkv = head_of(args.qkv, token, 0)
    out = args.out + token * args.qkv.width
    mean_squares = args.mean_squares + token * MEAN_SQUARES_WIDTH
    start = 0
    for part in range(2):
        end = args.q_width + part * args.k_width
        factor = 1 / square_root(mean_squares[part] / args.ranks + args.eps)
        for column in range(start, end, LANES):
            count = end - column
            store(out + column, load(qkv + column, count) * factor * load(args.weight + column, count), count)
        start = end
    copy(out + start, qkv + start, args.qkv.width - start)


@Kernel
def write_keys_and_values(args: WriteKeysAndValues, token, thread):
    slot = args.slots[token]
    if slot < 0:
        return
    width = args.keys.width
    key = _float_buffer()
    row = row_buffer()
    for head in range(args.cache.heads):
        write_normed(key, head_of(args.keys, token, head), width, args.norm)
        write_rotated_head(row, key, width, args.rope, token)
        copy(row + width, head_of(args.values, token, head), width)
        write_row(args.cache, slot, head, row)


@Kernel
def write_latents(args: WriteLatents, token, thread):
    _rotate_queries(args, token)
    slot = args.slots[token]
    if slot < 0:
        return
    latent = args.cache.part_width
    kv = head_of(args.kv, token, 0)
    row = row_buffer()
    write_normed(row, kv, latent, args.norm)
    write_rotated(row + latent, kv + latent, args.rope, token)
    write_row(args.cache, slot, int64(0), row)


@Kernel
def write_index_keys(args: WriteIndexKeys, token, thread):
    _rotate_queries(args, token)
    slot = args.slots[token]
    if slot < 0:
        return
    key = _float_buffer()
    _layer_norm(key, head_of(args.keys, token, 0), args)
    write_rotated(key, key, args.rope, token)
    row = row_buffer()
    for column in range(0, args.keys.width, LANES):
        store(row + column, load(key + column))
    write_row(args.cache, slot, int64(0), row)


@inlined
def _rotate_queries(args, token):
    """Columns past RoPE's stay as they are."""
    rotated = args.rope.width
    for head in range(args.queries.heads):
        query = head_of(args.queries, token, head)
        out = head_of(args.rotated_queries, token, head)
        write_rotated(out, query, args.rope, token)
        copy(out + rotated, query + rotated, args.queries.width - rotated)


@inlined
def _layer_norm(out, x, args):
    width = args.keys.width
    totals = full(0.0)
    for column in range(0, width, LANES):
        totals += load(x + column, width - column)
    mean = sum_of(totals) / width

    squares = full(0.0)
    for column in range(0, width, LANES):
        centred = where(lane_numbers() < width - column, load(x + column, width - column) - mean, 0.0)
        store(out + column, centred)
        squares = fma(centred, centred, squares)
    factor = 1 / square_root(sum_of(squares) / width + args.eps)

    for column in range(0, width, LANES):
        values = load(out + column) * factor * load(args.norm_weight + column, width - column)
        if present(args.norm_bias):
            values += load(args.norm_bias + column, width - column)
        store(out + column, values)
