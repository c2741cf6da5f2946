"""What kernels are compiled for: an instruction set and a dtype. All sizes are run-time arguments."""

import os
from typing import NamedTuple

import llvmlite.binding as llvm
import torch

from headrace.errors import UserError

ISA_VARIABLE = "HEADRACE_CPU_ISA"
LANES = 16  # fp32 values in a kernel's vector. LLVM splits it into as many registers as it takes.
STRIPS = 4  # in a panel, each a vector wide
PANEL = STRIPS * LANES  # rows of a weight matrix that are multiplied together
MAX_DEPTH = 256  # input columns in one product, so that that much of a panel stays in the nearest caches
DEPTH_MULTIPLE = 8  # A weight's columns are padded to this, which is how many are transposed at once.
LEFT_STRIDE = MAX_DEPTH + LANES  # between rows of a product's left side. A power of two would crowd a few cache sets.


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Isa(NamedTuple):
    """An instruction set. Its code is the same on every machine, so results are too."""

    name: str
    cpu: str  # LLVM's name for the baseline
    features: tuple[str, ...]  # that a machine needs, as LLVM names them
    register_lanes: int  # fp32 values in a register
    registers: int

    @property
    def llvm_features(self) -> str:
        return ",".join(f"+{feature}" for feature in self.features)


_V3 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
AVX512_BF16 = Isa("avx512_bf16", "x86-64-v4", (*_V4, "avx512bf16", "avx512vnni"), register_lanes=16, registers=32)
AVX512 = Isa("avx512", "x86-64-v4", _V4, register_lanes=16, registers=32)
AVX2 = Isa("avx2", "x86-64-v3", _V3, register_lanes=8, registers=16)
PLAIN = Isa("plain", "", (), register_lanes=4, registers=16)  # Arm, and older x86
ISAS = {isa.name: isa for isa in (AVX512_BF16, AVX512, AVX2, PLAIN)}  # fastest first


class Target(NamedTuple):
    isa: Isa
    dtype: torch.dtype  # of weights, activations and the cache

    @classmethod
    def parse(cls, name: str) -> "Target":
        isa, dtype = name.split("-")
        return cls(ISAS[isa], getattr(torch, dtype))

    @property
    def name(self) -> str:
        return f"{self.isa.name}-{str(self.dtype).removeprefix('torch.')}"

    @property
    def multiplies_bf16(self) -> bool:
        """Whether products are made of bf16 pairs. Otherwise both sides are widened to fp32."""
        return self.dtype is torch.bfloat16 and "avx512bf16" in self.isa.features

    @property
    def reads_twelve_bits(self) -> bool:
        """Whether weights are bf16, and one instruction looks up 32 of their codes."""
        return self.dtype is torch.bfloat16 and "avx2" in self.isa.features

    @property
    def multiplies_integers(self) -> bool:
        """Whether quantized weights have kernels. Those round their inputs, which an fp32 model does not want."""
        return self.dtype is not torch.float32 and "avx2" in self.isa.features

    @property
    def operand_dtype(self) -> torch.dtype:
        """The type of a matrix product's left side."""
        return torch.bfloat16 if self.multiplies_bf16 else torch.float32

    @property
    def compiles(self) -> bool:
        """Whether kernels exist for this. An x86 CPU from before AVX2 has no instruction to convert fp16."""
        is_x86 = llvm.get_process_triple().startswith("x86")
        return not (self.dtype is torch.float16 and self.isa is PLAIN and is_x86)


def host_isas() -> list[Isa]:
    """The instruction sets that this machine runs, fastest first."""
    if not llvm.get_process_triple().startswith("x86_64"):
        return [PLAIN]
    present = llvm.get_host_cpu_features()
    return [isa for isa in ISAS.values() if all(present.get(feature) for feature in isa.features)]


def pick_isa() -> Isa:
    """The fastest instruction set here, unless the environment names another."""
    available = {isa.name: isa for isa in host_isas()}
    name = os.environ.get(ISA_VARIABLE) or next(iter(available))
    if name not in available:
        raise UserError(f"{ISA_VARIABLE} is {name!r}, and this machine runs only {', '.join(available)}")
    return available[name]


def target_machine(isa: Isa, triple: str | None = None) -> llvm.TargetMachine:
    """LLVM's code generator for an instruction set, on this kind of machine unless `triple` names another."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return target.create_target_machine(cpu=isa.cpu, features=isa.llvm_features, opt=3, jit=True)
