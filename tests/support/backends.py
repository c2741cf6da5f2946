"""Every back end's kernels behind one interface, so that one suite holds them all to the references."""

import ctypes
import fcntl
import mmap
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from support.steps import DEVICE, DTYPES

POISON = 0xFF  # NaN in every float type, and -1 in every integer
LARGEST_GUARDED = 64 * 2**20


class Kernels(NamedTuple):
    table: dict
    dtype: torch.dtype
    pack: Callable  # as `Backend.pack_weight`
    interpreted: bool  # and so too slow for real sizes

    def __getattr__(self, op):
        return self.table[op]


def triton_kernels(dtype):
    from headrace.backends.triton.backend import KERNELS

    return Kernels(KERNELS, dtype, lambda weight, gated=False: weight, interpreted=DEVICE.type == "cpu")


def cpu_kernels(name, threads=2):
    from headrace.backends.cpu.backend import kernel_table, pack
    from headrace.backends.cpu.memory import Arena

    launcher = guarded_launcher(name, threads)

    def pack_weight(weight, gated=False):
        return pack(launcher, weight, Arena(), gated=gated)

    return Kernels(kernel_table(launcher), launcher.target.dtype, pack_weight, interpreted=False)


def cpu_targets():
    """This machine's instruction set in each dtype, and every other one in bf16. The rest differ only by constants."""
    from headrace.backends.cpu.target import ISAS, pick_isa

    own = pick_isa().name
    names = [f"{own}-{dtype}" for dtype in ("bfloat16", "float32", "float16")]
    return names + [f"{isa}-bfloat16" for isa in ISAS if isa != own]


def every_backend(triton_dtypes=DTYPES):
    """Parameters for a fixture: each is a function that gives a `Kernels`."""
    slow = pytest.mark.slow
    params = []
    for dtype in triton_dtypes:
        name = f"triton-{str(dtype).removeprefix('torch.')}" if dtype else "triton"
        params.append(pytest.param(lambda dtype=dtype: triton_kernels(dtype), id=name, marks=slow))
    if DEVICE.type == "cpu":
        for index, name in enumerate(cpu_targets()):
            params.append(pytest.param(lambda name=name: cpu_kernels(name), id=name, marks=[slow] * (index > 1)))
    return params


@cache
def foreign_build(name):
    """The folder that `foreign_kernels.py` fills for a target. It is kept beside the ordinary kernels."""
    from headrace.backends.cpu import compiler, library
    from headrace.backends.cpu.target import Target

    folder = Path(os.environ[library.CACHE_VARIABLE], f"foreign-{name}-{library.source_digest()}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            target = Target.parse(name)
            units = library.UNITS + library.DELTA_NET_UNITS + library.QUANTIZED_UNITS * target.multiplies_integers
            command = [sys.executable, "-m", "support.foreign_kernels", folder]
            # Two at once, since the suite's other worker is probably waiting for the lock.
            environment = compiler.compiler_environment(target)
            compilers = [subprocess.Popen([*command, *units[half::2]], env=environment) for half in range(2)]
            assert [process.wait() for process in compilers] == [0, 0]
            (folder / "done").touch()
    return folder


@cache
def guarded_launcher(name, threads):
    from headrace.backends.cpu.launcher import Launcher
    from headrace.backends.cpu.library import Library, PendingLibrary
    from headrace.backends.cpu.target import Target, pick_isa

    class GuardedLauncher(Launcher):
        """Runs each kernel on copies of its tensors that end at a guard page. New buffers are poisoned."""

        def empty(self, *shape, dtype=None):
            buffer = torch.empty(shape, dtype=dtype or self.target.dtype)
            buffer.untyped_storage().fill_(POISON)
            return buffer

        def launch(self, arguments, items=1, *, times=None):
            copies = {}
            super().launch(guard(arguments, copies), items, times=times)
            for copy in copies.values():
                copy.write_back()

    target = Target.parse(name)
    if target.isa is pick_isa():
        return GuardedLauncher(target, PendingLibrary(target, processors=2), threads)
    object_files = [path.read_bytes() for path in foreign_build(name).glob("*.o")]
    library = Library(Target(pick_isa(), target.dtype), object_files)
    launcher = GuardedLauncher(target, SimpleNamespace(wait=lambda **_: library), threads)
    launcher.require = lambda units: None  # That library has them all.
    return launcher


def guard(argument, copies):
    if isinstance(argument, tuple):
        return type(argument)(*(guard(each, copies) for each in argument))
    if not isinstance(argument, torch.Tensor) or not 0 < argument.untyped_storage().nbytes() <= LARGEST_GUARDED:
        return argument
    storage = argument.untyped_storage()
    if storage.data_ptr() not in copies:
        copies[storage.data_ptr()] = GuardedCopy(storage)
    elements = copies[storage.data_ptr()].bytes.view(argument.dtype)
    return elements.as_strided(argument.shape, argument.stride(), argument.storage_offset())


class GuardedCopy:
    """[a guard page | poison | the bytes | a guard page]. Touching a guard page kills the test's process."""

    def __init__(self, storage):
        self._original = torch.empty(0, dtype=torch.uint8).set_(storage)
        size = storage.nbytes()
        open_bytes = (size // mmap.PAGESIZE + 2) * mmap.PAGESIZE
        memory = mmap.mmap(-1, open_bytes + 2 * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        before = open_bytes - size
        self._poison = torch.frombuffer(memory, dtype=torch.uint8, offset=mmap.PAGESIZE, count=before).fill_(POISON)
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8, offset=mmap.PAGESIZE + before, count=size)
        self.bytes.copy_(self._original)
        for page in (self._poison.data_ptr() - mmap.PAGESIZE, self.bytes.data_ptr() + size):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0

    def write_back(self):
        assert self._poison.min() == POISON, "a kernel wrote before the start of a buffer"
        self._original.copy_(self.bytes)
