"""Joins this process to the other ranks."""

import os
import socket

import torch.distributed as dist

from headrace.backends import place_rank, platform_of
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.network import interface_of
from headrace.parallel import Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner.runner import Runner


def start_rank(checkpoint: Checkpoint, rank: int, rendezvous: str, address: str) -> Runner:
    """Join the process group and load the model. `address` is this machine's, as the other machines reach it."""
    options = checkpoint.options
    config = ParallelConfig.of(options)
    local_ranks = config.world_size // options.nnodes
    place = place_rank(options.device, rank % local_ranks, local_ranks)
    # Left alone, both libraries listen on whatever the host's name resolves to.
    if options.nnodes == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _interface("127.0.0.1")
    else:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, _interface(socket.gethostbyname(address)))
    platform = platform_of(place)
    dist.init_process_group(platform.prepare_collectives(), rendezvous, rank=rank, world_size=config.world_size)
    mesh = Mesh.connect(config, through_host=platform.collectives_through_host)
    return Runner(checkpoint, mesh, place)


def _interface(address: str) -> str:
    if name := interface_of(address):
        return name
    raise UserError(f"no network interface of this machine has the address {address}; check master_addr")
