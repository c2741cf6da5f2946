"""Joins this process to the other ranks."""

import os
import socket

import psutil
import torch
import torch.distributed as dist

from headrace.checkpoint import Checkpoint
from headrace.device import enter_group, place_rank
from headrace.errors import UserError
from headrace.parallel import Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner.runner import Runner


def start_rank(checkpoint: Checkpoint, rank: int, rendezvous: str, address: str) -> Runner:
    """`address` is this machine's, as the other machines reach it."""
    options, layout = checkpoint.options, ParallelConfig.of(checkpoint.options)
    local_ranks = layout.world_size // options.nnodes
    place = place_rank(options.device, rank % local_ranks, local_ranks)
    torch.set_num_threads(max(torch.get_num_threads() // local_ranks, 1))
    # Left alone, both libraries listen on whatever the host's name resolves to.
    if options.nnodes == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _interface("127.0.0.1")
    else:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, _interface(socket.gethostbyname(address)))
    dist.init_process_group(enter_group(place), rendezvous, rank=rank, world_size=layout.world_size)
    return Runner(checkpoint, Mesh.connect(layout), place)


def _interface(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise UserError(f"no network interface of this machine has the address {address}; check master_addr")
