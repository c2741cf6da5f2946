"""The libraries that read a prefill instance's memory. Each is a thin adapter."""

import os
import threading
import time
import uuid
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Protocol

from headrace.backends import place_rank
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.network import interface_of
from headrace.transfer.copy_queue import StillWriting
from headrace.transfer.extras import import_extra
from headrace.transfer.jobs import Endpoint

_PROGRESS_DELAY_US = 100_000  # Any event wakes the thread sooner.
_POLL_S = 5e-5
_GIVE_UP_S = 30  # on a read that neither ends nor fails
_FORGET_S = 300  # a peer that has not been read from, and has perhaps restarted under a new name


class Transport(Protocol):
    reads_into_gpu: bool  # whether its reads had better land in a GPU's memory than in the host's

    def register(self, address: int, size: int, gpu: int | None) -> None:
        """Announce memory that a peer will read, or that a read will fill."""

    def identify(self) -> tuple[str, bytes]:
        """A name that no restart reuses, and whatever else a reader needs."""

    def read(self, peer: Endpoint, local: list[int], remote: list[int], size: int, gpu: int | None = None) -> None:
        """Copy `size` bytes from each remote address to a local one, on `gpu` or in host memory, or raise."""


def _memory_kind(gpu: int | None) -> str:
    return "DRAM" if gpu is None else "VRAM"


def _ucx_devices(host: str) -> str:
    """The devices to confine UCX to. It listens on each network interface that it uses."""
    if ip_address(host).is_loopback:
        return "lo"
    interface = interface_of(host)
    if interface is None:
        return "all"
    rdma_ports = sorted(Path("/sys/class/infiniband").glob("*/ports/*"))  # These open no TCP port.
    devices = [f"{port.parents[1].name}:{port.name}" for port in rdma_ports]
    return ",".join([interface.partition(":")[0], *devices])  # An alias is named as "eth0:1".


class Nixl:
    def __init__(self, host: str, fills_gpu: bool = False) -> None:
        """`fills_gpu` is for the reading side of a handoff, if its cache is on a GPU."""
        self.reads_into_gpu = fills_gpu
        os.environ.setdefault("UCX_NET_DEVICES", _ucx_devices(host))
        os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
        nixl = import_extra("nixl", "nixl")
        self._agent = nixl.nixl_agent(uuid.uuid4().hex, nixl.nixl_agent_config(False, backends=[]))
        # The Python class fixes the progress thread's delay at zero, which keeps an idle core busy.
        config = nixl.nixlAgentConfig()
        # That thread has no CUDA context, and can crash beside reads into a GPU. A reader's own polling does its work.
        config.useProgThread = not fills_gpu
        config.pthrDelay = _PROGRESS_DELAY_US
        config.syncMode = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT.value
        self._agent.agent = nixl.nixlAgent(self._agent.name, config)
        self._agent.create_backend("UCX", {})
        self._last_used: dict[str, float] = {}
        self._peers_lock = threading.Lock()

    def register(self, address: int, size: int, gpu: int | None) -> None:
        self._agent.register_memory([(address, size, gpu or 0, "")], _memory_kind(gpu))

    def identify(self) -> tuple[str, bytes]:
        return self._agent.name, self._agent.get_agent_metadata()

    def read(self, peer: Endpoint, local: list[int], remote: list[int], size: int, gpu: int | None = None) -> None:
        agent = self._agent
        deadline = time.monotonic() + _GIVE_UP_S
        local_spans = [(address, size, gpu or 0) for address in local]
        remote_spans = [(address, size, peer.gpu or 0) for address in remote]
        self._meet(peer)
        try:
            here = agent.get_xfer_descs(local_spans, _memory_kind(gpu))
            there = agent.get_xfer_descs(remote_spans, _memory_kind(peer.gpu))
            handle = agent.initialize_xfer("READ", here, there, peer.name)
            state = agent.transfer(handle)
            while state == "PROC" and time.monotonic() < deadline:
                # Over shared memory it is the check that copies, so no sleep comes before the first.
                state = agent.check_xfer_state(handle)
                if state == "PROC":
                    time.sleep(_POLL_S)
            if state != "DONE":
                raise StillWriting(f"a NIXL read ended in the state {state}")
            agent.release_xfer_handle(handle)
        except Exception:
            with self._peers_lock:
                self._forget(peer.name)
            raise

    def _meet(self, peer: Endpoint) -> None:
        with self._peers_lock:
            now = time.monotonic()
            for name in [name for name, used in self._last_used.items() if now - used > _FORGET_S]:
                self._forget(name)
            if peer.name not in self._last_used:
                self._agent.add_remote_agent(peer.metadata)
            self._last_used[peer.name] = now

    def _forget(self, name: str) -> None:
        if self._last_used.pop(name, None) is not None:
            with suppress(Exception):  # NIXL drops a disconnected peer by itself.
                self._agent.remove_remote_agent(name)


class MooncakeEngine:
    """It listens on every interface, whatever host it is given."""

    def __init__(self, host: str, fills_gpu: bool = False) -> None:
        self._engine = import_extra("mooncake.engine", "mooncake").TransferEngine()
        protocol = os.environ.get("MOONCAKE_PROTOCOL", "tcp")
        # Over TCP the bytes pass through the host anyway.
        self.reads_into_gpu = fills_gpu and protocol != "tcp" and _mooncake_reaches_gpus()
        if code := self._engine.initialize(host, "P2PHANDSHAKE", protocol, ""):
            raise UserError(f"Mooncake's transfer engine could not start on {host} (error {code})")
        self._session = f"{host}:{self._engine.get_rpc_port()}"

    def register(self, address: int, size: int, gpu: int | None) -> None:
        if code := self._engine.register_memory(address, size):
            raise OSError(f"Mooncake could not register memory (error {code})")

    def identify(self) -> tuple[str, bytes]:
        return uuid.uuid4().hex, self._session.encode()

    def read(self, peer: Endpoint, local: list[int], remote: list[int], size: int, gpu: int | None = None) -> None:
        session = peer.metadata.decode()
        if code := self._engine.batch_transfer_sync_read(session, local, remote, [size] * len(local)):
            raise StillWriting(f"a Mooncake read failed (error {code})")


def check_transport(options: EngineConfig) -> None:
    """Refuse a transport that could not read the cache. This is quick, so it comes before the weights are loaded."""
    if not options.is_kv_producer or options.kv_transport != "mooncake":
        return
    if place_rank(options.device).device.type == "cuda" and not _mooncake_reaches_gpus():
        raise UserError(
            "this build of Mooncake cannot read a GPU's memory; uninstall mooncake-transfer-engine-non-cuda and "
            "install the `mooncake-cuda12` or `mooncake-cuda13` extra, or set kv_transport=nixl"
        )


def _mooncake_reaches_gpus() -> bool:
    engine = import_extra("mooncake.engine", "mooncake")
    return engine.SUPPORT_CUDA or engine.SUPPORT_HIP


TRANSPORTS: dict[str, type[Nixl | MooncakeEngine]] = {"nixl": Nixl, "mooncake": MooncakeEngine}
