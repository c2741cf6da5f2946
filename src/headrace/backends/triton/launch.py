"""How every kernel is launched: chained to its predecessor on Hopper, and compiled ahead in parallel."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_compile_only = ContextVar("compile_only", default=False)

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


@cache
def hardware() -> Hardware:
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
    )


def launch(kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
    """Run a kernel. Each takes `PDL`, and must call `wait_for_inputs` before it touches anything but weights."""
    has_pdl = hardware().has_pdl
    if has_pdl:
        arguments["launch_pdl"] = True
    else:
        arguments.pop("maxnreg", None)  # Register budgets are chosen for Hopper.
    if _compile_only.get():  # PyTorch ops may go on to index by what this kernel has not written.
        for argument in arguments.values():
            if isinstance(argument, torch.Tensor) and argument.dtype == torch.int32:
                argument.zero_()
    kernel.run(grid=grid, warmup=_compile_only.get(), PDL=has_pdl, **arguments)


@contextmanager
def compile_only() -> Iterator[None]:
    """Within this, launches run nothing; on leaving it, all their kernels are compiled."""
    token = _compile_only.set(True)
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _compile_only.reset(token)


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
