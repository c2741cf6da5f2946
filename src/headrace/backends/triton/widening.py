"""Loads the codes of quantized weights, and widens them to floats within a kernel.

CODE names their kind: "int4", "fp4", "int8" or "fp8". They come as bytes, and K counts the stored columns.

Converting an integer is slower than the memory bus, so no code is converted. Its bits are masked into the low end of
an fp32, where they read as its value times a tiny power of two. GPUs multiply such subnormal numbers at full speed.
"""

import math

import triton
import triton.language as tl

# No one factor in fp32 can lift a tiny code to its value, so numbers stay this much too small until a later product.
_TILE_UNIT = tl.constexpr(2.0**-29)
_RUN_UNIT = tl.constexpr(2.0**-64)


@triton.constexpr_function
def code_bits(code):
    return 4 if code in ("int4", "fp4") else 8


@triton.constexpr_function
def run_columns(code, group):
    """A run is what one thread loads of a row at once: 128 bits, unless a group is shorter."""
    return math.gcd(128 // code_bits(code), group)


@triton.constexpr_function
def _shared_columns(group, k, block_k):
    """The columns of a block that are sure to share a scale."""
    return block_k if group >= k else math.gcd(group, block_k)


@triton.constexpr_function
def _is_integer(code):
    return code in ("int4", "int8")


@triton.constexpr_function
def _integer_place(code, index):
    """The bit at which an integer code is read. Those in a word's upper half share one shift, out of the exponent."""
    place = index * code_bits(code)
    return place if place < 16 else place - 8


@triton.constexpr_function
def _unit(code, index):
    """What `_tiny_float` makes of a 1."""
    if code == "fp4":
        return 2.0**-126
    if code == "fp8":
        return 2.0**-120
    return 2.0 ** (_integer_place(code, index) - 149)


@triton.jit
def _tiny_float(words, INDEX: tl.constexpr, CODE: tl.constexpr):
    """One code of each int32, times its `_unit`. An int8 comes out 128 too high, so that it has no sign."""
    PLACE: tl.constexpr = INDEX * code_bits(CODE)
    if CODE == "fp8":
        bits = (words << (24 - PLACE) >> 4).to(tl.uint32) & 0x87F00000
    elif CODE == "fp4":
        # One product puts a copy of the code at the sign, and another at the foot of the exponent.
        # Codes that are 16 bits apart do not disturb each other, and so they share the first mask.
        pair = (words >> (PLACE & 8)).to(tl.uint32) & (0x000F000F << (PLACE & 4))
        bits = pair * (0x10400000 >> (PLACE & 20)) & 0x81C00000
    else:
        AT: tl.constexpr = _integer_place(CODE, INDEX)
        shifted = words >> (PLACE - AT)
        if CODE == "int8":
            bits = (shifted ^ (0x80 << AT)) & (0xFF << AT)
        else:
            bits = shifted & (0xF << AT)
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _load_groups(scales, zeros, at, live, CODE: tl.constexpr):
    """The scales and zeros at some offsets, as they are stored."""
    group_scales = tl.load(scales + at, live, other=0.0)
    if zeros is None:
        group_zeros = tl.full(at.shape, 8 if CODE == "int4" else 0, tl.int8)
    else:
        group_zeros = tl.load(zeros + at, live, other=0)
    return group_scales, group_zeros


@triton.jit
def _zero_points(group_zeros, CODE: tl.constexpr):
    """What to subtract from the numbers that `_tiny_float` gives."""
    return group_zeros.to(tl.float32) + (128 if CODE == "int8" else 0)


@triton.jit
def widened_tile(
    weight, scales, zeros, rows, start,
    K: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """[rows, BLOCK_K] of weights in fp32, from the column `start` on. Those past the end are 0."""
    ROWS: tl.constexpr = rows.shape[0]
    PER_BYTE: tl.constexpr = 8 // code_bits(CODE)
    SHARED: tl.constexpr = _shared_columns(GROUP, K, BLOCK_K)
    IS_WHOLE: tl.constexpr = K % BLOCK_K == 0

    byte = tl.multiple_of(start // PER_BYTE, BLOCK_K // PER_BYTE) + tl.arange(0, BLOCK_K // PER_BYTE)[None, :]
    live = (byte < K // PER_BYTE) | IS_WHOLE
    codes = tl.load(weight + rows[:, None] * (K // PER_BYTE) + byte, live, other=0).to(tl.int32)
    numbers = _tiny_float(codes, 0, CODE) * (_TILE_UNIT / _unit(CODE, 0))
    if PER_BYTE == 2:
        numbers = tl.join(numbers, _tiny_float(codes, 1, CODE) * (_TILE_UNIT / _unit(CODE, 1)))

    part = tl.multiple_of(start // SHARED, BLOCK_K // SHARED) + tl.arange(0, BLOCK_K // SHARED)[None, :]
    at = rows[:, None] * ((K + GROUP - 1) // GROUP) + part // ((GROUP + SHARED - 1) // SHARED)
    group_scales, group_zeros = _load_groups(scales, zeros, at, (part * SHARED < K) | IS_WHOLE, CODE)
    numbers = tl.reshape(numbers, (ROWS, BLOCK_K // SHARED, SHARED))
    if zeros is not None or _is_integer(CODE):
        numbers -= (_zero_points(group_zeros, CODE) * _TILE_UNIT)[:, :, None]
    numbers *= (group_scales.to(tl.float32) * (1 / _TILE_UNIT))[:, :, None]
    return tl.reshape(numbers, (ROWS, BLOCK_K))


@triton.jit
def widened_product(
    x_rows, weight, scales, zeros, rows, first,
    K: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr,
    BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """[tokens, weight rows] of products on tensor cores, over DEPTH columns from `first` on."""
    y = tl.zeros((x_rows.shape[0], rows.shape[0]), tl.float32)
    for offset in tl.range(0, DEPTH, BLOCK_K, num_stages=STAGES):
        k = first + offset + tl.arange(0, BLOCK_K)[None, :]
        tokens = tl.load(x_rows[:, None] + k, (k < K) | (K % BLOCK_K == 0), other=0.0)
        weights = widened_tile(weight, scales, zeros, rows, first + offset, K, GROUP, CODE, BLOCK_K)
        y = tl.dot(tokens, weights.to(tokens.dtype).trans(), y, input_precision="ieee")
    return y


@triton.jit
def _unstack(x):
    """[a, b, c, n] -> a tuple of n of [a, b, c]. It is free if each thread holds all n."""
    if x.shape[3] == 1:
        parts = (tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2])),)
    else:
        halves = tl.reshape(x, (x.shape[0], x.shape[1], x.shape[2], 2, x.shape[3] // 2))
        earlier, later = tl.split(tl.permute(halves, (0, 1, 2, 4, 3)))
        parts = _unstack(earlier) + _unstack(later)
    return parts


@triton.jit
def stream_runs(
    weight, scales, zeros, rows, start,
    K: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Load a block of `rows`, which is [matrices, rows], as runs with their scales and zeros.

    A negative row is not read. K must be a whole number of runs. They are the first axis, which Triton shares out
    among the threads before the others.
    """
    RUN: tl.constexpr = run_columns(CODE, GROUP)
    PER_WORD: tl.constexpr = 32 // code_bits(CODE)
    run = start // RUN + tl.arange(0, BLOCK_K // RUN)[:, None, None]
    live = (rows >= 0)[None, :, :] & (run < K // RUN)
    firsts = rows[None, :, :] * (K // PER_WORD) + run * (RUN // PER_WORD)
    pointers = weight.to(tl.pointer_type(tl.int32)) + firsts[:, :, :, None] + tl.arange(0, RUN // PER_WORD)
    words = tl.load(pointers, live[:, :, :, None], eviction_policy="evict_first")

    at = rows[None, :, :] * ((K + GROUP - 1) // GROUP) + run // (GROUP // RUN)
    at = tl.max_contiguous(at, (1, 1, 1))  # Each thread loads the scales of its own runs.
    group_scales, group_zeros = _load_groups(scales, zeros, at, live, CODE)
    return words, group_scales, group_zeros


@triton.jit
def widened_vector_product(
    x, norm_weight, eps, weight, scales, zeros, rows, first_runs,
    K: tl.constexpr, GROUP: tl.constexpr, CODE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """[matrices, rows] of products without tensor cores, after RMSNorm if `norm_weight` is given.

    `x` points to one token for each matrix, and `first_runs` is what `stream_runs` gave for column 0.
    A thread takes the same run of every row, so it prepares each of the token's values only once.
    """
    RUN: tl.constexpr = run_columns(CODE, GROUP)
    PER_WORD: tl.constexpr = 32 // code_bits(CODE)
    HAS_ZEROS: tl.constexpr = zeros is not None or _is_integer(CODE)
    runs = first_runs
    sums = tl.zeros((BLOCK_K // RUN, rows.shape[0], rows.shape[1]), tl.float32)
    squares = tl.zeros((BLOCK_K // RUN, rows.shape[0], 1), tl.float32)
    for offset in range(0, K, BLOCK_K):
        block, group_scales, group_zeros = runs
        if K > BLOCK_K:
            runs = stream_runs(weight, scales, zeros, rows, offset + BLOCK_K, K, GROUP, CODE, BLOCK_K)
        words = _unstack(block)
        firsts = offset + tl.arange(0, BLOCK_K // RUN)[:, None, None, None] * RUN
        live = (firsts < K) | (K % BLOCK_K == 0)
        products = tl.zeros_like(sums)
        totals = tl.zeros_like(squares)
        for piece in tl.static_range(0, RUN, 8):  # 128 bits of the token
            k = firsts + piece + tl.arange(0, 8)
            values = tl.load(x[None, :, None, None] + k, live, other=0.0).to(tl.float32)
            if norm_weight is not None:
                squares += tl.sum(values * values, 3)
                values *= tl.load(norm_weight + k, live, other=0.0).to(tl.float32)
            totals += tl.sum(values, 3)
            columns = _unstack(values)
            for index in tl.static_range(piece, piece + 8):
                lifted = columns[index - piece] * (_RUN_UNIT / _unit(CODE, index % PER_WORD))
                products += _tiny_float(words[index // PER_WORD], index % PER_WORD, CODE) * lifted
        if HAS_ZEROS:
            products -= _zero_points(group_zeros, CODE) * (totals * _RUN_UNIT)
        sums += products * group_scales.to(tl.float32)
    y = tl.sum(sums, 0) * (1 / _RUN_UNIT)
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares, 0) / K + eps)
    return y
