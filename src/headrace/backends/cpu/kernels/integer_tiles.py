"""The matrix product on integers. Only this file knows their instructions.

A step of 16 or 32 depths is summed exactly, in integers, for a few rows and one strip. It is then scaled, and added to
the float sums in order of depth. So a sum does not depend on the other rows.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types

from headrace.backends.cpu.kernels.language import (
    F32,
    I8,
    I16,
    I32,
    TARGET,
    called,
    constant,
    inlined,
    never_inline,
    primitive,
)
from headrace.backends.cpu.kernels.pointers import LINE_BYTES, as_floats, prefetch
from headrace.backends.cpu.kernels.tiles import divide_up
from headrace.backends.cpu.kernels.vectors import emit_fma
from headrace.backends.cpu.quantized import ROUNDED_BYTES, SCALES_AT, SUMS_AT
from headrace.backends.cpu.quantized_weights import FP4_INTEGERS, Kind
from headrace.backends.cpu.target import LANES, PANEL, STRIPS

TILE_ROWS = 4
_HAS_VNNI = "avx512vnni" in TARGET.isa.features
_LANES = 16 if _HAS_VNNI else 8  # in a register
_WORDS = ir.VectorType(I32, _LANES)
_PAIRS = ir.VectorType(I16, 2 * _LANES)
_BYTES = ir.VectorType(I8, 4 * _LANES)
_FLOATS = ir.VectorType(F32, _LANES)


class IntegerBlock(NamedTuple):
    """Some steps of a panel. `scales` and `zeros` are floats, [step, 64]."""

    first: Any
    strip_stride: int
    steps: int
    scales: Any
    zeros: Any
    zeros_stride: int  # 0 if every step has the same


def has_wide_inputs(kind: Kind) -> bool:
    """Whether inputs take 16 bits. Without VNNI, a sum of two products of whole bytes would saturate."""
    return kind is Kind.INT8 and not _HAS_VNNI


def input_storer(kind: Kind) -> Callable:
    """A primitive that stores 16 rounded inputs, in the order in which `_right_sides` gives their weights."""
    columns_per_word = 32 // kind.bits
    within_word = list(range(columns_per_word))
    if kind.bits == 4 or has_wide_inputs(kind):
        within_word = within_word[0::2] + within_word[1::2]
    order = [first + column for first in range(0, LANES, columns_per_word) for column in within_word]
    stored = ir.VectorType(I16 if has_wide_inputs(kind) else I8, LANES)

    @primitive(types.void)
    def store_inputs(emit, block, column, ints):
        narrow = emit.trunc(ints.ir, stored)
        offset = emit.mul(column.ir, column.ir.type(stored.element.width // 8))
        emit.store(emit.shuffle(narrow, narrow, order), emit.at(block.ir, offset, stored), align=1)

    return store_inputs


def _right_sides(emit, kind, words):
    """The registers of weights in one register of words. Each is multiplied by the next four bytes of the inputs."""
    if kind is Kind.INT8 and _HAS_VNNI:
        return [words]
    if kind is Kind.INT8:
        pairs = emit.bitcast(words, _PAIRS)
        return [emit.and_(pairs, constant(_PAIRS, 255)), emit.lshr(pairs, constant(_PAIRS, 8))]
    both = emit.bitcast(words, _BYTES)
    halves = [emit.and_(both, constant(_BYTES, 15)), emit.lshr(both, constant(_BYTES, 4))]
    return [_fp4_integers(emit, codes) for codes in halves] if kind.is_fp4 else halves


def _fp4_integers(emit, codes):
    table = ir.VectorType(I8, 32)(FP4_INTEGERS * 2)
    pieces = [emit.shuffle(codes, codes, range(first, first + 32)) for first in range(0, _BYTES.count, 32)]
    found = [emit.call_named("llvm.x86.avx2.pshuf.b", table.type, table, piece) for piece in pieces]
    return emit.shuffle(found[0], found[-1], range(_BYTES.count))


def _add_products(emit, kind, total, right, left):
    """`total` is None at first. Without VNNI, 4-bit products are summed in 16 bits."""
    if _HAS_VNNI:
        operands = [emit.bitcast(each, _WORDS) for each in (right, left)]
        return emit.call_named("llvm.x86.avx512.vpdpbusd.512", _WORDS, total or _WORDS(None), *operands)
    if kind is Kind.INT8:
        products = emit.call_named("llvm.x86.avx2.pmadd.wd", _WORDS, right, emit.bitcast(left, _PAIRS))
    else:
        products = emit.call_named("llvm.x86.avx2.pmadd.ub.sw", _PAIRS, right, emit.bitcast(left, _BYTES))
    if total is None:
        return products
    # The empty assembly keeps LLVM from regrouping the sum, which would hold every product in a register at once.
    return emit.asm(ir.FunctionType(total.type, [total.type]), "", "=x,0", [emit.add(total, products)], True)


def _runs_of_words(kind: Kind) -> list[range]:
    """A step's words, in runs whose sums cannot overflow. In 16 bits there is room for only 16 depths of FP4."""
    words = kind.step * kind.bits // 32
    length = 2 if kind.is_fp4 and not _HAS_VNNI else words
    return [range(first, first + length) for first in range(0, words, length)]


