"""Every call that depends on the kind of device."""

import importlib.util
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import psutil
import torch
from torch import Tensor

from headrace.errors import UserError

Key = TypeVar("Key")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


class Place(NamedTuple):
    device: torch.device
    sharers: int  # ranks on this same device


def place_rank(name: str, local_rank: int, local_ranks: int) -> Place:
    """`cuda` gives each of a machine's ranks a GPU; `cuda:N` puts them all on that one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name in ("cpu", "meta"):  # On "meta", tensors have shapes but no data: enough to compile the kernels.
        return Place(torch.device(name), local_ranks)
    if kind != "cuda" or not (index or "0").isdecimal():
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if (needed := int(index) + 1 if index else local_ranks) > torch.cuda.device_count():
        raise UserError(f"device={name} needs {needed} GPUs here, and PyTorch sees {torch.cuda.device_count()}")
    if index:
        return Place(torch.device(name), local_ranks)
    return Place(torch.device("cuda", local_rank if local_ranks > 1 else torch.cuda.current_device()), 1)


def pick_dtype(name: str, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, _DTYPE_ALIASES.get(name, name))
    if stored in (torch.bfloat16, torch.float16):
        return stored
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def runs_kernels(device: torch.device) -> bool:
    """On a CPU they run only under Triton's own switch for its interpreter."""
    if device.type == "cpu":
        return os.environ.get("TRITON_INTERPRET") == "1"
    return importlib.util.find_spec("triton") is not None


def selected(device: torch.device) -> torch.cuda.device:
    """A context in which kernels launch on this device."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def host_buffer(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Memory that copies to and from the device without a wait. PyTorch reuses it only once those are done."""
    if device.type != "cuda":
        return torch.empty(shape, dtype=dtype)
    with selected(device):
        return torch.empty(shape, dtype=dtype, pin_memory=True)


def upload(host: Tensor, device: torch.device) -> Tensor:
    return host_buffer(*host.shape, dtype=host.dtype, device=device).copy_(host).to(device, non_blocking=True)


def copier(device: torch.device) -> Callable[[Iterable[tuple[Tensor, Tensor]]], None]:
    """A function that makes (destination, source) copies beside the steps, and returns when they are done."""
    stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
        if stream is None:  # PyTorch would start a team of threads for each caller's.
            for destination, source in pairs:
                destination.numpy()[:] = source.numpy()
            return
        with torch.cuda.stream(stream):
            for destination, source in pairs:
                destination.copy_(source, non_blocking=True)
            stream.record_event().synchronize()

    return copy


def enter_group(place: Place) -> str:
    """Make this the process's device. Returns the torch.distributed backend that suits it."""
    if place.device.type != "cuda":
        return "gloo"
    torch.cuda.set_device(place.device)
    return "nccl" if place.sharers == 1 else "gloo"


def download(tensors: Iterable[Tensor], device: torch.device) -> Callable[[], list[list]]:
    """Start copying to the host. The function returned waits for the copies: the only wait in a step."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    done = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait() -> list[list]:
        if done is not None:
            done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait


def capture_graphs(work: dict[Key, Callable[[], object]]) -> dict[Key, Callable[[], object]]:
    """Each function as a graph's replay. They share one memory pool, so results must go to buffers outside it."""
    stream, pool, replays = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), {}
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for run in work.values():
            run()  # Loading a kernel and setting up cuBLAS cannot be captured.
        release_memory()
        for key, run in work.items():
            # `torch.cuda.graph` would also empty the allocator's cache, every time.
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            run()
            graph.capture_end()
            replays[key] = graph.replay
    torch.cuda.synchronize()
    return replays  # type: ignore[return-value]


def peak_bytes(run: Callable[[], object]) -> int:
    """The most GPU memory that `run` takes beyond what is held already."""
    release_memory()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    run()
    return torch.cuda.max_memory_reserved() - before


def spare_gpu_bytes(utilization: float) -> int:
    """What this process may still take: within its share of the card, and within what is really free."""
    release_memory()
    free, total = torch.cuda.mem_get_info()
    return min(free, int(total * utilization) - torch.cuda.memory_reserved())


def host_bytes() -> int:
    return psutil.virtual_memory().total


def release_memory() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
