"""A back end owns all that depends on a device: kernels, weight layout, memory and graphs."""

import importlib.util
import os

import torch

from headrace.backends.base import Backend, Graphs, GraphSizes
from headrace.backends.platform import Place, Work, place_rank, platform_of


def create_backend(place: Place, dtype: torch.dtype, kernels: str = "auto") -> Backend:
    """`kernels` is the engine's option of that name. Each back end is imported only if it is chosen."""
    if kernels == "auto" and _runs_triton(place.device):
        from headrace.backends.triton.backend import TritonBackend

        return TritonBackend(place, dtype)
    if kernels == "auto" and place.device.type == "cpu":
        from headrace.backends.cpu.backend import CpuBackend
        from headrace.backends.cpu.target import Target, pick_isa

        target = Target(pick_isa(), dtype)
        if target.compiles:
            return CpuBackend(place, target)
    return Backend(place, dtype)


def _runs_triton(device: torch.device) -> bool:
    """On a CPU, Triton runs only under its own switch for its interpreter."""
    if device.type == "cpu":
        return os.environ.get("TRITON_INTERPRET") == "1"
    return importlib.util.find_spec("triton") is not None


__all__ = ["Backend", "GraphSizes", "Graphs", "Place", "Work", "create_backend", "place_rank", "platform_of"]
