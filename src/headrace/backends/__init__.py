"""A back end owns all that depends on a device: kernels, weight layout, memory and graphs."""

import torch

from headrace import device as devices
from headrace.backends.base import Backend, Graphs, GraphSizes


def create_backend(place: devices.Place, dtype: torch.dtype, kernels: str = "auto") -> Backend:
    """`kernels` is the engine's option of that name. Each back end is imported only if it is chosen."""
    if kernels == "auto" and devices.runs_kernels(place.device):
        from headrace.backends.triton.backend import TritonBackend

        return TritonBackend(place, dtype)
    return Backend(place, dtype)


__all__ = ["Backend", "GraphSizes", "Graphs", "create_backend"]
