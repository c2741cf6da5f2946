"""What a rank would hold, found by loading and profiling its model on tensors without data. No weights are read."""

import importlib.util
from contextlib import closing
from typing import NamedTuple

import torch
from msgspec.structs import replace

from headrace.backends import Backend, Place, cgroups, place_rank, platform_of
from headrace.backends.counting import CountedCpu, CountedGpu, held_bytes
from headrace.backends.platform import GIB, Platform
from headrace.cache_groups import Group
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.parallel.unconnected import unconnected_mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner.profile import CacheProfile
from headrace.runner.runner import Runner, check_place

_META = torch.device("meta")
_HOW_TO_FIT = "spread it over more ranks, or use smaller weights with quantization"


class RankSize(NamedTuple):
    is_cpu: bool
    dtype: str
    allowed_bytes: int  # the rank's share of its device
    loaded_bytes: int  # the weights, and the buffers that steps keep
    cache_bytes: dict[Group, int]
    group_sizes: dict[Group, int]
    num_pages: int  # in the full group
    max_len: int


def size_rank(checkpoint: Checkpoint, gpu_bytes: int | None = None) -> RankSize:
    """The last rank, whose shards are the largest. It is on this machine's device, or on a GPU of `gpu_bytes`."""
    options = checkpoint.options
    parallel_config = ParallelConfig.of(options)
    platform, allowed_bytes = _counted_platform(checkpoint, parallel_config.world_size // options.nnodes, gpu_bytes)
    dtype = platform.pick_dtype(options.dtype, checkpoint.config.dtype)
    dtype_name = str(dtype).removeprefix("torch.")
    without_data = replace(
        options,
        device="meta",
        load_format="dummy",
        skip_tokenizer_init=True,
        dtype=dtype_name,
        max_num_batched_tokens=options.max_num_batched_tokens or platform.default_max_tokens,
    )
    mesh = unconnected_mesh(parallel_config, rank=parallel_config.world_size - 1)
    held_before = held_bytes()
    with closing(Runner(Checkpoint(without_data), mesh, backend=_counted_backend(platform, dtype))) as runner:
        loaded_bytes = held_bytes() - held_before - sum(cache.nbytes for cache in runner.caches.values())
        layout = runner.kv_cache.layout
        sizes = layout.sizes(options.num_gpu_blocks_override or 1)
        needed_bytes = loaded_bytes + layout.total_bytes(sizes)
        if needed_bytes > allowed_bytes:
            raise UserError(
                f"the model does not fit: a rank may use {allowed_bytes / GIB:.2f} GiB, its weights take "
                f"{loaded_bytes / GIB:.2f}, and with the cache it needs {needed_bytes / GIB:.2f}; {_HOW_TO_FIT}"
            )
        if not options.num_gpu_blocks_override:
            sizes = _profile_sizes(runner, platform)
        return RankSize(
            is_cpu=platform.is_cpu,
            dtype=dtype_name,
            allowed_bytes=allowed_bytes,
            loaded_bytes=loaded_bytes,
            cache_bytes={group: size * layout.page_bytes[group] for group, size in sizes.items()},
            group_sizes=sizes,
            num_pages=layout.num_full_pages(sizes),
            max_len=runner.max_len,
        )


def _profile_sizes(runner: Runner, platform: Platform) -> dict[Group, int]:
    # Layers reuse each other's workspace, so the first and the last stand for all. The others stay held.
    sublayers = runner.model.sublayers
    runner.model.sublayers = sublayers[:2] + sublayers[2:][-2:]
    with runner.backend.activate():
        profile = CacheProfile(runner)
        return profile.group_sizes(platform.count_cache_pages(profile), on_cpu=platform.is_cpu)


def _counted_platform(checkpoint: Checkpoint, local_ranks: int, gpu_bytes: int | None) -> tuple[Platform, int]:
    """A stand-in for the rank's device, and the bytes of it that the rank may use."""
    options = checkpoint.options
    if gpu_bytes is None:
        place = place_rank(options.device, local_rank=0, local_ranks=local_ranks)
        check_place(checkpoint, place)
        if platform_of(place).is_cpu:
            return CountedCpu(place), cgroups.memory_limit() // place.sharers
        gpu_bytes = torch.cuda.get_device_properties(place.device).total_memory
    elif options.device == "cpu":
        raise UserError("--dry-run-memory is a GPU's, so it does not apply with --device cpu")
    sharers = local_ranks if options.device.startswith("cuda:") else 1
    platform = CountedGpu(Place(_META, sharers), gpu_bytes)
    return platform, int(gpu_bytes * options.gpu_memory_utilization / sharers)


def _counted_backend(platform: Platform, dtype: torch.dtype) -> Backend:
    if not isinstance(platform, CountedGpu):  # A CPU's cache is sized without a profile run.
        return Backend(Place(_META), dtype)
    if importlib.util.find_spec("triton") is None:
        raise UserError("a dry run for a GPU needs Triton, which is not installed")
    from headrace.backends.triton.counted import CountedBackend

    return CountedBackend(platform, dtype)
