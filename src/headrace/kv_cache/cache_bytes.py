"""The cache as plain bytes, for the threads that move its pages. Their copies never touch the step's stream."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headrace.backends.copies import CopyStream, gpu_index, host_buffer
from headrace.kv_cache.shard_map import Unit


class CacheBytes:
    def __init__(self, cache: Tensor) -> None:
        with torch.inference_mode():
            self._rows = cache.view(torch.uint8).flatten(0, 1)
        self.address = cache.data_ptr()
        self.size = cache.nbytes
        self.unit_bytes = self._rows.shape[1]
        self.gpu = gpu_index(cache.device)
        self._reads = CopyStream(cache.device)
        self._writes = CopyStream(cache.device)

    def new_host_staging(self, rows: int, row_bytes: int) -> Tensor:
        return host_buffer(rows, row_bytes, dtype=torch.uint8, device=self._rows.device)

    def new_device_staging(self, rows: int, row_bytes: int) -> Tensor:
        return self._writes.empty(rows, row_bytes, dtype=torch.uint8)

    @torch.inference_mode()
    def read(self, units: Sequence[Unit], staging: np.ndarray | Tensor) -> None:
        """Copy each unit to the start of a row of `staging`."""
        self._reads.copy(self._staged(staging), self._cached(units))

    @torch.inference_mode()
    def write(self, units: Sequence[Unit], staging: np.ndarray | Tensor) -> None:
        """The reverse of `read`."""
        if self.gpu is None:  # One call, which needs the GIL only once, and so runs beside another thread's read.
            rows = [unit.row for unit in units]
            self._rows.numpy()[rows] = np.asarray(staging)[: len(rows), : self.unit_bytes]
        else:
            self._writes.copy(self._cached(units), self._staged(staging))

    def _cached(self, units: Sequence[Unit]) -> list[Tensor]:
        return [self._rows[unit.row] for unit in units]

    def _staged(self, staging: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(staging)[:, : self.unit_bytes]
