"""Runs a launch's programs in shuffled order, as if chained on Hopper, and shows each access to the checks."""

import itertools
import random
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from headrace.backends.triton import launch as launch_module
from support.interpreter.memory import KernelFault, Memory
from support.interpreter.races import AccessLog

_MAX_GRID = (2**31 - 1, 65_535, 65_535)
_ACQUIRING = (ir.MEM_SEMANTIC.ACQUIRE, ir.MEM_SEMANTIC.ACQUIRE_RELEASE)
_RELEASING = (ir.MEM_SEMANTIC.RELEASE, ir.MEM_SEMANTIC.ACQUIRE_RELEASE)


class Launcher:
    """Takes the place of the interpreter's loop over a grid. The tensors are on the host, so none is copied."""

    def __init__(self):
        self._shuffler = random.Random(0)
        self._memory = None
        self._log = None
        self._has_waited = False

    def run(self, kernel, *args, grid, warmup, **kwargs):
        if warmup:
            return
        grid = (*grid, 1, 1)[:3]
        if any(size > most for size, most in zip(grid, _MAX_GRID)):
            raise KernelFault(f"the grid {grid} is too large")
        arguments = dict(zip(kernel.arg_names, args))
        arguments |= {name: value for name, value in kwargs.items() if name in kernel.arg_names}
        is_chained = "PDL" in arguments
        if is_chained:
            arguments["PDL"] = True
        self._memory = Memory(kernel.__name__, arguments)
        self._log = AccessLog()

        function = kernel.rewrite()
        constants = interpreter.GridExecutor(function, kernel.arg_names, grid).constexprs
        for name in arguments.keys() - constants:
            arguments[name] = interpreter._implicit_cvt(arguments[name])
        programs = list(itertools.product(*map(range, grid)))
        self._shuffler.shuffle(programs)
        interpreter.interpreter_builder.set_grid_dim(*grid)
        for program in programs:
            interpreter.interpreter_builder.set_grid_idx(*program)
            self._log.start_program()
            self._has_waited = not is_chained
            function(**arguments)
            if not self._has_waited:  # The next kernel would take this one's end for the end of all before it.
                raise KernelFault(f"program {program} of {kernel.__name__} ends before the wait")
        self._log.check()

    def wait(self):
        self._has_waited = True

    def barrier(self):
        self._log.barrier()

    def access(self, kind, pointers, mask=None):
        addresses = pointers.data.ravel()
        if mask is not None:
            addresses = addresses[np.broadcast_to(mask.data, pointers.data.shape).ravel()]
        if len(addresses):
            itemsize = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            storage = self._memory.check(kind, addresses, itemsize=itemsize, has_waited=self._has_waited)
            self._log.record(kind, addresses, storage)

    def inline_asm(self, assembly, constraints, operands, *_):
        """A prefetch is checked as a load of one byte. No other assembly can run here."""
        assert assembly.startswith("prefetch."), f"the interpreter cannot run {assembly}"
        addresses = operands[0].data
        self.access("load", TensorHandle(addresses.view(np.uint64), tl.pointer_type(tl.uint8)))
        return SimpleNamespace(get_result=lambda _: TensorHandle(np.zeros(addresses.shape, np.int32), tl.int32))

    def atomic(self, pointers, mask, semantic, scope):
        self.access("atomic", pointers, mask)
        is_made = mask is None or mask.data.all()
        if pointers.data.size == 1 and is_made and scope != ir.MEM_SYNC_SCOPE.CTA:
            if semantic in _ACQUIRING:
                self._log.acquire(pointers.data.item())
            if semantic in _RELEASING:
                self._log.release(pointers.data.item())


def _watch_accesses(patch, launcher):
    def before(name, watch):
        original = getattr(InterpreterBuilder, name)

        def watched(builder, *args, **kwargs):
            watch(*args, **kwargs)
            return original(builder, *args, **kwargs)

        patch.setattr(InterpreterBuilder, name, watched)

    before("create_masked_load", lambda at, mask, *_, **__: launcher.access("load", at, mask))
    before("create_masked_store", lambda at, values, mask, *_: launcher.access("store", at, mask))
    before("create_atomic_rmw", lambda op, at, values, mask, *order: launcher.atomic(at, mask, *order))
    before("create_atomic_cas", lambda at, old, new, *order: launcher.atomic(at, None, *order))
    before("create_barrier", launcher.barrier)
    patch.setattr(InterpreterBuilder, "create_inline_asm", launcher.inline_asm)


@contextmanager
def checked(patch):
    launcher = Launcher()
    patch.setattr(InterpretedFunction, "run", lambda kernel, *args, **kwargs: launcher.run(kernel, *args, **kwargs))
    patch.setattr(launch_module, "gdc_wait", launcher.wait)
    patch.setattr(launch_module, "gdc_launch_dependents", lambda: None)
    _watch_accesses(patch, launcher)
    # Triton patches the modules that a function can see, and `tl.sum` sees `tl.core`.
    scopes = [interpreter._patch_lang(checked.__wrapped__), interpreter._patch_lang(tl.sum.fn)]
    try:
        yield
    finally:
        for scope in reversed(scopes):
            scope.restore()
