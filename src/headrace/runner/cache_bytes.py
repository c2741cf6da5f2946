"""The cache as plain bytes, for the threads that move its pages. Their copies never touch the step's stream."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Unit(NamedTuple):
    """One head of one page."""

    column: int  # the page's place in its sequence
    head: int  # among all the model's KV heads
    row: int  # in this rank's cache


class CacheBytes:
    def __init__(self, cache: Tensor) -> None:
        with torch.inference_mode():
            self._rows = cache.view(torch.uint8).flatten(0, 1)
        self.address, self.size, self.unit_bytes = cache.data_ptr(), cache.nbytes, self._rows.shape[1]
        self.gpu: int | None = cache.device.index if cache.is_cuda else None
        self._streams = None if self.gpu is None else [torch.cuda.Stream(cache.device) for _ in range(2)]

    def new_staging(self, rows: int, row_bytes: int) -> np.ndarray:
        with torch.cuda.device(-1 if self.gpu is None else self.gpu):
            return torch.empty(rows, row_bytes, dtype=torch.uint8, pin_memory=self.gpu is not None).numpy()

    def read(self, units: Sequence[Unit], staging: np.ndarray) -> None:
        self._copy(units, staging, to_cache=False)

    def write(self, units: Sequence[Unit], staging: np.ndarray) -> None:
        self._copy(units, staging, to_cache=True)

    def _copy(self, units: Sequence[Unit], staging: np.ndarray, to_cache: bool) -> None:
        def pairs(cache: np.ndarray | Tensor, host: np.ndarray | Tensor) -> list:
            both = [(cache[unit.row], row[: self.unit_bytes]) for unit, row in zip(units, host)]
            return both if to_cache else [pair[::-1] for pair in both]

        if self._streams is None:  # PyTorch would start a team of threads for each of ours.
            for destination, source in pairs(self._rows.numpy(), staging):
                destination[:] = source
            return
        with torch.inference_mode(), torch.cuda.stream(stream := self._streams[to_cache]):
            for destination, source in pairs(self._rows, torch.from_numpy(staging)):
                destination.copy_(source, non_blocking=True)
            stream.record_event().synchronize()
