"""A mixture of experts. Shared experts are stored and run as experts that every token chooses."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace import ops, parallel
from headrace.errors import UserError
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.ops import Matrix
from headrace.parallel import Shard

# Reads one expert's gate, up and down matrices, given this rank's share of their inner width.
Reader = Callable[[Weights, int, int, Shard, Matrix, Matrix, Matrix], None]


def _read_mlp(weights: Weights, width: Shard, gate: Matrix, up: Matrix, down: Matrix) -> None:
    weights.read_into(gate, "gate_proj.weight", width, len(down))
    weights.read_into(up, "up_proj.weight", width, len(down))
    weights.read_into(down, "down_proj.weight", len(down), width)


def _within(width: Shard, index: int, count: int) -> Shard:
    """The same share of the `index`-th of `count` such widths, laid end to end."""
    return Shard(index * width.whole + width.start, index * width.whole + width.stop, count * width.whole)


def read_separate(
    weights: Weights, expert: int, experts: int, width: Shard, gate: Matrix, up: Matrix, down: Matrix
) -> None:
    """As DeepSeek, GLM and Qwen publish them."""
    _read_mlp(weights / "experts" / expert, width, gate, up, down)


def read_stacked(
    weights: Weights, expert: int, experts: int, width: Shard, gate: Matrix, up: Matrix, down: Matrix
) -> None:
    """As Granite publishes them."""
    one, hidden = Shard(expert, expert + 1, experts), len(down)
    for half, out in enumerate((gate, up)):
        weights.read_into(out[None], "input_linear.weight", one, _within(width, half, 2), hidden)
    weights.read_into(down[None], "output_linear.weight", one, hidden, width)


# For each reader, the tensor that shows whether a layer's experts are quantized: all of them must be, or none.
_FIRST_TENSOR: dict[Reader, str] = {read_separate: "experts.0.down_proj.weight", read_stacked: "output_linear.weight"}


class Experts:
    """Tensor ranks split every expert's width, unless expert parallelism deals out whole experts."""

    def __init__(
        self, weights: Weights, router: Tensor, width: int, gating: ops.Gating, read: Reader = read_separate
    ) -> None:
        (experts, hidden), mesh, groups = router.shape, weights.mesh, gating.groups
        if experts % groups or not 0 < gating.top_k <= experts // groups * gating.top_groups:
            raise UserError(
                f"num_experts_per_tok ({gating.top_k}) cannot be chosen from {gating.top_groups} of {groups} equal "
                f"groups of the {experts} experts"
            )
        self.router, self.gating, self._alone = router, gating, mesh.tp.size == 1
        self.exchange, local, inner = None, Shard(0, experts, experts), mesh.tp.shard(width)
        if mesh.config.expert_parallel and mesh.world.size > 1:
            self.exchange = parallel.ExpertExchange(mesh, experts=experts, shared=gating.shared, device=weights.device)
            local, inner = self.exchange.local, Shard(0, width, width)
        count, first = local.size + gating.shared, [_FIRST_TENSOR[read]]
        gate_up = weights.empty_matrix(first, count, 2 * inner.size, hidden)
        down = weights.empty_matrix(first, count, hidden, inner, period=width if gating.shared > 1 else 0)
        for index in range(count):
            gate, up, out = gate_up[index, : inner.size], gate_up[index, inner.size :], down[index]
            if index < local.size:
                read(weights, local.start + index, experts, inner, gate, up, out)
            else:  # The file holds the shared experts as one wide MLP, whose sum splits by inner unit.
                _read_mlp(weights / "shared_experts", _within(inner, index - local.size, gating.shared), gate, up, out)
        self.weights = ops.ExpertWeights(
            weights.backend.pack_experts(gate_up, gated=True), weights.backend.pack_experts(down)
        )

    def __call__(self, stream: Residual, step: ops.Step) -> None:
        x, norm = stream.x, stream.norm
        # For one token the norm is cheaper inside both products than as a launch of its own.
        if norm and (len(x) > 1 or self.exchange):
            x, norm = ops.rms_norm(x, norm), None
        routes = ops.route(x, norm, self.router, self.gating, step)
        if self.exchange:
            stream.add_partial(
                self.exchange.dispatch_ffn_combine(
                    x, routes, self.weights, scale=stream.scale, peer_tokens=step.peer_tokens
                )
            )
        elif self._alone:
            stream.advance(ops.run_experts(x, norm, self.weights, routes, stream.scale, stream.residual))
        else:
            stream.add_partial(ops.run_experts(x, norm, self.weights, routes, stream.scale, None))

    def serve_peers(self, scale: float, peer_tokens: int) -> None:
        """Run this rank's experts for the other replicas, in a step in which its own has no tokens."""
        if self.exchange:
            shape, new = (0, self.gating.top_k + self.gating.shared), self.router.new_empty
            routes = ops.Routes(new(shape, dtype=torch.int32), new(shape, dtype=torch.float32))
            self.exchange.dispatch_ffn_combine(
                self.router[:0], routes, self.weights, scale=scale, peer_tokens=peer_tokens
            )
