"""This rank's process groups, and the collectives that run on them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from headrace.parallel_config import ParallelConfig

# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Shard(NamedTuple):
    """The part of one dimension that a rank holds."""

    start: int
    stop: int
    whole: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, width: int) -> "Shard":
        return Shard(self.start * width, self.stop * width, self.whole * width)


@dataclass(frozen=True, eq=False)
class Group:
    rank: int = 0
    size: int = 1
    processes: Any = None

    def shard(self, whole: int) -> Shard:
        """As even as whole vectors of 16 allow. With fewer items than ranks, neighbours hold the same one."""
        if whole < self.size:
            return Shard(first := self.rank * whole // self.size, first + 1, whole)
        unit = math.gcd(whole, 16) if whole % self.size and whole >= 16 * self.size else 1
        start, stop = (whole // unit * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return Shard(start, stop, whole)

    def start_all_reduce(self, x: Tensor) -> Callable[[], object]:
        """Sums in place. The function returned makes later work wait for it."""
        return dist.all_reduce(x, group=self.processes, async_op=True).wait

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.processes)
        return x

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[n, ...] -> [size * n, ...]"""
        return self._run(_all_gather, x, x.new_empty(self.size * len(x), *x.shape[1:]) if out is None else out)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """[size * n, ...] -> the sum of this rank's [n, ...]"""
        return self._run(_reduce_scatter, x, x.new_empty(len(x) // self.size, *x.shape[1:]))

    def all_to_all(self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None) -> Tensor:
        """Rows go to each rank in turn: equal numbers of them, unless the counts are given."""
        out = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        return self._run(dist.all_to_all_single, x, out, output_split_sizes=received, input_split_sizes=sent)

    def _run(self, collective: Callable[..., object], x: Tensor, out: Tensor, **splits: Any) -> Tensor:
        if self.size == 1:
            return out.copy_(x)
        if x.is_cuda and dist.get_backend(self.processes) == "gloo":  # as between ranks that share a GPU
            return out.copy_(self._run(collective, x.cpu(), torch.empty_like(out, device="cpu"), **splits))
        collective(out, x.contiguous(), group=self.processes, **splits)
        return out


@dataclass(frozen=True)
class Mesh:
    """`Mesh()` is a single rank."""

    layout: ParallelConfig = field(default_factory=ParallelConfig)
    world: Group = field(default_factory=Group)
    replica: Group = field(default_factory=Group)  # runs the same plans, and shares out the vocabulary
    tp: Group = field(default_factory=Group)
    dcp: Group = field(default_factory=Group)
    pcp: Group = field(default_factory=Group)
    context: Group = field(default_factory=Group)  # DCP and PCP together: holds a sequence's pages
    column: Group = field(default_factory=Group)  # one rank of each tensor group: exchanges tokens for experts

    @classmethod
    def connect(cls, layout: ParallelConfig) -> Self:
        """Every rank of the default process group must call this."""
        me, tp, made = dist.get_rank(), layout.tp, {}

        def group_by(key: Callable[[int], object]) -> Group:
            members = defaultdict(list)
            for rank in range(layout.world_size):
                members[key(rank)].append(rank)
            for ranks in map(tuple, members.values()):
                if len(ranks) > 1 and ranks not in made:
                    made[ranks] = dist.new_group(list(ranks))
            mine = tuple(members[key(me)])
            return Group(mine.index(me), len(mine), made.get(mine))

        return cls(
            layout,
            world=group_by(lambda rank: 0),
            replica=group_by(lambda rank: rank // layout.replica_size),
            tp=group_by(lambda rank: rank // tp),
            dcp=group_by(lambda rank: rank // layout.dcp),
            pcp=group_by(lambda rank: (rank // layout.replica_size, rank % tp)),
            context=group_by(lambda rank: (rank // layout.replica_size, rank % tp // layout.dcp)),
            column=group_by(lambda rank: rank % tp if layout.expert_parallel else rank),
        )


def pack_rows(*tensors: Tensor) -> Tensor:
    """The bytes of each row side by side, so that tensors of different types travel in one collective."""
    return torch.cat([tensor.contiguous().view(torch.uint8) for tensor in tensors], -1)


def unpack_rows(packed: Tensor, *like: Tensor) -> list[Tensor]:
    parts = packed.split([tensor.shape[-1] * tensor.itemsize for tensor in like], -1)
    outs = [tensor.new_empty(*packed.shape[:-1], tensor.shape[-1]) for tensor in like]
    for out, part in zip(outs, parts):
        out.view(torch.uint8).copy_(part)
    return outs
