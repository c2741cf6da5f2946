"""Pointers. Numba gives them `pointer[index]`; adding an integer moves one by that many elements, as in C."""

import operator
from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace.backends.cpu.kernels.language import ELEMENT, I8, I32, I64, OPERAND, define, inlined, primitive, size_of

LINE_BYTES = 64


def _moved_type(pointer, offset):
    return pointer if isinstance(pointer, types.CPointer) and isinstance(offset, types.Integer) else None


def _move(emit, pointer, offset):
    return emit.gep(pointer.ir, [emit.cast(offset, types.int64)])


for _operator in (operator.add, operator.iadd):
    define(_operator, _moved_type, _move, (types.CPointer, types.Integer))


@primitive(types.boolean)
def present(emit, pointer):
    """False for an argument that was None."""
    return cgutils.is_not_null(emit.builder, pointer.ir)


@primitive(types.int64)
def address_of(emit, pointer):
    return emit.ptrtoint(pointer.ir, I64)


def pointer_cast(element: types.Type) -> Callable:
    """A primitive that turns an address, or another pointer, into a pointer to `element`."""
    result = types.CPointer(element)

    @primitive(result)
    def cast(emit, source):
        convert = emit.bitcast if isinstance(source.type, types.CPointer) else emit.inttoptr
        return convert(source.ir, emit.context.get_value_type(result))

    return cast


as_bytes = pointer_cast(types.uint8)
as_elements = pointer_cast(ELEMENT)
as_operands = pointer_cast(OPERAND)
as_floats = pointer_cast(types.float32)
as_ints = pointer_cast(types.int32)
as_words = pointer_cast(types.int64)


def stack_buffer(element: types.Type, count: int) -> Callable:
    """A primitive that gives unwritten memory for `count` elements, until its caller returns."""

    @primitive(types.CPointer(element))
    def allocate(emit):
        with emit.goto_entry_block():  # Numba's own helper would fill it with zeros.
            buffer = emit.alloca(ir.ArrayType(I8, count * size_of(element)))
        buffer.align = LINE_BYTES
        return emit.at(buffer, 0, emit.context.get_data_type(element))

    return allocate


@primitive(types.void)
def copy(emit, destination, source, count):
    cgutils.raw_memmove(
        emit.builder, destination.ir, source.ir, emit.cast(count, types.int64), size_of(source.type.dtype)
    )


@primitive(types.void)
def clear(emit, destination, count):
    size = emit.mul(emit.cast(count, types.int64), I64(size_of(destination.type.dtype)))
    cgutils.memset(emit.builder, destination.ir, size, 0)


@primitive(types.void)
def prefetch(emit, address):
    """Start bringing a line into the cache. Any address is safe."""
    read, every_cache, data = I32(0), I32(3), I32(1)
    pointer = emit.inttoptr(address.ir, I8.as_pointer())
    emit.call_named("llvm.prefetch.p0", ir.VoidType(), pointer, read, every_cache, data)


@inlined
def head_of(heads, token, head):
    """The start of one head of one token, in a `Heads`."""
    return heads.first + token * heads.token_stride + head * heads.head_stride
