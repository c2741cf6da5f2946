"""The buffers that a handoff's reads land in."""

import logging
from collections.abc import Callable

from torch import Tensor

from headrace.backends.copies import gpu_index
from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.transfer.transports import Transport

logger = logging.getLogger(__name__)


class PullStaging:
    """Buffers are on the GPU where the transport can fill that, so a page need not pass through the host.

    The GPU's are all made at start, since its memory is soon spoken for. A read that fails or stalls keeps its
    buffer, and once they have all gone, further buffers are in host memory.
    """

    def __init__(self, transport: Transport, cache: CacheBytes, *, buffers: int, rows: int) -> None:
        self._transport = transport
        self._cache = cache
        self._rows = rows
        self._on_gpu: list[Tensor] = []
        if transport.reads_into_gpu:
            try:
                self._on_gpu = list(self._registered(cache.new_device_staging, buffers * rows).split(rows))
            except Exception as error:  # Each library has exceptions of its own.
                logger.warning("Handoffs pass through host memory, since the GPU's cannot be used: %s", error)

    def new_buffer(self) -> Tensor:
        """Any thread may call this."""
        try:
            return self._on_gpu.pop()
        except IndexError:
            return self._registered(self._cache.new_host_staging, self._rows)

    def _registered(self, allocate: Callable[[int, int], Tensor], rows: int) -> Tensor:
        buffer = allocate(rows, self._cache.unit_bytes)
        self._transport.register(buffer.data_ptr(), buffer.nbytes, gpu_index(buffer.device))
        return buffer
