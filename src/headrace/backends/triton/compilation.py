"""Compiles the kernels of a dry run ahead of their use, in parallel."""

import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime._async_compile import FutureKernel, active_mode

from headrace.backends.base import KernelFailure
from headrace.progress import progress_bar

_MOST_THREADS = 16
_ALLOCATORS = {
    torch.ops.aten.empty,
    torch.ops.aten.empty_like,
    torch.ops.aten.empty_strided,
    torch.ops.aten.new_empty,
}


class _Variant(NamedTuple):
    kernel: Any  # compiled, or a promise of that
    is_on_gpu: bool
    ops: set[str]  # that launch it


class Compilation:
    """Takes launches in place of the device, and compiles each distinct one."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
        self._mode = triton.AsyncCompileMode(self._pool)
        self._variants: dict[Hashable, _Variant] = {}
        self._op: str | None = None
        self._errors: dict[str, Exception] = {}  # by op

    def add(self, key: Hashable, kernel: Any, arguments: dict[str, Any]) -> None:
        """Start compiling a variant, unless one with this key has been added."""
        if key not in self._variants:
            # Triton's own `with` leaves the mode on after an error, and every later launch then fails.
            token = active_mode.set(self._mode)
            try:
                promised = kernel.run(grid=None, warmup=True, **arguments)
            finally:
                active_mode.reset(token)
            is_on_gpu = any(isinstance(each, torch.Tensor) and each.is_cuda for each in arguments.values())
            self._variants[key] = _Variant(promised, is_on_gpu, ops=set())
        self._variants[key].ops.add(self._op or kernel.__name__)

    def run_op(self, launcher: Callable[..., Any], op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call an op's launcher, and hold that op responsible for its kernels."""
        outer_op = self._op
        self._op = op.name
        try:
            return launcher(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            # The run goes on, because other ranks wait for this one in their collectives.
            self._errors.setdefault(op.name, error)
            return op.reference(*args, **kwargs)
        finally:
            self._op = outer_op

    def finish(self, show_progress: bool) -> None:
        """Wait for every variant, and raise `KernelFailure` if any cannot run here."""
        loads = []
        with progress_bar("Compiling", len(self._variants), show_progress) as advance:
            for variant in self._variants.values():
                try:
                    compiled = _wait_for(variant.kernel)
                except Exception as error:
                    self._blame(variant, error)
                else:
                    if variant.is_on_gpu:
                        loads.append((variant, compiled, self._pool.submit(_build_launcher, compiled)))
                advance()
        for variant, compiled, launcher in loads:
            try:
                launcher.result()
                compiled[1, 1, 1]  # Loads it, which fails if it needs more than the card has.
            except Exception as error:
                self._blame(variant, error)
        if self._errors:
            raise KernelFailure(self._errors) from next(iter(self._errors.values()))

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _blame(self, variant: _Variant, error: Exception) -> None:
        for op in variant.ops:
            self._errors.setdefault(op, error)


class ZeroedIndices(TorchDispatchMode):
    """New integer tensors hold zeros. PyTorch ops go on to index by what a dry run's kernels have not written."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in _ALLOCATORS and result.dtype in (torch.int32, torch.int64):
            result.zero_()
        return result


def _wait_for(kernel: Any) -> Any:
    if isinstance(kernel, FutureKernel):
        return kernel.result()
    return kernel


def _build_launcher(compiled: Any) -> None:
    """Put a kernel's C launcher in Triton's cache. Left to their first launches, these are built one at a time."""
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
