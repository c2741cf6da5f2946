"""The compiled kernels of one target: built once, kept on disk, and loaded without importing Numba."""

import fcntl
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

import llvmlite.binding as llvm

from headrace.backends.cpu import compiler
from headrace.backends.cpu.target import Target, target_machine
from headrace.progress import progress_bar
from headrace.user_cache import user_cache

CACHE_VARIABLE = "HEADRACE_KERNEL_CACHE"
# The modules of `kernels/` that hold kernels, slowest first.
UNITS = ("attention", "projection", "sampling", "indexer", "cache_writes", "experts", "twelve_bits", "step", "team")
# These are compiled only for a model that needs them.
QUANTIZED_UNITS = ("quantized", "rounding")
DELTA_NET_UNITS = ("delta_net",)
_MAX_COMPILERS = 4
_PROGRESS_SECONDS = 0.2


class Library:
    """Machine code in this process."""

    def __init__(self, target: Target, object_files: list[bytes]) -> None:
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target.isa))
        for data in object_files:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(data))
        self._engine.finalize_object()

    def address(self, kernel: str) -> int:
        """0 if this library lacks the kernel."""
        return self._engine.get_function_address(kernel)


class PendingLibrary:
    """A library that is found or compiled in the background, while the weights load."""

    def __init__(self, target: Target, processors: int, units: Sequence[str] = UNITS) -> None:
        self._units = units
        self._target = target
        self._compilers = min(processors, _MAX_COMPILERS)
        self._folder = _cache_folder() / f"{target.name}-{source_digest()}"
        self._object_files: Future[list[bytes]] = Future()
        self._library: Library | None = None
        if self._missing():
            threading.Thread(target=self._build, name="headrace-compiler", daemon=True).start()
        else:
            self._object_files.set_result(self._read())

    def wait(self, show_progress: bool = False) -> Library:
        if self._library is None:
            if show_progress and not self._object_files.done():
                self._show_progress()
            self._library = Library(self._target, self._object_files.result())
        return self._library

    def _show_progress(self) -> None:
        shown = 0
        with progress_bar("Compiling CPU kernels, once", len(self._units)) as advance:
            while wait([self._object_files], _PROGRESS_SECONDS).not_done:
                while shown < len(self._units) - len(self._missing()):
                    advance()
                    shown += 1

    def _build(self) -> None:
        try:
            if _make_writable_folder(self._folder):
                object_files = self._compile()
            else:  # A container's file system is often read-only.
                with tempfile.TemporaryDirectory() as temporary:
                    self._folder = Path(temporary)
                    object_files = self._compile()
            self._object_files.set_result(object_files)
        except Exception as error:
            self._object_files.set_exception(error)

    def _compile(self) -> list[bytes]:
        with (self._folder / "lock").open("a") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # One rank compiles, and the others find its files.
            missing = self._missing()
            count = min(self._compilers, len(missing))
            processes = [self._start_compiler(missing[index::count]) for index in range(count)]
            outputs = [process.communicate()[0] for process in processes]
        for process, output in zip(processes, outputs):
            if process.returncode:
                raise RuntimeError(f"compiling the CPU kernels for {self._target.name} failed:\n{output}")
        return self._read()

    def _start_compiler(self, outputs: list[Path]) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", compiler.__name__, *outputs],
            env=compiler.compiler_environment(self._target),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _paths(self) -> list[Path]:
        return [self._folder / f"{unit}.o" for unit in self._units]

    def _missing(self) -> list[Path]:
        return [path for path in self._paths() if not os.path.exists(path)]

    def _read(self) -> list[bytes]:
        return [path.read_bytes() for path in self._paths()]


def _cache_folder() -> Path:
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache("kernels")).absolute()


def _make_writable_folder(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


@cache
def source_digest() -> str:
    """Changes with anything that the machine code depends on."""
    package = Path(__file__).parent
    headrace = package.parents[1]
    constants = [headrace / "messages.py", *sorted((headrace / "ops").glob("*.py"))]
    digest = sha256(f"{llvm.get_process_triple()} {version('numba')} {version('llvmlite')}".encode())
    for path in (*sorted(package.rglob("*.py")), *constants):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
