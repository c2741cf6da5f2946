"""How every kernel is launched: chained to its predecessor on Hopper, and compiled ahead in parallel."""

from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headrace.backends.triton.compilation import Compilation, ZeroedIndices

_compilation: ContextVar[Compilation | None] = ContextVar("compilation", default=None)
_compiled: dict[Hashable, Any] = {}  # every variant that has been launched
_NO_HOOKS = (None, None, None)  # a launch's metadata, and the functions to call with it before and after

# Cards that want the same tiles. "ada" stands for all with about 100 KB of shared memory, such as the A10 and RTX 5090.
Family = Literal["ampere", "ada", "hopper", "blackwell", "other"]
_FAMILIES: dict[int | str, Family] = {
    80: "ampere",
    86: "ada",
    87: "ampere",
    89: "ada",
    90: "hopper",
    100: "blackwell",
    103: "blackwell",
    120: "ada",
    121: "ada",
}


class Hardware(NamedTuple):
    has_pdl: bool  # programmatic dependent launch
    num_sms: int
    shared_memory: int  # bytes for one program
    family: Family = "other"
    has_fp8: bool = True


_assumed: ContextVar[Hardware | None] = ContextVar("assumed", default=None)  # set by `skipping_launches`


def hardware() -> Hardware:
    return _assumed.get() or find_hardware()


@cache
def find_hardware() -> Hardware:
    if triton.knobs.runtime.interpret:
        return Hardware(has_pdl=False, num_sms=8, shared_memory=2**18)
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(driver.get_current_device())
    return Hardware(
        has_pdl=target.backend == "cuda" and target.arch >= 90,
        num_sms=properties["multiprocessor_count"],
        shared_memory=properties["max_shared_mem"],
        family=_FAMILIES.get(target.arch, "other"),
        has_fp8=target.backend != "cuda" or target.arch >= 89,
    )


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    """Run a kernel. Each takes `PDL`, and must call `wait_for_inputs` before it touches anything but weights."""
    if _assumed.get():
        return
    has_pdl = hardware().has_pdl
    arguments["PDL"] = has_pdl
    if has_pdl:
        arguments["launch_pdl"] = True
    else:
        arguments.pop("maxnreg", None)  # Register budgets are chosen for Hopper.
    if not isinstance(kernel, triton.JITFunction):  # It is interpreted.
        kernel.run(grid=grid, warmup=False, **arguments)
        return

    # Triton's binder says what a variant is specialised on. The rest of `kernel.run` is needed only once for each.
    driver = triton.runtime.driver.active
    device = driver.get_current_device()
    bind = kernel.device_caches[device][-1]
    bound, specialization, options = bind(**arguments)
    key = (kernel.fn, device, *specialization, *options.items())

    if compilation := _compilation.get():
        compilation.add(key, kernel, arguments)
    elif compiled := _compiled.get(key):
        x, y, z = (*grid, 1, 1)[:3]
        stream = driver.get_current_stream(device)
        compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, *_NO_HOOKS, *bound.values())
    else:
        _compiled[key] = kernel.run(grid=grid, warmup=False, **arguments)


@contextmanager
def compile_only(show_progress: bool = False) -> Iterator[Compilation]:
    """Within this, launches run nothing. On leaving it, all their kernels are compiled or `KernelFailure` is raised."""
    with closing(Compilation()) as compilation:
        token = _compilation.set(compilation)
        try:
            with ZeroedIndices():
                yield compilation
        finally:
            _compilation.reset(token)
        compilation.finish(show_progress)


@contextmanager
def skipping_launches(card: Hardware) -> Iterator[None]:
    """Within this, tiles are chosen for this card, and launches do nothing. It needs no driver."""
    token = _assumed.set(card)
    try:
        yield
    finally:
        _assumed.reset(token)


def padded(size: int, least: int = 16) -> int:
    """A tile side, which is a power of two, that covers `size`. `tl.dot` needs at least 16."""
    return max(least, 1 << (size - 1).bit_length())


def cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr):
    """With programmatic dependent launch, a kernel starts while the one before it still runs."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
