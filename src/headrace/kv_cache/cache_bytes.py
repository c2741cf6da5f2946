"""The cache as plain bytes, for the threads that move its pages. Their copies never touch the step's stream."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.device import copier, host_buffer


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
        self._copy_out, self._copy_in = copier(cache.device), copier(cache.device)

    def new_staging(self, rows: int, row_bytes: int) -> np.ndarray:
        return host_buffer(rows, row_bytes, dtype=torch.uint8, device=self._rows.device).numpy()

    @torch.inference_mode()
    def read(self, units: Sequence[Unit], staging: np.ndarray) -> None:
        self._copy_out(zip(torch.from_numpy(staging)[:, : self.unit_bytes], [self._rows[unit.row] for unit in units]))

    @torch.inference_mode()
    def write(self, units: Sequence[Unit], staging: np.ndarray) -> None:
        self._copy_in(zip([self._rows[unit.row] for unit in units], torch.from_numpy(staging)[:, : self.unit_bytes]))
