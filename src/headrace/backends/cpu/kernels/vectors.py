"""Vectors of 16 floats, ints or flags. Python's operators work on them, and a scalar stands for 16 of itself.

Nothing here lets LLVM reorder a sum, so a result depends only on the order that a kernel spells out.
"""

import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace.backends.cpu.kernels.language import (
    BFLOAT16,
    F32,
    FLOAT16,
    I8,
    I16,
    I32,
    I64,
    TARGET,
    Vector,
    constant,
    define,
    primitive,
    size_of,
)
from headrace.backends.cpu.target import LANES

FLOATS = Vector(types.float32, LANES)
INTS = Vector(types.int32, LANES)
FLAGS = Vector(types.boolean, LANES)
_FLOATS_IR = ir.VectorType(F32, LANES)
_INTS_IR = ir.VectorType(I32, LANES)


class BFloatType(ir.Type):
    """llvmlite lacks LLVM's `bfloat`."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)


def _vector_among(*operands):
    return next((each for each in operands if isinstance(each, Vector)), None)


def _broadcast(emit, *operands):
    """The operands' IR, with each scalar made a vector like the others."""
    vector = _vector_among(*(each.type for each in operands)) or FLOATS
    return [each.ir if each.type == vector else emit.splat(emit.cast(each, vector.element), LANES) for each in operands]


# Operators

_PATTERNS = [(Vector, Vector), (Vector, types.Number), (types.Number, Vector)]


def _define_arithmetic(name: str, on_floats: str | None, on_ints: str | None) -> None:
    def apply(emit, left, right):
        instruction = on_floats if FLOATS in (left.type, right.type) else on_ints
        return getattr(emit, instruction)(*_broadcast(emit, left, right))

    for spelling in (f"__{name}__", f"__i{name}__"):
        define(getattr(operator, spelling), _vector_among, apply, *_PATTERNS)


def _define_comparison(function: Callable, symbol: str) -> None:
    def compare(emit, left, right):
        if FLOATS not in (left.type, right.type):
            instruction = emit.icmp_signed
        elif symbol == "!=":
            instruction = emit.fcmp_unordered  # NaN differs from everything.
        else:
            instruction = emit.fcmp_ordered
        return instruction(symbol, *_broadcast(emit, left, right))

    define(function, lambda *operands: _vector_among(*operands) and FLAGS, compare, *_PATTERNS)


_define_arithmetic("add", "fadd", "add")
_define_arithmetic("sub", "fsub", "sub")
_define_arithmetic("mul", "fmul", "mul")
_define_arithmetic("truediv", "fdiv", None)
_define_arithmetic("and", None, "and_")
_define_arithmetic("or", None, "or_")
_define_arithmetic("xor", None, "xor")
_define_arithmetic("lshift", None, "shl")
_define_arithmetic("rshift", None, "lshr")  # It shifts zeros in.
_define_comparison(operator.lt, "<")
_define_comparison(operator.gt, ">")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")


@primitive(FLOATS)
def full(emit, scalar):
    return _broadcast(emit, scalar)[0]


@primitive(INTS)
def lane_numbers(emit):
    return _INTS_IR(list(range(LANES)))


@primitive(lambda flags, chosen, otherwise: _vector_among(chosen, otherwise) or FLOATS)
def where(emit, flags, chosen, otherwise):
    return emit.select(flags.ir, *_broadcast(emit, chosen, otherwise))


@primitive(FLOATS)
def fma(emit, left, right, addend):
    return emit_fma(emit, *_broadcast(emit, left, right, addend))


