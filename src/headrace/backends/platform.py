"""What depends on the kind of device, whichever kernels run on it: memory, downloads and defaults."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import psutil
import torch
from torch import Tensor

from headrace.backends import cgroups
from headrace.backends.host_memory import HostMemory, discard_pages
from headrace.backends.regions import Driver, Regions
from headrace.errors import UserError

GIB = 2**30
FP8_CAPABILITY = (8, 9)  # the first compute capability with FP8; AMD's data-center GPUs report higher ones
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_CPU_CACHE_BYTES = GIB
_LEAST_CPU_CACHE_BYTES = GIB // 16
_MOST_CPU_PAGES = 2**20  # The scheduler keeps a record of each.
_GPU_MARGIN_BYTES = GIB // 2  # for fragmentation, and the driver's copies of kernels and graphs
_FRAGMENT_BYTES = GIB // 16  # of that margin, what is still wanted once the graphs exist

Work = Callable[[], object]


class Place(NamedTuple):
    """Where a rank runs."""

    device: torch.device
    sharers: int = 1  # ranks on this same device
    local_ranks: int = 1  # ranks that Headrace started on this machine


def place_rank(name: str, local_rank: int = 0, local_ranks: int = 1) -> Place:
    """Interpret the `device` option. `cuda` gives each of a machine's ranks a GPU; `cuda:N` puts all on that one."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name in ("cpu", "meta"):
        return Place(torch.device(name), sharers=local_ranks, local_ranks=local_ranks)
    kind, _, index = name.partition(":")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise UserError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    needed = int(index) + 1 if index else local_ranks
    if needed > torch.cuda.device_count():
        raise UserError(f"device={name} needs {needed} GPUs here, and PyTorch sees {torch.cuda.device_count()}")
    if index:
        return Place(torch.device(name), sharers=local_ranks, local_ranks=local_ranks)
    gpu = local_rank if local_ranks > 1 else torch.cuda.current_device()
    return Place(torch.device("cuda", gpu), sharers=1, local_ranks=local_ranks)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, copies: list[Tensor], done: torch.cuda.Event | None = None) -> None:
        self._copies = copies
        self._done = done

    def wait(self) -> list[list]:
        """Each tensor as a list. This is the only wait in a step."""
        if self._done is not None:
            with torch.cuda.device(self._done.device):  # Or else the wait would make a context on GPU 0.
                self._done.synchronize()
        return [copy.tolist() for copy in self._copies]


class CacheDemand(Protocol):
    """What the runner knows that bears on the KV cache's size."""

    page_bytes: int
    scratch_bytes: int  # that a step may take for each page of the cache
    step_bytes: int  # for the heaviest eager step, once `working_bytes` has measured it
    context_pages: int  # on this rank, for one sequence of the greatest length
    gpu_memory_utilization: float

    def working_bytes(self, peak_bytes: Callable[[Work], int]) -> int:
        """Run the heaviest steps and graphs under `peak_bytes`, and return the memory to keep free for them."""


class Platform:
    """A CPU. Other platforms override what differs."""

    is_cpu = True
    steps_in_flight = 1  # A step is finished when its launch returns, so running ahead would only delay its result.
    default_max_tokens = 1024  # in a step
    default_dtype = torch.float32  # for a checkpoint that is not stored in 16 bits
    expanded_keys = 2048  # that latent attention expands at a time
    collectives_through_host = False  # whether tensors must be copied to the host for a collective

    def __init__(self, place: Place) -> None:
        self.place = place
        self.regions: Regions | None = None  # where the weights and the cache are, on a GPU that can sleep
        self._host_memory = HostMemory()

    def pick_dtype(self, name: str, stored: str | None) -> torch.dtype:
        """Interpret the `dtype` option, for a checkpoint of the type `stored`."""
        if name != "auto":
            return getattr(torch, _DTYPE_ALIASES.get(name, name))
        if stored in ("bfloat16", "float16"):
            return getattr(torch, stored)
        return self.default_dtype

    def select(self) -> AbstractContextManager:
        """A context in which kernels launch on this device."""
        return nullcontext()

    def prepare_collectives(self) -> str:
        """Make this the process's device, and return the torch.distributed backend that suits it."""
        return "gloo"

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory on the device for a weight."""
        if self.is_cpu:
            return self._host_memory.empty(shape, dtype)
        return torch.empty(tuple(shape), dtype=dtype, device=self.place.device)

    def download(self, tensors: Iterable[Tensor]) -> Download:
        """Start copying tensors to the host. Later steps may overwrite them at once."""
        return Download([tensor.clone() for tensor in tensors])

    def count_cache_pages(self, demand: CacheDemand) -> int:
        """A gibibyte, or one full context if that is more.

        It takes at most a quarter of the rank's share of memory, and half of what the weights have left of that.
        """
        share = cgroups.memory_limit() // self.place.sharers
        unused = share - self.resident_bytes()
        allowed_bytes = max(min(share // 4, unused // 2), _LEAST_CPU_CACHE_BYTES)
        wanted = max(_CPU_CACHE_BYTES // demand.page_bytes, demand.context_pages)
        return max(min(wanted, allowed_bytes // demand.page_bytes, _MOST_CPU_PAGES), 1)

    def resident_bytes(self) -> int:
        """The host memory that this rank holds."""
        return psutil.Process().memory_info().rss

    def recount_cache_pages(self, demand: CacheDemand, pages: int) -> int:
        """How many of the cache's pages there is room to keep, now that they and the graphs exist."""
        return pages

    def enable_sleep(self) -> None:
        """Call this before the cache is made. A CPU can always sleep."""

    def sleep(self, tensors: Sequence[Tensor], *, keep_values: bool) -> None:
        """Give back these tensors' memory on the device. They keep their addresses."""
        if self.regions:
            for region in self.regions.holding(tensors):
                region.release(keep_values)
        elif not keep_values:
            for tensor in tensors:
                if tensor.ndim > 1:  # Vectors are small, and a packed matrix cannot be unpacked without its own.
                    storage = tensor.untyped_storage()
                    discard_pages(storage.data_ptr(), storage.nbytes())
        self.release_memory()

    def wake(self, tensors: Sequence[Tensor]) -> None:
        """Take back the memory that `sleep` gave up."""
        if self.regions:
            self.release_memory()  # A trainer in this process may have left its own in PyTorch's cache.
            for region in self.regions.holding(tensors):
                region.restore()

    def synchronize(self) -> None:
        """Wait until the device has done all that was queued."""

    def release_memory(self) -> None:
        """Give back the memory that the allocator keeps for reuse."""
        self._host_memory.release()