def _as_words(emit, total):
    if total.type == _PAIRS:
        return emit.call_named("llvm.x86.avx2.pmadd.wd", _WORDS, total, constant(_PAIRS, 1))
    return total


def _step_adder(kind: Kind, rows: int) -> Callable:
    """A primitive that adds one step of one strip to the sums of so many rows."""
    registers = range(LANES // _LANES)

    @primitive(types.void)
    def add_step(emit, sums, inputs, input_floats, strip, scales, zeros):
        def splat(pointer, row, offset, element):
            return emit.splat(emit.load(emit.at(pointer.ir, row * ROUNDED_BYTES + offset, element), align=4), _LANES)

        def register_at(pointer, index, kind_of_register):
            return emit.at(pointer.ir, 4 * _LANES * index, kind_of_register)

        def sum_run(run):
            totals = {}
            for word in run:
                loaded = [
                    emit.load(register_at(strip, word * len(registers) + each, _WORDS), align=4) for each in registers
                ]
                sides = [_right_sides(emit, kind, words) for words in loaded]
                for side, rights in enumerate(zip(*sides), start=word * len(sides[0])):
                    for row in range(rows):
                        left = splat(inputs, row, 4 * side, I32)
                        for register, right in enumerate(rights):
                            totals[row, register] = _add_products(emit, kind, totals.get((row, register)), right, left)
            return totals

        runs = [sum_run(run) for run in _runs_of_words(kind)]
        for row, register in runs[0]:
            total = reduce(emit.add, [_as_words(emit, totals[row, register]) for totals in runs])
            zero = emit.load(register_at(zeros, register, _FLOATS), align=4)
            scale = emit.load(register_at(scales, register, _FLOATS), align=4)
            centred = emit_fma(
                emit, emit.fneg(zero), splat(input_floats, row, SUMS_AT, F32), emit.sitofp(total, _FLOATS)
            )
            both_scales = emit.fmul(scale, splat(input_floats, row, SCALES_AT, F32))
            address = register_at(sums, row * PANEL // _LANES + register, _FLOATS)
            emit.store(emit_fma(emit, centred, both_scales, emit.load(address, align=4)), address, align=4)

    return add_step


def _step_bytes(kind: Kind) -> int:
    """Of one strip."""
    return kind.step * LANES * kind.bits // 8


def _fetches(kind: Kind) -> int:
    """How often every strip is fetched ahead, while one strip takes a step. Memory is fastest when they take turns."""
    return max(_step_bytes(kind) // (STRIPS * LINE_BYTES), 1)


def _tile_product(kind: Kind, rows: int) -> Callable:
    add_step = _step_adder(kind, rows)
    step_bytes = _step_bytes(kind)
    fetches = _fetches(kind)
    input_bytes = kind.step * (2 if has_wide_inputs(kind) else 1)

    @inlined
    def product(sums, rounded, block, fetched, pace):
        for step in range(block.steps):
            for strip in range(STRIPS):
                for _ in range(fetches):
                    for stream in range(STRIPS):
                        prefetch(fetched + stream * block.strip_stride)
                    fetched += pace
                add_step(
                    sums + strip * LANES,
                    rounded + step * input_bytes,
                    as_floats(rounded) + step,
                    block.first + strip * block.strip_stride + step * step_bytes,
                    block.scales + step * PANEL + strip * LANES,
                    block.zeros + step * block.zeros_stride + strip * LANES,
                )

    return product


def integer_multiplier(kind: Kind) -> Callable:
    product_1, product_2, product_3, product_4 = (_tile_product(kind, rows) for rows in range(1, TILE_ROWS + 1))
    fetches = STRIPS * _fetches(kind)  # in a step
    fastest_pace = _step_bytes(kind) // fetches

    @called
    def multiply(sums, rounded, rows, block, ahead):
        """sums[rows, 64] += rounded[rows] @ block. Meanwhile it fetches as much again from the address `ahead`."""
        never_inline()
        pace = divide_up(fastest_pace, divide_up(rows, TILE_ROWS))
        for row in range(0, rows, TILE_ROWS):
            arguments = (sums + row * PANEL, rounded + row * ROUNDED_BYTES, block, ahead, pace)
            if rows - row >= 4:
                product_4(*arguments)
            elif rows - row == 3:
                product_3(*arguments)
            elif rows - row == 2:
                product_2(*arguments)
            else:
                product_1(*arguments)
            ahead += block.steps * fetches * pace

    return multiply
