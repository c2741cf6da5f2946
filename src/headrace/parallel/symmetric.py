"""Small all-reduces through PyTorch's symmetric memory, in which each GPU reads its peers' values over NVLink.

Every rank gets the very same bits, as with NCCL, which sampling relies on.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

logger = logging.getLogger(__name__)

ONE_SHOT_BYTES = 2**18  # Up to this size every rank sums everything. Above it each sums a share.
MAX_BYTES = 2**23  # A larger sum is bound by bandwidth, and goes to NCCL.
_VECTOR_BYTES = 16
# PyTorch has kernels for only these.
_GROUP_SIZES = (2, 4, 8)
_DTYPES = (torch.bfloat16, torch.float32)


class SymmetricAllReduce:
    """Sums tensors in place, through one buffer that all of a group's ranks have mapped."""

    def __init__(self, processes: Any, device: torch.device) -> None:
        self._processes = processes
        self._device = device

    def takes(self, x: Tensor) -> bool:
        fits = 0 < x.nbytes <= MAX_BYTES and x.nbytes % _VECTOR_BYTES == 0
        return fits and x.dtype in _DTYPES and x.is_contiguous() and x.data_ptr() % _VECTOR_BYTES == 0

    def __call__(self, x: Tensor) -> None:
        shared = self._buffer[: x.nbytes].view(x.dtype).view(x.shape)
        group_name = self._processes.group_name
        if x.nbytes <= ONE_SHOT_BYTES:
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, x, "sum", group_name, x)
        else:
            torch.ops.symm_mem.two_shot_all_reduce_out(shared.copy_(x), "sum", group_name, x)

    def set_up(self) -> bool:
        """Whether it works on every rank. All of the group's ranks must call this, and all get the same answer."""
        if self._processes.size() not in _GROUP_SIZES:
            return False
        return all(map(self._succeeds_everywhere, (self._allocate, self._map_peers, self._compare_with_plain)))

    def _succeeds_everywhere(self, stage: Callable[[], None]) -> bool:
        """The ranks vote after each stage, so that none waits in the next for one that has given up."""
        failed = False
        try:
            stage()
        except Exception as error:  # The interface is private to PyTorch, and so are its exceptions.
            logger.warning("Small all-reduces use NCCL, since symmetric memory cannot be used: %s", error)
            failed = True
        failures = torch.tensor([int(failed)], device=self._device)
        dist.all_reduce(failures, group=self._processes)
        return not failures.item()

    def _allocate(self) -> None:
        from torch.distributed import _symmetric_memory

        self._buffer = _symmetric_memory.empty(MAX_BYTES, dtype=torch.uint8, device=self._device)

    def _map_peers(self) -> None:
        from torch.distributed import _symmetric_memory

        # The kernels signal by atomics on their peers' memory, and would hang on a link without those.
        # Multicast shows that an NVSwitch joins the GPUs.
        if not _symmetric_memory.rendezvous(self._buffer, self._processes).multicast_ptr:
            raise RuntimeError("no NVSwitch joins these GPUs")

    def _compare_with_plain(self) -> None:
        """Try both kernels on small whole numbers, whose sums are exact in any order."""
        generator = torch.Generator().manual_seed(self._processes.rank())
        samples = []
        for dtype in _DTYPES:
            for size in (_VECTOR_BYTES, ONE_SHOT_BYTES, ONE_SHOT_BYTES + _VECTOR_BYTES, MAX_BYTES):
                values = torch.randint(-8, 8, (size // dtype.itemsize,), generator=generator, dtype=torch.int8)
                samples.append(values.to(self._device, dtype))
        expected = [sample.clone() for sample in samples]
        for total in expected:
            dist.all_reduce(total, group=self._processes)
        for sample in samples:
            self(sample)
        if not all(map(torch.equal, samples, expected)):
            raise RuntimeError("its sums differ from NCCL's")
