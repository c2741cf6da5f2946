"""Rounds inputs to integers for each product, and weights once as they load."""

from collections.abc import Callable

from llvmlite import ir
from numba import types

from headrace.backends.cpu.kernels.integer_tiles import has_wide_inputs, input_storer
from headrace.backends.cpu.kernels.language import BFLOAT16, I8, Kernel, constant, inlined, primitive
from headrace.backends.cpu.kernels.norms import write_normed
from headrace.backends.cpu.kernels.pointers import as_floats, clear, head_of, pointer_cast, present, stack_buffer
from headrace.backends.cpu.kernels.products import source_token, staged_rows
from headrace.backends.cpu.kernels.vectors import (
    absolute,
    any_of,
    bits_of,
    fma,
    full,
    load,
    max_of,
    maximum,
    store,
    sum_of,
    where,
)
from headrace.backends.cpu.quantized import (
    GROUPS_PER_ITEM,
    ROUNDED_BYTES,
    SCALES_AT,
    SUMS_AT,
    QuantizeWeights,
    RoundInputs,
)
from headrace.backends.cpu.quantized_weights import Kind
from headrace.backends.cpu.target import LANES, MAX_DEPTH
from headrace.ops.quantized import INT4_ZERO, LEAST_IMPORTANCE, LEAST_PEAK, PEAK_TARGETS, WEIGHT_GROUP

_INT8 = int(Kind.INT8)
_FP4 = int(Kind.FP4)
_ROUNDING = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits, in two's complement.
_INT4_TARGETS = PEAK_TARGETS[4]
_INT8_TARGETS = PEAK_TARGETS[8]
_as_bfloat16 = pointer_cast(BFLOAT16)
_one_vector = stack_buffer(BFLOAT16, LANES)


