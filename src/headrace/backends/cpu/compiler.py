"""Turns the modules of `kernels/` into object files. It runs as a process of its own, with one target."""

import importlib
import os
import sys
from pathlib import Path

import llvmlite.binding as llvm

from headrace.backends.cpu.target import Target, target_machine

TARGET_VARIABLE = "HEADRACE_CPU_COMPILE_TARGET"

# Every kernel is exported with this C signature. Numba's own has two more arguments, for a result and an exception.
_ENTRY_POINT = """
define void @{name}(ptr %arguments, i64 %item, i64 %thread) {{
  %result = alloca ptr
  %exception = alloca ptr
  call i32 @"{function}"(ptr %result, ptr %exception, ptr %arguments, i64 %item, i64 %thread)
  ret void
}}
declare i32 @"{function}"(ptr, ptr, ptr, i64, i64)
"""


def compiler_environment(target: Target) -> dict[str, str]:
    """The environment of a process that compiles for `target`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    return inherited | {
        TARGET_VARIABLE: target.name,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "NUMBA_CPU_NAME": target.isa.cpu or "generic",
        "NUMBA_CPU_FEATURES": target.isa.llvm_features,
        "NUMBA_OPT": "0",  # Numba would optimise each function again for each caller. `optimize` does it once.
    }


def translate(unit: str) -> llvm.ModuleRef:
    """The LLVM IR of one module of `kernels/`. Only its kernels are visible from outside."""
    from headrace.backends.cpu.kernels.language import Kernel

    source = importlib.import_module(f"headrace.backends.cpu.kernels.{unit}")
    kernels = [each for each in vars(source).values() if isinstance(each, Kernel)]
    module = llvm.parse_assembly("")
    for kernel in kernels:
        function, ir = kernel.translate()
        module.link_in(llvm.parse_assembly(_ENTRY_POINT.format(name=kernel.name, function=function)))
        module.link_in(llvm.parse_assembly(ir))
    exported = {kernel.name for kernel in kernels}
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exported:
            value.linkage = "internal"
    return module


def optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels are vectorised and unrolled by hand, so these would only add code.
    options.loop_vectorization = False
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    module.verify()


def main(*outputs: str) -> None:
    """Write each object file. Its stem names the module to compile."""
    machine = target_machine(Target.parse(os.environ[TARGET_VARIABLE]).isa)
    for output in map(Path, outputs):
        module = translate(output.stem)
        optimize(module, machine)
        unfinished = output.with_suffix(f".{os.getpid()}.part")
        with unfinished.open("wb") as file:
            file.write(machine.emit_object(module))
            file.flush()
            os.fsync(file.fileno())  # A file cut short by a power failure would crash every later start.
        unfinished.replace(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
