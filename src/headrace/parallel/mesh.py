"""This rank's process groups, and the collectives that run on them."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor

from headrace import ops
from headrace.kv_cache.shard_map import PageStripes, ShardMap
from headrace.parallel.pipes import Pipes
from headrace.parallel.symmetric import SymmetricAllReduce
from headrace.parallel_config import ParallelConfig

# PyTorch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_VECTOR = 16  # Kernels load this many values at once, so uneven shards are cut at its multiples.


class Shard(NamedTuple):
    """The part of one dimension that a rank holds."""

    start: int
    stop: int
    whole: int

    @classmethod
    def all_of(cls, whole: int) -> "Shard":
        return cls(0, whole, whole)

    @property
    def size(self) -> int:
        return self.stop - self.start

    def times(self, width: int) -> "Shard":
        """The same part, when each item is `width` values wide."""
        return Shard(self.start * width, self.stop * width, self.whole * width)


@dataclass(frozen=True, eq=False)
class Group:
    """Some ranks that communicate, as one of them sees it. `Group()` is a single rank."""

    rank: int = 0
    size: int = 1
    processes: Any = None
    through_host: bool = False  # whether tensors must be copied to the host for a collective
    symmetric: SymmetricAllReduce | None = None  # takes the small all-reduces
    pipes: Pipes | None = None  # take a CPU's small collectives

    def shard(self, whole: int) -> Shard:
        """This rank's part of a dimension. With fewer items than ranks, neighbours hold the same one."""
        if whole < self.size:
            first = self.rank * whole // self.size
            return Shard(first, first + 1, whole)
        unit = 1
        if whole % self.size and whole >= _VECTOR * self.size:
            unit = math.gcd(whole, _VECTOR)
        units = whole // unit
        start = units * self.rank // self.size
        stop = units * (self.rank + 1) // self.size
        return Shard(start, stop, units).times(unit)

    def start_all_reduce(self, x: Tensor) -> Callable[[], object]:
        """Start summing in place. The function returned makes later work wait for the sum."""
        return dist.all_reduce(x, group=self.processes, async_op=True).wait

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum in place."""
        if self.size == 1:
            return x
        if self.symmetric and self.symmetric.takes(x):
            self._communicate(partial(self.symmetric, x))
        elif self.pipes and self.pipes.takes(x.nbytes):
            self._communicate(partial(self.pipes.all_reduce, x))
        else:
            self._communicate(partial(dist.all_reduce, x, group=self.processes))
        return x

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[n, ...] -> [size * n, ...]"""
        if out is None:
            out = x.new_empty(self.size * len(x), *x.shape[1:])
        return self._exchange(_all_gather, x, out, by_pipes=Pipes.all_gather)

    def reduce_scatter(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """[size * n, ...] -> the sum of this rank's [n, ...]"""
        if out is None:
            out = x.new_empty(len(x) // self.size, *x.shape[1:])
        return self._exchange(_reduce_scatter, x, out, by_pipes=Pipes.reduce_scatter)

    def all_to_all(
        self, x: Tensor, out: Tensor | None = None, *, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """Send rows to each rank in turn: equal numbers of them, unless the counts are given."""
        if out is None:
            rows = len(x) if received is None else sum(received)
            out = x.new_empty(rows, *x.shape[1:])
        collective = partial(dist.all_to_all_single, output_split_sizes=received, input_split_sizes=sent)
        are_equal = sent is None and received is None
        return self._exchange(collective, x, out, by_pipes=Pipes.all_to_all if are_equal else None)

    def gather_counts(self, count: int, device: torch.device) -> list[int]:
        """Every rank's number. This waits for the device, so it is for start-up only."""
        return self.all_gather(torch.tensor([count], device=device)).tolist()

    def _exchange(
        self, collective: Callable[..., object], x: Tensor, out: Tensor, *, by_pipes: Callable[..., None] | None
    ) -> Tensor:
        if self.size == 1:
            return out.copy_(x)
        if by_pipes and self.pipes and self.pipes.takes(max(x.nbytes, out.nbytes) // self.size):
            self._communicate(partial(by_pipes, self.pipes, out, x.contiguous()))
            return out
        if self.through_host:
            on_host = torch.empty_like(out, device="cpu")
            collective(on_host, x.cpu().contiguous(), group=self.processes)
            return out.copy_(on_host)
        self._communicate(partial(collective, out, x.contiguous(), group=self.processes))
        return out

    def _communicate(self, collective: partial) -> None:
        """Every collective that a graph can hold runs here."""
        ops.communicate(collective)


@dataclass(frozen=True)
class Mesh:
    """Every group that this rank is in. `Mesh()` is a single rank."""

    config: ParallelConfig = field(default_factory=ParallelConfig)
    world: Group = field(default_factory=Group)
    replica: Group = field(default_factory=Group)  # runs the same plans, and shares out the vocabulary
    tp: Group = field(default_factory=Group)
    dcp: Group = field(default_factory=Group)
    pcp: Group = field(default_factory=Group)
    context: Group = field(default_factory=Group)  # DCP and PCP together: holds a sequence's pages
    expert: Group = field(default_factory=Group)  # one rank of each tensor group: exchanges tokens for experts

    @classmethod
    def connect(cls, config: ParallelConfig, through_host: bool = False, pipes: Pipes | None = None) -> Self:
        """Make the process groups. Every rank of the default process group must call this."""
        return cls.of_rank(config, dist.get_rank(), new_group=dist.new_group, through_host=through_host, pipes=pipes)

    @classmethod
    def of_rank(
        cls,
        config: ParallelConfig,
        own_rank: int,
        *,
        new_group: Callable[[list[int]], Any],
        through_host: bool = False,
        pipes: Pipes | None = None,
    ) -> Self:
        """One rank's groups. `new_group` connects the ranks of each."""
        process_groups: dict[tuple[int, ...], Any] = {}

        def group_by(key: Callable[[int], object]) -> Group:
            members = defaultdict(list)
            for rank in range(config.world_size):
                members[key(rank)].append(rank)
            for ranks in map(tuple, members.values()):
                if len(ranks) > 1 and ranks not in process_groups:
                    process_groups[ranks] = new_group(list(ranks))
            peers = tuple(members[key(own_rank)])
            return Group(
                rank=peers.index(own_rank),
                size=len(peers),
                processes=process_groups.get(peers),
                through_host=through_host,
                pipes=pipes and pipes.among(peers),
            )

        def replica_of(rank: int) -> int:
            return rank // config.replica_size

        return cls(
            config=config,
            world=group_by(lambda rank: 0),
            replica=group_by(replica_of),
            tp=group_by(lambda rank: rank // config.tp),
            dcp=group_by(lambda rank: rank // config.dcp),
            pcp=group_by(lambda rank: (replica_of(rank), rank % config.tp)),
            context=group_by(lambda rank: (replica_of(rank), rank % config.tp // config.dcp)),
            expert=group_by(lambda rank: rank % config.tp if config.expert_parallel else rank),
        )

    def with_symmetric_memory(self, device: torch.device, local_ranks: int) -> Self:
        """The same mesh with faster small all-reduces, where they work. Every rank must call this."""
        # Tensor ranks are adjacent, so then no group of them spans two machines.
        if self.tp.size == 1 or local_ranks % self.tp.size:
            return self
        symmetric = SymmetricAllReduce(self.tp.processes, device)
        if not symmetric.set_up():
            return self
        tp = replace(self.tp, symmetric=symmetric)
        replica = tp if self.replica.size == tp.size else self.replica
        return replace(self, tp=tp, replica=replica)

    @property
    def stripes(self) -> PageStripes:
        return PageStripes.of(self.config, self.replica.rank)

    def shard_map(self, kv_heads: int) -> ShardMap:
        return ShardMap(self.config, kv_heads, self.replica.rank)


def pack_rows(*tensors: Tensor) -> Tensor:
    """Put the bytes of each row side by side, so that tensors of different types travel in one collective."""
    return torch.cat([tensor.contiguous().view(torch.uint8) for tensor in tensors], -1)


def unpack_rows(packed: Tensor, *like: Tensor) -> list[Tensor]:
    """Undo `pack_rows`, given tensors with the types and row widths of those that were packed."""
    parts = packed.split([tensor.shape[-1] * tensor.itemsize for tensor in like], -1)
    outs = [tensor.new_empty(*packed.shape[:-1], tensor.shape[-1]) for tensor in like]
    for out, part in zip(outs, parts):
        out.view(torch.uint8).copy_(part)
    return outs
