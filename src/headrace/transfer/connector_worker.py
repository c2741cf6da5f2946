"""One rank's side of the pool and the handoff: it runs the engine's jobs, off the thread that runs steps."""

import socket
from concurrent.futures import Future

from headrace.checkpoint import Checkpoint
from headrace.config import MOONCAKE_SCHEME
from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.kv_cache.shard_map import ShardMap
from headrace.parallel_config import ParallelConfig, kv_heads_of
from headrace.runner import Runner
from headrace.transfer.directory_store import DirectoryStore
from headrace.transfer.jobs import Describe, Endpoint, Job, JobResult, PullPages
from headrace.transfer.mooncake_store import MooncakeStore
from headrace.transfer.pool import Pool, Store
from headrace.transfer.puller import Puller
from headrace.transfer.transports import TRANSPORTS


class ConnectorWorker:
    def __init__(self, checkpoint: Checkpoint, runner: Runner, host: str) -> None:
        """`host` is where the other side of a handoff reaches this rank."""
        options, layout = checkpoint.options, ParallelConfig.of(checkpoint.options)
        self._cache = cache = CacheBytes(runner.cache)  # Its memory must outlive any transport that exposes it.
        shard_map = ShardMap(layout, kv_heads_of(checkpoint.config), runner.mesh.replica.rank)
        self._pool = self._puller = self._endpoint = None
        if options.kv_pool:
            store: Store
            if options.kv_pool.startswith(MOONCAKE_SCHEME):
                store = MooncakeStore(
                    options.kv_pool.removeprefix(MOONCAKE_SCHEME), options.pool_bytes // layout.world_size
                )
            else:
                store = DirectoryStore(options.kv_pool, options.pool_bytes)
            self._pool = Pool(store, cache, shard_map, options.kv_pool_timeout)
        if options.kv_role:
            self._transport = transport = TRANSPORTS[options.kv_transport](socket.gethostbyname(host))
            if options.kv_role == "kv_producer":
                transport.register(cache.address, cache.size, cache.gpu)
                self._endpoint = Endpoint(*transport.identify(), cache.address, cache.gpu)
            else:
                self._puller = Puller(transport, cache, shard_map, options.kv_handoff_timeout)

    def submit(self, job: Job) -> Future[JobResult]:
        if isinstance(job, Describe):
            described: Future[JobResult] = Future()
            described.set_result(JobResult(endpoint=self._endpoint))
            return described
        if isinstance(job, PullPages):
            assert self._puller
            return self._puller.submit(job)
        assert self._pool
        return self._pool.submit(job)

    def close(self) -> None:
        for part in (self._pool, self._puller):
            if part:
                part.close()
