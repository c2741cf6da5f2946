"""A mixture of experts. Shared experts are stored and run as experts that every token chooses.

Where a checkpoint quantizes only one of the two kinds, the shared experts run as an MLP of their own.
"""

import torch
from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.layers.expert_layouts import SEPARATE, SHARED_TENSOR, ExpertLayout, ExpertSlot, read_shared_expert
from headrace.layers.linear import Linear
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.parallel import ExpertExchange, Shard


class Experts:
    """Tensor ranks split every expert's width, unless expert parallelism deals out whole experts."""

    def __init__(
        self, weights: Weights, router: Tensor, gating: ops.Gating, *, width: int, layout: ExpertLayout = SEPARATE
    ) -> None:
        experts = len(router)
        _check_gating(gating, experts)
        mesh = weights.mesh
        self.router = weights.backend.pack_weight(router)
        self._no_tokens = router.new_empty(0, router.shape[1])
        self._shared_mlp = None
        if gating.shared and _is_quantized(weights, layout.first_tensor) != _is_quantized(weights, SHARED_TENSOR):
            self._shared_mlp = _load_shared_mlp(weights, width=gating.shared * width, hidden=router.shape[1])
            gating = gating._replace(shared=0)
        self.gating = gating
        self._is_split = mesh.tp.size > 1
        self.exchange = None
        local = Shard.all_of(experts)
        local_width = mesh.tp.shard(width)
        if mesh.config.expert_parallel and mesh.world.size > 1:
            self.exchange = ExpertExchange(mesh, experts=experts, shared=gating.shared, device=router.device)
            local = self.exchange.local
            local_width = Shard.all_of(width)
        self.weights = self._load(weights, layout, local=local, width=local_width)

    def __call__(self, residual: Residual, step: ops.Step) -> None:
        x = residual.x
        norm = residual.norm
        scale = residual.scale
        # For one token the norm is cheaper inside both products than as a launch of its own.
        if norm and (len(x) > 1 or self.exchange or self._shared_mlp):
            x = ops.rms_norm(x, norm)
            norm = None
        routes = ops.route(x, norm, self.router, self.gating, step)
        is_partial = self._is_split or self.exchange is not None
        if self.exchange:
            output = self.exchange.dispatch_ffn_combine(
                x, routes, self.weights, scale=scale, peer_tokens=step.peer_tokens
            )
        else:
            total = None if is_partial else residual.total
            output = ops.run_experts(x, norm, self.weights, routes, scale=scale, residual=total)
        if self._shared_mlp:
            gate_up, down = self._shared_mlp
            output = down(gate_up(x, norm=norm), scale=scale, residual=output)
        if is_partial:
            residual.add_partial(output)
        else:
            residual.advance(output)

    def serve_peers(self, scale: float, peer_tokens: int) -> None:
        """Run this rank's experts for the other replicas, in a step in which its own has no tokens."""
        if not self.exchange:
            return
        no_tokens = self._no_tokens
        shape = (0, self.gating.top_k + self.gating.shared)
        routes = ops.Routes(
            experts=no_tokens.new_empty(shape, dtype=torch.int32),
            weights=no_tokens.new_empty(shape, dtype=torch.float32),
        )
        self.exchange.dispatch_ffn_combine(no_tokens, routes, self.weights, scale=scale, peer_tokens=peer_tokens)

    def _load(self, weights: Weights, layout: ExpertLayout, *, local: Shard, width: Shard) -> ops.ExpertWeights:
        """This rank's routed experts, and then the shared ones."""
        hidden = self.router.shape[1]
        shared = self.gating.shared
        count = local.size + shared
        weights = weights.for_matrices([layout.first_tensor])
        gate_up = weights.empty_matrix(layout.first_tensor, count, 2 * width.size, hidden)
        # Several shared experts are cut from one matrix, so room is made as for the first of them.
        period = width.whole if shared > 1 else 0
        inputs = width._replace(whole=max(shared, 1) * width.whole)
        down = weights.empty_matrix(layout.first_tensor, count, hidden, inputs, period=period)

        def slot(index: int) -> ExpertSlot:
            both = gate_up[index]
            return ExpertSlot(gate=both[: width.size], up=both[width.size :], down=down[index], width=width)

        for index, expert in enumerate(range(local.start, local.stop)):
            layout.read(weights, Shard(expert, expert + 1, local.whole), slot(index))
        for index in range(shared):
            read_shared_expert(weights, Shard(index, index + 1, shared), slot(local.size + index))
        return ops.ExpertWeights(
            gate_up=weights.backend.pack_weight(gate_up, gated=True),
            down=weights.backend.pack_weight(down),
        )


def _is_quantized(weights: Weights, name: str) -> bool:
    return weights.for_matrices([name]).format.is_quantized


def _load_shared_mlp(weights: Weights, *, width: int, hidden: int) -> tuple[Linear, Linear]:
    weights = weights / "shared_experts"
    inner = weights.mesh.tp.shard(width)
    gate_up = Linear.load(weights, {"gate_proj": inner, "up_proj": inner}, hidden, gated=True)
    return gate_up, Linear.load(weights, {"down_proj": hidden}, inner)


def _check_gating(gating: ops.Gating, experts: int) -> None:
    candidates = experts // gating.groups * gating.top_groups
    if experts % gating.groups or not 0 < gating.top_k <= candidates:
        raise UserError(
            f"num_experts_per_tok ({gating.top_k}) cannot be chosen from {gating.top_groups} of {gating.groups} equal "
            f"groups of the {experts} experts"
        )
