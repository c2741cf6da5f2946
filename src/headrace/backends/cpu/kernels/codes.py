"""Primitives that turn one chunk of bf16 weights into 12 bits, and back."""

from llvmlite import ir
from numba import types

from headrace.backends.cpu.kernels.language import I8, I32, I64, TARGET, Vector, constant, primitive
from headrace.backends.cpu.twelve_bits import CHUNK, CODES, STORED_ORDER

_HALF = len(STORED_ORDER)  # of a chunk
_BYTES = ir.VectorType(I8, _HALF)
_WEIGHTS = ir.VectorType(I8, 2 * _HALF)


@primitive(Vector(types.uint8, _HALF))
def load_table(emit, table):
    """A panel's table, twice over, since x86 looks up each half of a register in its own copy."""
    entries = emit.load(emit.at(table.ir, 0, ir.VectorType(I8, CODES)), align=1)
    return emit.shuffle(entries, entries, range(_HALF))


def _look_up(emit, table, codes):
    if "avx2" in TARGET.isa.features:
        return emit.call_named("llvm.x86.avx2.pshuf.b", _BYTES, table, codes)
    found = _BYTES(None)
    for code in range(CODES):
        entry = emit.shuffle(table, table, [code] * _HALF)
        found = emit.select(emit.icmp_unsigned("==", codes, constant(_BYTES, code)), entry, found)
    return found


@primitive(types.void)
def decode_chunk(emit, weights, chunk, table):
    """Writes 64 weights. An outlier gets a wrong high byte."""
    both = emit.load(emit.at(chunk.ir, CHUNK, _BYTES), align=1)
    halves = (emit.and_(both, constant(_BYTES, 15)), emit.lshr(both, constant(_BYTES, 4)))
    for half, codes in enumerate(halves):
        low = emit.load(emit.at(chunk.ir, half * _HALF, _BYTES), align=1)
        high = _look_up(emit, table.ir, codes)
        joined = emit.shuffle(low, high, [place + byte * _HALF for place in STORED_ORDER for byte in range(2)])
        emit.store(joined, emit.at(weights.ir, 2 * half * _HALF, _WEIGHTS), align=2)


@primitive(types.int64)
def encode_chunk(emit, chunk, weights, table):
    """Returns a bit for each of the 64 weights, which is set if it is an outlier."""
    both = _BYTES(None)
    missed = I64(0)
    for half in range(2):
        joined = emit.load(emit.at(weights.ir, 2 * half * _HALF, _WEIGHTS), align=2)
        low = emit.shuffle(joined, joined, [2 * place for place in STORED_ORDER])
        high = emit.shuffle(joined, joined, [2 * place + 1 for place in STORED_ORDER])
        emit.store(low, emit.at(chunk.ir, half * _HALF, _BYTES), align=1)

        codes = _BYTES(None)
        for code in range(1, CODES):
            matches = emit.icmp_unsigned("==", high, emit.shuffle(table.ir, table.ir, [code] * _HALF))
            codes = emit.select(matches, constant(_BYTES, code), codes)
        both = emit.or_(both, emit.shl(codes, constant(_BYTES, 4 * half)))

        differs = emit.icmp_unsigned("!=", _look_up(emit, table.ir, codes), high)
        bits = emit.bitcast(emit.shuffle(differs, differs, STORED_ORDER), I32)
        missed = emit.or_(missed, emit.shl(emit.zext(bits, I64), I64(half * _HALF)))
    emit.store(both, emit.at(chunk.ir, CHUNK, _BYTES), align=1)
    return missed
