"""A thread's treatment of denormal floats. On x86, an operation on one can take a hundred times as long."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headrace.backends.cpu.kernels.language import I32, TARGET, primitive

_HAS_MXCSR = "avx2" in TARGET.isa.features
_DENORMALS_ARE_ZERO = 1 << 6
_FLUSH_TO_ZERO = 1 << 15


@primitive(types.int32)
def flush_denormals(emit):
    """From now on, this thread reads and writes them as zeros. Returns the mode that it had."""
    if not _HAS_MXCSR:
        return I32(0)
    word = cgutils.alloca_once(emit.builder, I32)
    emit.call_named("llvm.x86.sse.stmxcsr", ir.VoidType(), word)
    mode = emit.load(word)
    _set_mode(emit, emit.or_(mode, I32(_DENORMALS_ARE_ZERO | _FLUSH_TO_ZERO)))
    return mode


@primitive(types.void)
def restore_denormals(emit, mode):
    if _HAS_MXCSR:
        _set_mode(emit, mode.ir)


def _set_mode(emit, mode):
    emit.call_named("llvm.x86.sse.ldmxcsr", ir.VoidType(), cgutils.alloca_once_value(emit.builder, mode))
