"""Compiles the CPU kernels for an instruction set that this machine may lack. It runs as the compiler's process.

For each module it writes the real assembly, and an object file of the same IR for this machine. In that, the three
AVX-512 instructions that kernels name are spelled out as Intel's manual defines them, so all else is tested anywhere.
"""

import os
import re
import sys
from pathlib import Path

import llvmlite.binding as llvm

from headrace.backends.cpu import compiler
from headrace.backends.cpu.target import PLAIN, Target, host_isas, target_machine

SPELLED_INSTRUCTIONS = """
define <16 x float> @spelled.dpbf16ps.512(<16 x float> %sums, <32 x bfloat> %left, <32 x bfloat> %right) {
  %a = bitcast <32 x bfloat> %left to <16 x i32>
  %b = bitcast <32 x bfloat> %right to <16 x i32>
  %a.odd = and <16 x i32> %a, splat (i32 -65536)
  %b.odd = and <16 x i32> %b, splat (i32 -65536)
  %a.even = shl <16 x i32> %a, splat (i32 16)
  %b.even = shl <16 x i32> %b, splat (i32 16)
  %a1 = bitcast <16 x i32> %a.odd to <16 x float>
  %b1 = bitcast <16 x i32> %b.odd to <16 x float>
  %a0 = bitcast <16 x i32> %a.even to <16 x float>
  %b0 = bitcast <16 x i32> %b.even to <16 x float>
  %half = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %a1, <16 x float> %b1, <16 x float> %sums)
  %both = call <16 x float> @llvm.fmuladd.v16f32(<16 x float> %a0, <16 x float> %b0, <16 x float> %half)
  ret <16 x float> %both
}

define <16 x bfloat> @spelled.cvtneps2bf16.512(<16 x float> %values) {
  %bits = bitcast <16 x float> %values to <16 x i32>
  %upper = lshr <16 x i32> %bits, splat (i32 16)
  %odd = and <16 x i32> %upper, splat (i32 1)
  %bias = add <16 x i32> %odd, splat (i32 32767)
  %biased = add <16 x i32> %bits, %bias
  %rounded = lshr <16 x i32> %biased, splat (i32 16)
  %quiet = or <16 x i32> %upper, splat (i32 64)
  %is_nan = fcmp uno <16 x float> %values, %values
  %chosen = select <16 x i1> %is_nan, <16 x i32> %quiet, <16 x i32> %rounded
  %narrow = trunc <16 x i32> %chosen to <16 x i16>
  %result = bitcast <16 x i16> %narrow to <16 x bfloat>
  ret <16 x bfloat> %result
}

define <16 x i32> @spelled.vpdpbusd.512(<16 x i32> %sums, <64 x i8> %unsigned, <64 x i8> %signed) {
  %a = zext <64 x i8> %unsigned to <64 x i32>
  %b = sext <64 x i8> %signed to <64 x i32>
  %products = mul <64 x i32> %a, %b
  %even = shufflevector <64 x i32> %products, <64 x i32> poison, EVERY_OTHER(32, 0)
  %odd = shufflevector <64 x i32> %products, <64 x i32> poison, EVERY_OTHER(32, 1)
  %pairs = add <32 x i32> %even, %odd
  %first = shufflevector <32 x i32> %pairs, <32 x i32> poison, EVERY_OTHER(16, 0)
  %second = shufflevector <32 x i32> %pairs, <32 x i32> poison, EVERY_OTHER(16, 1)
  %fours = add <16 x i32> %first, %second
  %result = add <16 x i32> %sums, %fours
  ret <16 x i32> %result
}
"""


def spelled_instructions():
    def every_other(match):
        lanes, start = map(int, match.groups())
        return f"<{lanes} x i32> <{', '.join(f'i32 {2 * lane + start}' for lane in range(lanes))}>"

    return re.sub(r"EVERY_OTHER\((\d+), (\d)\)", every_other, SPELLED_INSTRUCTIONS)


def main(folder, *units):
    isa = Target.parse(os.environ[compiler.TARGET_VARIABLE]).isa
    foreign = target_machine(isa, "aarch64-unknown-linux-gnu" if isa is PLAIN else "x86_64-unknown-linux-gnu")
    host = target_machine(isa if isa in host_isas() else host_isas()[0])
    for unit in units:
        module = compiler.translate(unit)
        ir = str(module)
        compiler.optimize(module, foreign)
        Path(folder, f"{unit}.s").write_text(foreign.emit_assembly(module))
        if isa in host_isas():
            module = llvm.parse_assembly(ir)
        else:
            module = llvm.parse_assembly(re.sub(r"@llvm\.x86\.avx512(bf16)?\.", "@spelled.", ir))
            module.link_in(llvm.parse_assembly(spelled_instructions()))
            for function in module.functions:
                if function.name.startswith("spelled."):
                    function.linkage = "internal"
        compiler.optimize(module, host)
        Path(folder, f"{unit}.o").write_bytes(host.emit_object(module))


if __name__ == "__main__":
    main(*sys.argv[1:])
