"""Primitives for threads: atomic words, waiting, and calling a kernel by its address."""

from llvmlite import ir
from numba import types

from headrace.backends.cpu.kernels.language import I8, I32, I64, TARGET, primitive


@primitive(types.int64)
def acquire(emit, word):
    return emit.load_atomic(word.ir, "acquire", 8)


@primitive(types.void)
def release(emit, word, value):
    emit.store_atomic(emit.cast(value, types.int64), word.ir, "release", 8)


@primitive(types.void)
def atomic_add(emit, word, amount):
    emit.atomic_rmw("add", word.ir, emit.cast(amount, types.int64), "acq_rel")


@primitive(types.boolean)
def compare_and_swap(emit, word, expected, value):
    return emit.extract_value(emit.cmpxchg(word.ir, expected.ir, value.ir, "acq_rel", "acquire"), 1)


@primitive(types.void)
def pause(emit):
    """Tells the core that this is a spin loop."""
    if "avx2" in TARGET.isa.features:
        emit.call_named("llvm.x86.sse2.pause", ir.VoidType())


@primitive(types.void)
def yield_core(emit):
    emit.call_named("sched_yield", I32)


@primitive(types.void)
def read_byte(emit, descriptor, buffer):
    emit.call_named("read", I64, emit.cast(descriptor, types.int32), emit.at(buffer.ir, 0, I8), I64(1))


@primitive(types.void)
def write_byte(emit, descriptor, buffer):
    emit.call_named("write", I64, emit.cast(descriptor, types.int32), emit.at(buffer.ir, 0, I8), I64(1))


@primitive(types.void)
def call_kernel(emit, address, arguments, item, thread):
    signature = ir.FunctionType(ir.VoidType(), [arguments.ir.type, I64, I64])
    emit.call(emit.inttoptr(address.ir, signature.as_pointer()), [arguments.ir, item.ir, thread.ir])
