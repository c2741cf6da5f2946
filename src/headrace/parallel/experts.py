"""Expert parallelism: each rank holds whole experts, and tokens travel to them.

The ranks of a tensor group hold the same tokens, so each exchanges only within its own column of the
grid. What it gets back is a partial sum, which the tensor group's all-reduce completes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace import ops
from headrace.parallel.mesh import Group, Mesh, pack_rows, unpack_rows


class ExpertExchange:
    def __init__(self, mesh: Mesh, experts: int, shared: int, device: torch.device) -> None:
        world, tp, self._column = mesh.world, mesh.tp, mesh.column
        self.local = world.shard(experts)
        shares = [Group(rank, world.size).shard(experts) for rank in range(tp.rank, world.size, tp.size)]
        # An address is column rank * stride + the expert's place there, or -1 outside this column.
        self._stride = experts + shared
        addresses = torch.full((tp.size, experts + shared + 1), -1, dtype=torch.int32)
        for peer, shard in enumerate(shares):
            addresses[:, shard.start : shard.stop] = peer * self._stride + torch.arange(shard.size)
        # Every rank has the shared experts. They run at a token's home, whose tensor ranks take turns.
        addresses[tp.rank, experts:-1] = self._column.rank * self._stride + self.local.size + torch.arange(shared)
        self._addresses = addresses.to(device)

    def dispatch_ffn_combine(
        self, x: Tensor, routes: ops.Routes, weights: ops.ExpertWeights, scale: float, peer_tokens: int
    ) -> Tensor:
        """Every rank of the column must call this, with no rows if it has no tokens.

        With `peer_tokens`, all pad to that many and every shape is fixed. Without, the host reads the counts.
        """
        turns = torch.arange(len(x), device=x.device)[:, None] % len(self._addresses)
        addresses, column = self._addresses[turns, routes.experts], self._column

        def run(x: Tensor, addresses: Tensor, shares: Tensor) -> Tensor:
            experts = torch.where(addresses // self._stride == column.rank, addresses % self._stride, -1)
            return ops.run_experts(x, None, weights, ops.Routes(experts, shares), scale, None) if len(x) else x

        if column.size == 1:
            return run(x, addresses, routes.weights)
        # Shifted by one, so that a row of zeros goes to no expert.
        parts = x, addresses + 1, routes.weights
        packed = pack_rows(*parts)

        def run_received(packed: Tensor) -> Tensor:
            rows, shifted, shares = unpack_rows(packed, *parts)
            return run(rows, shifted - 1, shares)

        if peer_tokens:
            gathered = column.all_gather(F.pad(packed, (0, 0, 0, peer_tokens - len(x))))
            return column.reduce_scatter(run_received(gathered))[: len(x)]
        # A token goes once to each rank that has any of its experts.
        wanted = (addresses // self._stride == torch.arange(column.size, device=x.device)[:, None, None]).any(2)
        counts, tokens = wanted.sum(1), wanted.nonzero()[:, 1]
        sent, received = counts.tolist(), column.all_to_all(counts).tolist()
        results = column.all_to_all(run_received(column.all_to_all(packed[tokens], sent, received)), received, sent)
        total = torch.zeros_like(x, dtype=torch.float32)
        for rows, result in zip(tokens.split(sent), results.split(sent)):  # Rank by rank, so the sum is repeatable.
            total.index_add_(0, rows, result.float())
        return total.to(x.dtype)
