"""One rank's side of the pool and the handoff: it runs the engine's jobs, off the thread that runs steps."""

import socket
from concurrent.futures import Future

from headrace.cache_groups import Group
from headrace.checkpoint import Checkpoint
from headrace.config import MOONCAKE_SCHEME, EngineConfig
from headrace.errors import UserError
from headrace.kv_cache.cache_bytes import CacheBytes
from headrace.network import naming_open_ports
from headrace.parallel_config import ParallelConfig
from headrace.runner import Runner
from headrace.transfer.directory_store import DirectoryStore
from headrace.transfer.groups import GroupShard, any_cache
from headrace.transfer.jobs import Describe, Endpoint, Job, JobResult, PullPages
from headrace.transfer.mooncake_store import MooncakeStore
from headrace.transfer.pool import Pool, Store
from headrace.transfer.puller import Puller
from headrace.transfer.transports import TRANSPORTS, Transport


class ConnectorWorker:
    def __init__(self, checkpoint: Checkpoint, runner: Runner, host: str) -> None:
        """`host` is where the other side of a handoff reaches this rank."""
        options = checkpoint.options
        # The memory must outlive a transport that exposes it.
        self._groups: dict[Group, GroupShard] = {
            group: GroupShard(CacheBytes(memory), runner.mesh.shard_map(runner.group_heads[group]))
            for group, memory in runner.caches.items()
        }
        self._gpu = any_cache(self._groups).gpu
        self._pool: Pool | None = None
        self._puller: Puller | None = None
        self._endpoint: Endpoint | None = None
        if options.kv_pool:
            store = _open_store(options.kv_pool, options)
            self._pool = Pool(store=store, groups=self._groups, timeout=options.kv_pool_timeout)
        if options.kv_role:
            # NIXL must not read into a GPU beside the progress thread that a producer needs.
            fills_gpu = options.kv_role == "kv_consumer" and self._gpu is not None
            self._transport = _open_transport(options.kv_transport, host, fills_gpu=fills_gpu)
        if options.is_kv_producer:
            self._endpoint = self._expose()
        if options.is_kv_consumer:
            self._puller = Puller(transport=self._transport, groups=self._groups, timeout=options.kv_handoff_timeout)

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
        if self._pool:
            self._pool.close()
        if self._puller:
            self._puller.close()

    def _expose(self) -> Endpoint:
        """Let decode instances read every group's memory."""
        addresses: dict[Group, int] = {}
        for group, (cache, _) in self._groups.items():
            self._transport.register(cache.address, cache.size, cache.gpu)
            addresses[group] = cache.address
        name, metadata = self._transport.identify()
        full_address = addresses.pop("full", 0)
        return Endpoint(name=name, metadata=metadata, address=full_address, gpu=self._gpu, tail_addresses=addresses)


def _open_store(pool: str, options: EngineConfig) -> Store:
    if pool.startswith(MOONCAKE_SCHEME):
        segment_bytes = options.pool_bytes // ParallelConfig.of(options).world_size
        return MooncakeStore(pool.removeprefix(MOONCAKE_SCHEME), segment_bytes)
    return DirectoryStore(pool, options.pool_bytes)


def _open_transport(name: str, host: str, *, fills_gpu: bool) -> Transport:
    try:
        address = socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise UserError(f"kv_host {host!r} is no IPv4 address or known host: {error}") from None
    with naming_open_ports(f"The {name} transport", address):
        return TRANSPORTS[name](address, fills_gpu)