def emit_fma(emit, left, right, addend):
    return emit.call_named(f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


@primitive(FLOATS)
def maximum(emit, left, right):
    """Gives `right` if either is NaN."""
    return _emit_maximum(emit, *_broadcast(emit, left, right))


def _emit_maximum(emit, left, right):
    return emit.select(emit.fcmp_ordered(">", left, right), left, right)


@primitive(FLOATS)
def absolute(emit, floats):
    return emit.call_named(f"llvm.fabs.v{LANES}f32", _FLOATS_IR, floats.ir)


@primitive(INTS)
def bits_of(emit, floats):
    return emit.bitcast(floats.ir, _INTS_IR)


@primitive(FLOATS)
def from_bits(emit, ints):
    return emit.bitcast(ints.ir, _FLOATS_IR)


@primitive(FLOATS)
def to_floats(emit, ints):
    return emit.sitofp(ints.ir, _FLOATS_IR)


@primitive(types.float32)
def square_root(emit, scalar):
    """`math.sqrt` would call the C library."""
    return emit.call_named("llvm.sqrt.f32", F32, emit.cast(scalar, types.float32))


# Across lanes


def _fold(emit, vector, combine):
    while (half := vector.type.count // 2) > 0:
        vector = combine(emit.shuffle(vector, vector, range(half)), emit.shuffle(vector, vector, range(half, 2 * half)))
    return emit.extract_element(vector, I32(0))


@primitive(types.float32)
def sum_of(emit, floats):
    return _fold(emit, floats.ir, emit.fadd)


@primitive(types.float32)
def max_of(emit, floats):
    return _fold(emit, floats.ir, lambda left, right: _emit_maximum(emit, left, right))


@primitive(types.boolean)
def any_of(emit, flags):
    return emit.icmp_unsigned("!=", emit.bitcast(flags.ir, I16), I16(0))


# Memory


def widen(emit, stored, element):
    """A vector as it is stored -> fp32, or int32. A byte's top bit fills the rest, as a sign does."""
    lanes = stored.type.count
    floats = ir.VectorType(F32, lanes)
    if element is BFLOAT16:
        words = emit.zext(stored, ir.VectorType(I32, lanes))
        return emit.bitcast(emit.shl(words, constant(words.type, 16)), floats)
    if element is FLOAT16:
        return emit.fpext(emit.bitcast(stored, ir.VectorType(ir.HalfType(), lanes)), floats)
    if element == types.uint8:
        return emit.sext(stored, ir.VectorType(I32, lanes))
    return stored


def _narrow(emit, floats, element):
    """Rounds to the nearest, and to even on a tie."""
    if element == types.uint8:
        return emit.trunc(floats, ir.VectorType(I8, LANES))
    halves = ir.VectorType(I16, LANES)
    if element is FLOAT16:
        return emit.bitcast(emit.fptrunc(floats, ir.VectorType(ir.HalfType(), LANES)), halves)
    if element is not BFLOAT16:
        return floats
    if TARGET.multiplies_bf16:
        rounded = emit.call_named("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloatType(), LANES), floats)
        return emit.bitcast(rounded, halves)
    bits = emit.bitcast(floats, _INTS_IR)
    is_odd = emit.and_(emit.lshr(bits, constant(_INTS_IR, 16)), constant(_INTS_IR, 1))
    rounded = emit.add(emit.add(bits, is_odd), constant(_INTS_IR, 0x7FFF))
    rounded = emit.select(emit.fcmp_unordered("uno", floats, floats), constant(_INTS_IR, 0x7FC00000), rounded)
    return emit.trunc(emit.lshr(rounded, constant(_INTS_IR, 16)), halves)


def stored_type(emit, pointer, lanes=LANES):
    return ir.VectorType(emit.context.get_data_type(pointer.type.dtype), lanes)


def _is_short(emit, count):
    return emit.icmp_signed("<", emit.cast(count, types.int64), I64(LANES))


@primitive(lambda pointer, *count: INTS if isinstance(pointer.dtype, types.Integer) else FLOATS)
def load(emit, pointer, count=None):
    """16 elements. If `count` is less, memory past it is not touched, and zeros stand for it."""
    return widen(emit, load_stored(emit, pointer, count), pointer.type.dtype)


def load_stored(emit, pointer, count):
    size = size_of(pointer.type.dtype)
    stored = stored_type(emit, pointer)
    source = emit.at(pointer.ir, 0, stored)
    if count is None:
        return emit.load(source, align=size)
    loaded = cgutils.alloca_once(emit.builder, stored)
    with emit.if_else(_is_short(emit, count), likely=False) as (short, whole):
        with short:  # Few CPUs can mask a load of 16-bit elements.
            padded = cgutils.alloca_once_value(emit.builder, stored(None))
            cgutils.raw_memcpy(emit.builder, padded, source, emit.cast(count, types.int64), size)
            emit.store(emit.load(padded), loaded)
        with whole:
            emit.store(emit.load(source, align=size), loaded)
    return emit.load(loaded)


@primitive(types.void)
def store(emit, pointer, vector, count=None):
    """16 elements, or `count` if that is less."""
    element = pointer.type.dtype
    stored = _narrow(emit, vector.ir, element)
    destination = emit.at(pointer.ir, 0, stored.type)
    if count is None:
        emit.store(stored, destination, align=size_of(element))
        return
    with emit.if_else(_is_short(emit, count), likely=False) as (short, whole):
        with short:
            spilled = cgutils.alloca_once_value(emit.builder, stored)
            cgutils.raw_memcpy(emit.builder, destination, spilled, emit.cast(count, types.int64), size_of(element))
        with whole:
            emit.store(stored, destination, align=size_of(element))


@primitive(types.void)
def store_exact(emit, pointer, floats):
    """As `store`, for 16 values that need no rounding if they become bf16, which is then much cheaper."""
    element = pointer.type.dtype
    if element is BFLOAT16:
        upper_halves = emit.lshr(emit.bitcast(floats.ir, _INTS_IR), constant(_INTS_IR, 16))
        stored = emit.trunc(upper_halves, ir.VectorType(I16, LANES))
    else:
        stored = _narrow(emit, floats.ir, element)
    emit.store(stored, emit.at(pointer.ir, 0, stored.type), align=size_of(element))
