"""CUDA graphs: the sizes that they are captured for, and their capture."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import Any

import torch

from headrace.backends.base import GraphSizes
from headrace.backends.platform import Place, Work

_LARGE_BATCHES = range(512, 4096 + 1, 128)
CUDA_GRAPH_SIZES = GraphSizes(
    requests=(1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, *_LARGE_BATCHES),
    tokens=(16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024),
    max_prefills=32,  # Room for each costs idle programs in every layer.
)


def capture_cuda_graphs(work: Mapping[Hashable, Work], place: Place) -> dict[Hashable, Work]:
    """Capture each function, and return the replays. They share one memory pool, so results must go outside it."""
    # Ranks that share a GPU talk through the host, which a graph cannot capture.
    if place.device.type != "cuda" or place.sharers > 1:
        return {}
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    replays: dict[Hashable, Work] = {}
    with torch.cuda.stream(stream):
        for run in work.values():
            run()  # Loading a kernel and setting up cuBLAS cannot be captured.
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        for key, run in work.items():
            try:
                replays[key] = _capture(run, pool)
            except RuntimeError as error:
                raise RuntimeError(f"{key} could not be captured; enforce_eager needs no graphs: {error}") from error
    torch.cuda.synchronize()
    return replays


def _capture(run: Work, pool: Any) -> Work:
    # `torch.cuda.graph` would also empty the allocator's cache, every time.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        run()
    except BaseException:
        # While a capture is open, even freeing the device fails. Ending a broken one raises an error of its own.
        with suppress(RuntimeError):
            graph.capture_end()
        raise
    graph.capture_end()
    return graph.replay