class CudaPlatform(Platform):
    """A GPU. ROCm's PyTorch answers to the name `cuda` too."""

    is_cpu = False
    steps_in_flight = 2
    default_max_tokens = 8192
    default_dtype = torch.bfloat16
    expanded_keys = 16_384  # a gibibyte at DeepSeek-V3's sizes

    def __init__(self, place: Place) -> None:
        super().__init__(place)
        self.collectives_through_host = place.sharers > 1  # NCCL refuses two ranks on one GPU.

    def select(self) -> AbstractContextManager:
        return torch.cuda.device(self.place.device)

    def prepare_collectives(self) -> str:
        torch.cuda.set_device(self.place.device)
        return "gloo" if self.collectives_through_host else "nccl"

    def download(self, tensors: Iterable[Tensor]) -> Download:
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        return Download(copies, torch.cuda.current_stream(self.place.device).record_event())

    def count_cache_pages(self, demand: CacheDemand) -> int:
        """All that the weights and the heaviest steps leave of this rank's share of the GPU."""
        working = demand.working_bytes(self.peak_bytes) + _GPU_MARGIN_BYTES
        return self._pages_within(self._spare_for(demand), working, demand)

    def recount_cache_pages(self, demand: CacheDemand, pages: int) -> int:
        """The driver's own memory for the graphs shows only once they have all been captured."""
        spare = self._spare_for(demand)
        working = demand.step_bytes + _FRAGMENT_BYTES
        return min(pages, self._pages_within(spare + pages * demand.page_bytes, working, demand))

    def _spare_for(self, demand: CacheDemand) -> int:
        return self.spare_bytes(demand.gpu_memory_utilization / self.place.sharers)

    def _pages_within(self, spare: int, working: int, demand: CacheDemand) -> int:
        pages = (spare - working) // (demand.page_bytes + demand.scratch_bytes)
        if pages < 1:
            raise UserError(
                f"no GPU memory is left for the cache: {spare / GIB:.1f} GiB are spare after the weights, and a "
                f"step needs {working / GIB:.1f}; raise gpu_memory_utilization or lower max_num_batched_tokens"
            )
        return pages

    def peak_bytes(self, run: Work) -> int:
        """The most memory that `run` takes beyond what is held already."""
        self.release_memory()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        run()
        return torch.cuda.max_memory_reserved() - before

    def spare_bytes(self, utilization: float) -> int:
        """What this process may still take: within its share of the card, and within what is really free."""
        self.release_memory()
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved()
        if self.regions:
            held += self.regions.mapped_bytes
        return min(free, int(total * utilization) - held)

    def enable_sleep(self) -> None:
        if torch.version.hip:
            raise UserError("enable_sleep_mode needs an NVIDIA GPU")
        self.regions = Regions(Driver(self.place.device))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place.device)

    def release_memory(self) -> None:
        self.synchronize()
        with self.select():
            torch.cuda.empty_cache()


class MetaPlatform(Platform):
    """Tensors with shapes but no data, and a GPU's defaults: enough to compile a GPU's kernels without one."""

    is_cpu = False
    default_max_tokens = CudaPlatform.default_max_tokens
    default_dtype = CudaPlatform.default_dtype
    expanded_keys = CudaPlatform.expanded_keys


_PLATFORMS = {"cpu": Platform, "cuda": CudaPlatform, "meta": MetaPlatform}


def platform_of(place: Place) -> Platform:
    if place.device.type not in _PLATFORMS:
        raise UserError(f"Headrace runs on cpu and cuda devices, not on {place.device.type}")
    return _PLATFORMS[place.device.type](place)
