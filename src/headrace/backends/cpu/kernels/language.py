"""The glue to Numba: its types for pointers and vectors, and how kernels, functions and primitives are declared."""

import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from headrace.backends.cpu.arguments import field_types, is_nested
from headrace.backends.cpu.compiler import TARGET_VARIABLE
from headrace.backends.cpu.target import Target

TARGET = Target.parse(os.environ[TARGET_VARIABLE])

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32 = ir.FloatType()


class Half(types.Type):
    """A 16-bit float in memory. Kernels compute only with what `load` widens it to."""


class Vector(types.Type):
    def __init__(self, element: types.Type, lanes: int) -> None:
        self.element = element
        self.lanes = lanes
        super().__init__(f"{element}x{lanes}")


@register_model(Half)
class _HalfModel(models.PrimitiveModel):
    def __init__(self, manager: Any, half: Half) -> None:
        super().__init__(manager, half, I16)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.element].get_value_type(), vector.lanes))


BFLOAT16 = Half("bfloat16")
FLOAT16 = Half("half")
ELEMENT_TYPES = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float32: types.float32,
    torch.int32: types.int32,
    torch.int64: types.int64,
    torch.uint8: types.uint8,
}
ELEMENT = ELEMENT_TYPES[TARGET.dtype]
OPERAND = ELEMENT_TYPES[TARGET.operand_dtype]


def size_of(element: types.Type) -> int:
    return 2 if isinstance(element, Half) else element.bitwidth // 8


ELEMENT_BYTES = size_of(ELEMENT)


class Value(NamedTuple):
    """A primitive's argument."""

    type: Any  # Numba's
    ir: Any


class Emitter:
    """LLVM's instruction builder, with a few helpers. Any other attribute is the builder's."""

    def __init__(self, context: Any, builder: ir.IRBuilder) -> None:
        self.context = context
        self.builder = builder

    def __getattr__(self, name: str) -> Any:
        return getattr(self.builder, name)

    def cast(self, value: Value, to: types.Type) -> Any:
        return self.context.cast(self.builder, value.ir, value.type, to)

    def call_named(self, name: str, result: ir.Type, *arguments: Any) -> Any:
        """Call one of LLVM's intrinsics, or a function of the C library."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.call(cgutils.get_or_insert_function(self.module, signature, name), arguments)

    def at(self, pointer: Any, byte_offset: Any, pointee: ir.Type) -> Any:
        """The address so many bytes past `pointer`, as a pointer to another type."""
        if isinstance(byte_offset, int):
            byte_offset = I64(byte_offset)
        moved = self.gep(self.bitcast(pointer, I8.as_pointer()), [byte_offset])
        return self.bitcast(moved, pointee.as_pointer())

    def shuffle(self, first: Any, second: Any, lanes: Any) -> Any:
        lanes = list(lanes)
        return self.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))

    def splat(self, scalar: Any, lanes: int) -> Any:
        vector = self.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
        return self.shuffle(vector, vector, [0] * lanes)


def constant(like: ir.VectorType, value: float) -> ir.Constant:
    return like([value] * like.count)


def define(function: Callable, result: Any, emit: Callable, *patterns: tuple) -> None:
    """Make calls of `function` in kernels emit instructions.

    `result` is a type, or a function from the arguments' types to one, or to None if they are not for it.
    `patterns` narrow down the arguments of a function that Numba also defines.
    """

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple, keywords: dict) -> Any:
            arguments = tuple(map(types.unliteral, arguments))
            returned = result if isinstance(result, types.Type) else result(*arguments)
            return None if returned is None else returned(*arguments)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: tuple) -> Any:
        returned = emit(Emitter(context, builder), *map(Value, signature.args, arguments))
        return context.get_dummy_value() if signature.return_type is types.void else returned

    infer_global(function, types.Function(Template))
    for pattern in patterns or [(types.VarArg(types.Any),)]:
        lower_builtin(function, *pattern)(lower)


def primitive(result: Any) -> Callable[[Callable], Callable]:
    """Decorates a function that emits instructions. Kernels call it without its first argument, the emitter."""

    def declare(emit: Callable) -> Callable:
        define(emit, result, emit)
        return emit

    return declare


_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
inlined: Callable[[Callable], Any] = njit(forceinline=True, **_OPTIONS)
# LLVM decides whether to inline it.
called: Callable[[Callable], Any] = njit(forceinline=False, **_OPTIONS)


@primitive(types.void)
def never_inline(emit):
    """Keeps the calling function apart from its callers, so that it has all the registers to itself."""
    emit.function.attributes.add("noinline")


class Kernel:
    """Decorates `function(args: SomeNamedTuple, item, thread)`, which the team calls once for each item."""

    def __init__(self, function: Callable) -> None:
        self._function = function
        self._arguments = function.__annotations__["args"]
        self.name = self._arguments.__name__

    def translate(self) -> tuple[str, str]:
        """The name of a function that takes the packed arguments, and the LLVM IR that defines it."""
        body = inlined(self._function)
        unpack = _unpacker(self._arguments)

        def entry(packed, item, thread):
            body(unpack(packed), item, thread)

        entry.__qualname__ = f"enter_{self.name}"
        signature = (types.CPointer(types.int64), types.int64, types.int64)
        compiled = njit(signature, forceinline=True, **_OPTIONS)(entry).overloads[signature]
        return compiled.fndesc.mangled_name, compiled.library.get_llvm_str()


def _tuple_type(arguments: type) -> Any:
    scalars = {int: types.int64, bool: types.int64, float: types.float64}
    fields = []
    for each in field_types(arguments, TARGET):
        if is_nested(each):
            fields.append(_tuple_type(each))
        else:
            fields.append(scalars.get(each) or types.CPointer(ELEMENT_TYPES[each]))
    return types.BaseTuple.from_types(fields, arguments)


def _unpacker(arguments: type) -> Callable:
    """A primitive that reads the tuple that `Packer` wrote."""
    tuple_type = _tuple_type(arguments)

    @primitive(tuple_type)
    def unpack(emit, packed):
        offsets = itertools.count(step=8)

        def read(field):
            if isinstance(field, types.BaseTuple):
                return emit.context.make_tuple(emit.builder, field, [read(each) for each in field])
            return emit.load(emit.at(packed.ir, next(offsets), emit.context.get_value_type(field)))

        return read(tuple_type)

    return unpack
