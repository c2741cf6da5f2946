"""Where a handoff's bytes land when the cache is on a GPU. Host memory stands in for it."""

import ctypes
import threading

import pytest
import torch
from support.namespaces import require_module

from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.parallel import Mesh
from headrace.parallel_config import ParallelConfig
from headrace.transfer import copy_queue
from headrace.transfer.copy_queue import StillWriting
from headrace.transfer.groups import GroupShard
from headrace.transfer.jobs import Endpoint, Offer, PullPages
from headrace.transfer.puller import Puller
from headrace.transfer.transports import Nixl

PAGES = 40
UNIT_BYTES = 64
GPU = 3


class CacheOnGpu(CacheBytes):
    def __init__(self, cache):
        super().__init__(cache)
        self.gpu = GPU
        self.device_memory = range(0)

    def new_device_staging(self, rows, row_bytes):
        staging = super().new_device_staging(rows, row_bytes)
        self.device_memory = range(staging.data_ptr(), staging.data_ptr() + staging.nbytes)
        return staging


class CountingTransport:
    """Counts the bytes that land outside the GPU. `fails_at` names what does not work on the GPU's memory."""

    reads_into_gpu = True

    def __init__(self, cache, fails_at):
        self._cache = cache
        self._fails_at = fails_at
        self.host_reads = []
        self.readers = set()

    def register(self, address, size, gpu):
        if self._fails_at == "register" and address in self._cache.device_memory:
            raise OSError("no peer memory")

    def read(self, peer, local, remote, size, gpu):
        self.readers.add(threading.get_ident())
        for here, there in zip(local, remote):
            if here not in self._cache.device_memory:
                self.host_reads.append(size)
            elif self._fails_at == "read":
                raise StillWriting("no route")
            ctypes.memmove(here, there, size)


@pytest.mark.parametrize("fails_at, host_bytes", [(None, 0), ("register", 2560), ("read", 2560)])
def test_pulls_pass_through_the_host_only_if_the_gpus_memory_cannot_be_used(monkeypatch, fails_at, host_bytes):
    bound = {}
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: bound.update({threading.get_ident(): gpu}))
    monkeypatch.setattr(copy_queue, "_BATCH_BYTES", 2 * UNIT_BYTES)
    theirs = torch.randint(256, (PAGES, 1, UNIT_BYTES), dtype=torch.uint8)
    ours = torch.zeros_like(theirs)
    cache = CacheOnGpu(ours)
    transport = CountingTransport(cache, fails_at)
    puller = Puller(transport=transport, groups={"full": GroupShard(cache, Mesh().shard_map(1))}, timeout=60)
    pages = list(range(PAGES))
    job = PullPages(Offer(ParallelConfig(), [Endpoint("peer", b"", theirs.data_ptr(), 0)], pages), pages[::-1], 0)

    failures = 0
    while puller.submit(job).result().failure:  # Each failure uses up one or more of the GPU's buffers.
        failures += 1
        assert fails_at == "read" and failures <= copy_queue.batches_at_once(GPU)
    puller.close()
    assert torch.equal(ours, theirs.flip(0))
    assert min(sum(transport.host_reads), ours.nbytes) == host_bytes
    assert {bound[reader] for reader in transport.readers} == {GPU}


@pytest.mark.slow
def test_nixl_reads_without_a_progress_thread_of_its_own():
    require_module("nixl")
    theirs = torch.arange(2**16, dtype=torch.int32)
    ours = torch.zeros_like(theirs)
    producer = Nixl("127.0.0.1")
    consumer = Nixl("127.0.0.1", fills_gpu=True)
    producer.register(theirs.data_ptr(), theirs.nbytes, None)
    consumer.register(ours.data_ptr(), ours.nbytes, None)
    peer = Endpoint(*producer.identify(), theirs.data_ptr(), None)
    consumer.read(peer, [ours.data_ptr()], [peer.address], ours.nbytes)
    assert torch.equal(ours, theirs)
