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

    def __init__(self, transport: Transport, cache: CacheBytes, *, buffers: int, size: int) -> None:
        """Each buffer is `size` flat bytes, and serves any cache on the device of this one."""
        self._transport = transport
        self._cache = cache
        self._size = size
        self._on_gpu: list[Tensor] = []
        if transport.reads_into_gpu:
            try:
                self._on_gpu = list(self._registered(cache.new_device_staging, buffers))
            except Exception as error:  # Each library has exceptions of its own.
                logger.warning("Handoffs pass through host memory, since the GPU's cannot be used: %s", error)

    def new_buffer(self) -> Tensor:
        """Any thread may call this."""
        try:
            return self._on_gpu.pop()
        except IndexError:
            return self._registered(self._cache.new_host_staging, 1)[0]

    def _registered(self, allocate: Callable[[int, int], Tensor], count: int) -> Tensor:
        buffers = allocate(count, self._size)
        self._transport.register(buffers.data_ptr(), buffers.nbytes, gpu_index(buffers.device))
        return buffers
