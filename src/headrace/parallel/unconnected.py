"""One rank's mesh without the other ranks, for tensors without data. Collectives give shapes and send nothing."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from headrace.parallel.mesh import Group, Mesh
from headrace.parallel_config import ParallelConfig


class _UnconnectedGroup(Group):
    def start_all_reduce(self, x: Tensor) -> Callable[[], object]:
        return lambda: None

    def gather_counts(self, count: int, device: torch.device) -> list[int]:
        return [count] * self.size

    def _communicate(self, collective: partial) -> None:
        pass


def unconnected_mesh(config: ParallelConfig, rank: int) -> Mesh:
    mesh = Mesh.of_rank(config, rank, new_group=lambda ranks: None)
    for name, group in vars(mesh).items():
        if isinstance(group, Group):
            mesh = replace(mesh, **{name: _UnconnectedGroup(group.rank, group.size)})  # type: ignore[arg-type]
    return mesh
