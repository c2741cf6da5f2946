"""Joins this process to the other ranks."""

import os
import socket
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from headrace.backends import place_rank, platform_of
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.network import interface_of
from headrace.parallel import Mesh
from headrace.parallel.pipes import Pipes
from headrace.parallel_config import ParallelConfig
from headrace.runner.runner import Runner, check_place

_LOAD_TIMEOUT = timedelta(days=1)  # The supervisor notices a rank that has died or frozen.


def start_rank(checkpoint: Checkpoint, rank: int, rendezvous: str, address: str) -> Runner:
    """Join the process group and load the model. `address` is this machine's, as the other machines reach it."""
    options = checkpoint.options
    config = ParallelConfig.of(options)
    local_ranks = config.world_size // options.nnodes
    place = place_rank(options.device, rank % local_ranks, local_ranks)
    check_place(checkpoint, place)  # On an unfit card the first collective would fail, and less clearly.
    # Left alone, both libraries listen on whatever the host's name resolves to.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if options.nnodes == 1:
            os.environ[variable] = _interface("127.0.0.1")
        else:
            os.environ.setdefault(variable, _interface(socket.gethostbyname(address)))
    platform = platform_of(place)
    collectives = platform.prepare_collectives()
    dist.init_process_group(collectives, rendezvous, rank=rank, world_size=config.world_size)
    pipes = None
    if place.device.type == "cpu" and options.nnodes == 1:
        folder = Path(rendezvous.removeprefix("file://")).parent  # The engine made it, and removes it.
        pipes = Pipes.connect(folder, rank=rank, size=config.world_size, barrier=dist.barrier)
    mesh = Mesh.connect(config, through_host=platform.collectives_through_host, pipes=pipes)
    if collectives == "nccl":
        mesh = mesh.with_symmetric_memory(place.device, local_ranks)
    # NCCL gives up on a collective after ten minutes, and one rank's load can take that much longer than another's.
    patient_group = dist.new_group(backend="gloo", timeout=_LOAD_TIMEOUT)
    runner = Runner(checkpoint, mesh, place)
    dist.barrier(patient_group)
    return runner


def _interface(address: str) -> str:
    if name := interface_of(address):
        return name
    raise UserError(f"no network interface of this machine has the address {address}; check master_addr")
