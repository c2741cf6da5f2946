"""Copies between the host and a device that do not make the host wait for the steps in flight."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def host_buffer(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory that copies to and from the device without a wait. PyTorch reuses it only once those are done."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype)
    with torch.cuda.device(device):
        return torch.empty(shape, dtype=dtype, pin_memory=True)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Start copying a tensor to the device. The caller may change `host` at once."""
    staged = host_buffer(*host.shape, dtype=host.dtype, device=device).copy_(host)
    return staged.to(device, non_blocking=True)


def upload_values(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As `upload`, for a list or an array."""
    return upload(torch.tensor(values, dtype=dtype), device)


def copy_from_host(out: Tensor, host: Tensor) -> None:
    """Fill `out`, wherever it is. For a GPU, PyTorch's threads fill a pinned buffer while the last one is sent."""
    if out.is_cuda:
        host = upload(host, out.device)
    out.copy_(host)


def gpu_index(device: torch.device) -> int | None:
    """The number that transfer libraries know the device by, or None if its memory is the host's."""
    return device.index if device.type == "cuda" else None


def bind_thread(gpu: int | None) -> None:
    """Make this the calling thread's GPU. A new thread would use GPU 0, and take memory there for a context."""
    if gpu is not None:
        torch.cuda.set_device(gpu)


class CopyStream:
    """Makes copies beside the steps, for a thread other than theirs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        """Memory on the device that no queued step still uses, as what the steps' own stream has freed may be."""
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            return torch.empty(shape, dtype=dtype, device=self._device)

    def copy(self, destinations: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
        """Returns when every copy is done."""
        if self._stream is None:
            # Through NumPy, since PyTorch would start a team of threads for each calling thread.
            for destination, source in zip(destinations, sources):
                destination.numpy()[:] = source.numpy()
            return
        with torch.cuda.stream(self._stream):
            for destination, source in zip(destinations, sources):
                destination.copy_(source, non_blocking=True)
            self._stream.record_event().synchronize()
