"""What a rank would hold, found by building its model on tensors without data. No weights are read."""

import gc
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import torch
from msgspec.structs import replace

from headrace.backends import Place, Work, cgroups, place_rank, platform_of
from headrace.backends.platform import GIB, CudaPlatform, Platform
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.parallel import Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner.profile import CacheProfile
from headrace.runner.runner import Runner, check_place

_HOW_TO_FIT = (
    "use more ranks, with tensor_parallel_size or enable_expert_parallel, or smaller weights, with quantization"
)


class RankSize(NamedTuple):
    is_cpu: bool
    dtype: str
    allowed_bytes: int  # the rank's share of its device
    loaded_bytes: int  # the weights, and the buffers that steps keep
    page_bytes: int
    num_pages: int  # On a GPU this is an upper bound, since a step's working memory is measured only at start.
    max_len: int


def size_rank(checkpoint: Checkpoint, gpu_bytes: int | None = None) -> RankSize:
    """The last rank, whose shards are the largest. It is on this machine's device, or on a GPU of `gpu_bytes`."""
    options = checkpoint.options
    layout = ParallelConfig.of(options)
    platform = _platform_for(checkpoint, local_ranks=layout.world_size // options.nnodes, gpu_bytes=gpu_bytes)
    dtype = str(platform.pick_dtype(options.dtype, checkpoint.config.dtype)).removeprefix("torch.")
    without_data = replace(
        options,
        device="meta",
        kernels="torch",
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype=dtype,
        max_num_batched_tokens=options.max_num_batched_tokens or platform.default_max_tokens,
    )
    mesh = Mesh.of_rank(layout, layout.world_size - 1, new_group=lambda ranks: None)
    held_before = held_bytes()
    with closing(Runner(Checkpoint(without_data), mesh)) as runner:
        loaded_bytes = held_bytes() - held_before - runner.cache.nbytes
        demand = _UnprofiledDemand(runner)
        max_len = runner.max_len

    allowed_bytes = _allowed_bytes(platform, options)
    needed_bytes = loaded_bytes + (options.num_gpu_blocks_override or 1) * demand.page_bytes
    if needed_bytes > allowed_bytes:
        raise UserError(
            f"the model does not fit: a rank may use {allowed_bytes / GIB:.2f} GiB, its weights take "
            f"{loaded_bytes / GIB:.2f}, and with the cache it needs {needed_bytes / GIB:.2f}; {_HOW_TO_FIT}"
        )
    platform.loaded_bytes = loaded_bytes
    return RankSize(
        is_cpu=platform.is_cpu,
        dtype=dtype,
        allowed_bytes=allowed_bytes,
        loaded_bytes=loaded_bytes,
        page_bytes=demand.page_bytes,
        num_pages=options.num_gpu_blocks_override or platform.count_cache_pages(demand),
        max_len=max_len,
    )


def held_bytes() -> int:
    """The bytes that this process's tensors without data stand for. Views of one storage count once."""
    gc.collect()
    storages = [each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor and each.is_meta]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


class _UnprofiledDemand(CacheProfile):
    def working_bytes(self, peak_bytes: Callable[[Work], int]) -> int:
        return 0


class _SizedCpu(Platform):
    """Sizes a cache as if the weights were loaded."""

    loaded_bytes = 0

    def resident_bytes(self) -> int:
        return super().resident_bytes() + self.loaded_bytes


class _SizedGpu(CudaPlatform):
    """Sizes a cache as if the weights were loaded, on a card that nothing else uses."""

    loaded_bytes = 0

    def __init__(self, place: Place, total_bytes: int) -> None:
        super().__init__(place)
        self.total_bytes = total_bytes

    def spare_bytes(self, utilization: float) -> int:
        return int(self.total_bytes * utilization) - self.loaded_bytes


def _platform_for(checkpoint: Checkpoint, *, local_ranks: int, gpu_bytes: int | None) -> _SizedCpu | _SizedGpu:
    device = checkpoint.options.device
    if gpu_bytes is not None:
        if device == "cpu":
            raise UserError("--dry-run-memory does not apply with --device cpu")
        sharers = local_ranks if device.startswith("cuda:") else 1
        return _SizedGpu(Place(torch.device("cuda"), sharers, local_ranks), gpu_bytes)
    place = place_rank(device, local_rank=0, local_ranks=local_ranks)
    check_place(checkpoint, place)
    if platform_of(place).is_cpu:
        return _SizedCpu(place)
    return _SizedGpu(place, torch.cuda.get_device_properties(place.device).total_memory)


def _allowed_bytes(platform: _SizedCpu | _SizedGpu, options: EngineConfig) -> int:
    if isinstance(platform, _SizedGpu):
        return int(platform.total_bytes * options.gpu_memory_utilization / platform.place.sharers)
    return cgroups.memory_limit() // platform.place.sharers
