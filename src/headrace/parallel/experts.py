"""Expert parallelism: each rank holds whole experts, and tokens travel to them.

The ranks of a tensor group hold the same tokens, so each exchanges only within its expert group, which has one
rank of every tensor group. What it gets back is a partial sum, which the tensor group's all-reduce completes.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace import ops
from headrace.parallel.mesh import Group, Mesh, pack_rows, unpack_rows

SLAB_TOKENS = 8192  # Received tokens run this many at a time, so the experts' workspace does not grow with the ranks.


class ExpertExchange:
    """An expert's address is its rank in the expert group times a stride, plus its place there; -1 is elsewhere."""

    def __init__(self, mesh: Mesh, *, experts: int, shared: int, device: torch.device) -> None:
        self.local = mesh.world.shard(experts)
        self._group = mesh.expert
        self._stride = experts + shared
        # A row for each tensor rank. The last column is for padding, whose expert is -1.
        addresses = torch.full((mesh.tp.size, experts + shared + 1), -1, dtype=torch.int32)
        for peer, rank in enumerate(range(mesh.tp.rank, mesh.world.size, mesh.tp.size)):
            shard = Group(rank, mesh.world.size).shard(experts)
            addresses[:, shard.start : shard.stop] = peer * self._stride + torch.arange(shard.size)
        # Every rank has the shared experts. They run at a token's home, whose tensor ranks take turns.
        first_shared = self._group.rank * self._stride + self.local.size
        addresses[mesh.tp.rank, experts:-1] = first_shared + torch.arange(shared)
        self._addresses = addresses.to(device)

    def dispatch_ffn_combine(
        self, x: Tensor, routes: ops.Routes, weights: ops.ExpertWeights, *, scale: float, peer_tokens: int
    ) -> Tensor:
        """Send tokens to their experts, run those, and sum what comes back.

        Every rank of the expert group must call this, with no rows if it has no tokens. With `peer_tokens`, all
        pad to that many and every shape is fixed. Without, the host reads the counts.
        """
        turns = torch.arange(len(x), device=x.device)[:, None] % len(self._addresses)
        addresses = self._addresses[turns, routes.experts]
        run_local = partial(self._run_local, weights=weights, scale=scale)
        if self._group.size == 1:
            return run_local(x, addresses, routes.weights)

        # Addresses travel shifted by one, so that a row of zeros goes to no expert.
        parts = (x, addresses + 1, routes.weights)

        def run_slab(packed: Tensor) -> Tensor:
            rows, shifted, gates = unpack_rows(packed, *parts)
            return run_local(rows, shifted - 1, gates)

        run_received = partial(_run_in_slabs, run_slab, like=x)
        packed = pack_rows(*parts)
        if peer_tokens:
            gathered = self._group.all_gather(F.pad(packed, (0, 0, 0, peer_tokens - len(x))))
            return self._group.reduce_scatter(run_received(gathered))[: len(x)]
        return self._exchange_by_counts(packed, addresses, run_received)

    def _run_local(
        self, x: Tensor, addresses: Tensor, gates: Tensor, *, weights: ops.ExpertWeights, scale: float
    ) -> Tensor:
        if not len(x):
            return x
        is_local = addresses // self._stride == self._group.rank
        experts = torch.where(is_local, addresses % self._stride, -1)
        routes = ops.Routes(experts, gates, local_share=self.local.size / self.local.whole)
        return ops.run_experts(x, None, weights, routes, scale, None)

    def _exchange_by_counts(self, packed: Tensor, addresses: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
        """A token goes once to each rank that has any of its experts."""
        group = self._group
        tokens, sent, received = self._count_tokens(addresses)
        outputs = run(group.all_to_all(packed[tokens], sent=sent, received=received))
        returned = group.all_to_all(outputs, sent=received, received=sent)
        total = returned.new_zeros(len(packed), returned.shape[1], dtype=torch.float32)
        for rows, part in zip(tokens.split(sent), returned.split(sent)):  # Rank by rank, so the sum is repeatable.
            total.index_add_(0, rows, part.float())
        return total.to(returned.dtype)

    def _count_tokens(self, addresses: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """The tokens to send, rank by rank, and how many go to and come from each. The host waits for these."""
        if addresses.is_meta:
            return self._most_crowded(addresses)
        ranks = torch.arange(self._group.size, device=addresses.device)[:, None, None]
        wanted = (addresses // self._stride == ranks).any(2)  # [ranks, tokens]
        counts = wanted.sum(1)
        return wanted.nonzero()[:, 1], counts.tolist(), self._group.all_to_all(counts).tolist()

    def _most_crowded(self, addresses: Tensor) -> tuple[Tensor, list[int], list[int]]:
        """Without data, the worst counts: every rank sends all its tokens here, and to as many others as it can."""
        ranks = self._group.size
        tokens, routes = addresses.shape
        sent = [tokens * (rank < routes) for rank in range(ranks)]
        return addresses.new_empty(sum(sent), dtype=torch.int64), sent, [tokens] * ranks


def _run_in_slabs(run: Callable[[Tensor], Tensor], packed: Tensor, *, like: Tensor) -> Tensor:
    """`run(packed)`, whose rows have the type and width of `like`. It may overwrite `packed`."""
    slabs = -(-len(packed) // SLAB_TOKENS)
    if slabs < 2:
        return run(packed)
    # An output row is shorter than a packed one, so outputs fit over the rows that have been run already.
    width = like.shape[1]
    outputs = packed.view(-1)[: len(packed) * width * like.itemsize].view(like.dtype).view(-1, width)
    for slab, out in zip(packed.tensor_split(slabs), outputs.tensor_split(slabs)):
        out.copy_(run(slab))
    return outputs
