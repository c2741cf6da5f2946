"""Refuses a GPU or a host that cannot run a model, and says what to do about it."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from headrace.backends.platform import FP8_CAPABILITY
from headrace.errors import UserError

_AMPERE = (8, 0)  # the first compute capability with bfloat16, and the oldest that Triton supports
_WITHOUT_TRITON = "or set kernels=torch, which is much slower"


def check_fitness(device: torch.device, *, dtype: torch.dtype, kernels: str, fp8_cache: bool) -> None:
    """Raise a UserError for all that can be known before the weights load. `kernels` is the engine's option."""
    if device.type != "cuda":
        return
    capability = torch.cuda.get_device_capability(device)
    card = f"the {torch.cuda.get_device_name(device)} has compute capability {capability[0]}.{capability[1]}"
    uses_triton = kernels == "auto" and importlib.util.find_spec("triton") is not None
    if capability < _AMPERE and (uses_triton or dtype == torch.bfloat16):
        raise UserError(
            f"{card}, and Triton's kernels and bfloat16 need 8.0; use a newer GPU, {_WITHOUT_TRITON}, "
            "together with dtype=float16"
        )
    if uses_triton and fp8_cache and capability < FP8_CAPABILITY:
        raise UserError(f"{card}, and an FP8 cache needs 8.9; set kv_cache_dtype=auto")
    _check_pytorch(device, card)
    if uses_triton:
        _check_build_tools()
        _check_triton_driver()


@contextmanager
def refusing_what_does_not_fit(is_loaded: bool = False) -> Iterator[None]:
    """Within this, running out of GPU memory means that the model, or else its steps, are too large for the card."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if is_loaded:
            raise UserError(
                "the weights leave too little GPU memory for the steps and the cache; lower max_num_batched_tokens, "
                "max_num_seqs or any num_gpu_blocks_override, or spread the model with tensor_parallel_size. "
                f"PyTorch says: {error}"
            ) from None
        raise UserError(
            "the model does not fit in the GPU's free memory; stop other programs that use it, spread the model "
            f"with tensor_parallel_size, or use quantized weights. PyTorch says: {error}"
        ) from None


def _check_pytorch(device: torch.device, card: str) -> None:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"PyTorch {torch.__version__} cannot run on {device} ({cause}). Check with nvidia-smi that the GPU is "
            f"free, and install a build of PyTorch that suits its driver and this card: {card}"
        ) from error


def _check_build_tools() -> None:
    """Triton compiles its launchers as Python extensions, and looks for the tools in this way."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise UserError(
            f"Triton needs a C compiler, and {' or '.join(compilers)} was not found; install one "
            f"(on Debian, `apt install gcc`), name one in CC, {_WITHOUT_TRITON}"
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.exists():
        raise UserError(
            f"Triton needs {header}; install Python's headers (on Debian, `apt install python3-dev`), {_WITHOUT_TRITON}"
        )


def _check_triton_driver() -> None:
    import triton

    try:
        triton.runtime.driver.active.get_current_target()
    except (AssertionError, ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        raise UserError(
            f"Triton could not set up its driver: {error}\nIt needs libcuda.so.1, whose folder TRITON_LIBCUDA_PATH "
            f"can name, and a TRITON_CACHE_DIR that it can write to and load from. Supply those, {_WITHOUT_TRITON}"
        ) from error