def _row_rounder(kind: Kind) -> Callable:
    store_inputs = input_storer(kind)
    step = kind.step
    limit = 32767.0 if has_wide_inputs(kind) else 127.0

    @inlined
    def round_row(rounded, block_stride, values, depth):
        for first in range(0, depth, step):
            peaks = full(LEAST_PEAK)
            poison = full(0.0)  # becomes NaN if a value is not finite
            for column in range(first, first + step, LANES):
                peaks = maximum(absolute(load(values + column)), peaks)
                poison = fma(load(values + column), 0.0, poison)
            scale = max_of(peaks) * types.float32(1 / limit)
            inverse = types.float32(1) / scale
            block = rounded + first // MAX_DEPTH * block_stride
            totals = poison
            for column in range(first, first + step, LANES):
                shifted = fma(load(values + column), inverse, _ROUNDING)
                store_inputs(block, column % MAX_DEPTH, bits_of(shifted))
                totals += shifted - _ROUNDING
            as_floats(block + SCALES_AT)[first % MAX_DEPTH // step] = scale
            as_floats(block + SUMS_AT)[first % MAX_DEPTH // step] = sum_of(totals)

    return round_row


_round_for_int8, _round_for_int4, _round_for_fp4 = map(_row_rounder, (Kind.INT8, Kind.INT4, Kind.FP4))


@Kernel
def round_inputs(args: RoundInputs, item, thread):
    inputs = args.inputs
    width = inputs.x.width
    for row in staged_rows(inputs, item):
        token = source_token(inputs, row)
        if token < 0:
            continue
        values = args.scratch + 2 * thread * args.scratch_stride
        write_normed(values, head_of(inputs.x, token, row // inputs.tokens), width, inputs.norm)
        clear(values + width, args.scratch_stride - width)
        if present(args.order):
            values = _reorder(values + args.scratch_stride, values, args, row)
        block_stride = inputs.x.heads * inputs.tokens * ROUNDED_BYTES
        arguments = (args.rounded + row * ROUNDED_BYTES, block_stride, values, args.weights.depth)
        if args.weights.kind == _INT8:
            _round_for_int8(*arguments)
        elif args.weights.kind == _FP4:
            _round_for_fp4(*arguments)
        else:  # MXFP4 has the step of int4.
            _round_for_int4(*arguments)


@inlined
def _reorder(out, values, args, row):
    matrix = 0
    if present(args.group_ends):
        # Rows past the last group are unused, and take the last matrix's order.
        while matrix < args.matrices - 1 and row >= args.group_ends[matrix]:
            matrix += 1
    order = args.order + matrix * args.order_length
    for column in range(args.order_length):
        out[column] = values[order[column]]
    clear(out + args.order_length, args.scratch_stride - args.order_length)
    return out


@Kernel
def quantize_weights(args: QuantizeWeights, item, thread):
    """`ops.quantize_weights` explains it. A group is two vectors."""
    rounded_scale = _one_vector()
    for group in range(item * GROUPS_PER_ITEM, min((item + 1) * GROUPS_PER_ITEM, args.groups)):
        first = load(args.weights + group * WEIGHT_GROUP)
        second = load(args.weights + group * WEIGHT_GROUP + LANES)
        limit = 8.0 if args.bits == 4 else 128.0
        if args.bits == 4:
            store(rounded_scale, _best_scale(first, second, limit, _INT4_TARGETS))
        else:
            store(rounded_scale, _best_scale(first, second, limit, _INT8_TARGETS))
        _as_bfloat16(args.scales)[group] = rounded_scale[0]

        inverse = 1.0 / load(rounded_scale)
        low = _rounded(first, inverse, limit) + _ROUNDING
        high = _rounded(second, inverse, limit) + _ROUNDING
        if args.bits == 4:
            _store_codes(args.values + group * LANES, bits_of(low) + INT4_ZERO, bits_of(high) + INT4_ZERO)
        else:
            store(args.values + group * WEIGHT_GROUP, bits_of(low))
            store(args.values + group * WEIGHT_GROUP + LANES, bits_of(high))


@inlined
def _best_scale(first, second, limit, targets):
    highest = max_of(maximum(first, second))
    lowest = -max_of(maximum(0.0 - first, 0.0 - second))
    peak = full(highest if highest > -lowest else lowest)
    poison = fma(first, 0.0, second * 0.0)
    if any_of(poison != poison):
        return full(sum_of(poison))
    scale = max_of(peak / targets[0])
    best_fit = types.float32(0)
    least_importance = sum_of(fma(first, first, second * second)) * (LEAST_IMPORTANCE / WEIGHT_GROUP)
    first_importance = fma(first, first, least_importance)
    second_importance = fma(second, second, least_importance)
    for target in targets:
        inverse = target / peak
        low = _rounded(first, inverse, limit)
        high = _rounded(second, inverse, limit)
        weighted_low = low * first_importance
        weighted_high = high * second_importance
        products = sum_of(fma(weighted_low, first, weighted_high * second))
        fitted = products / sum_of(fma(weighted_low, low, weighted_high * high))
        fit = fitted * products
        scale = fitted if fit > best_fit else scale
        best_fit = fit if fit > best_fit else best_fit
    return full(scale)


@inlined
def _rounded(weights, inverse, limit):
    """The nearest whole numbers within the limits. A group of zeros, whose scale has no inverse, gives zeros."""
    scaled = weights * inverse
    scaled = maximum(where(scaled == scaled, scaled, 0.0), -limit)
    return (where(scaled < limit - 1, scaled, limit - 1) + _ROUNDING) - _ROUNDING


@primitive(types.void)
def _store_codes(emit, out, first, second):
    """Stores the lowest four bits of 32 ints, two to a byte."""
    bytes_type = ir.VectorType(I8, LANES)
    halves = [emit.trunc(each.ir, bytes_type) for each in (first, second)]
    even, odd = (emit.shuffle(*halves, range(start, 2 * LANES, 2)) for start in range(2))
    emit.store(emit.or_(even, emit.shl(odd, constant(bytes_type, 4))), emit.at(out.ir, 0, bytes_type), align=1)
