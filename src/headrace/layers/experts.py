"""A mixture of experts. Where they can be, shared experts are stored and run as experts that every token chooses."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.layers.expert_layouts import ExpertLayout, ExpertSlot, find_layout, read_shared_expert
from headrace.layers.residual import Residual
from headrace.layers.shared_experts import SharedExperts, SharedMlp
from headrace.layers.weights import Weights
from headrace.parallel import ExpertExchange, Group, Shard


class Experts:
    """Tensor ranks split every expert's width, unless expert parallelism deals out whole experts.

    The shared experts are the `gating.shared` in `shared_experts`. Or, with a `gated_shared_width`, there is one
    `shared_expert` of that width, whose output is weighed by the sigmoid of `shared_expert_gate`.
    A `router` in fp32 keeps its precision in a 16-bit model.
    """

    def __init__(
        self,
        weights: Weights,
        router: Tensor,
        gating: ops.Gating,
        *,
        width: int,
        layout: ExpertLayout | None = None,
        activation: ops.Activation = ops.SWIGLU,
        gated_shared_width: int = 0,
    ) -> None:
        experts, hidden = router.shape
        _check_gating(gating, experts)
        if not width:
            raise UserError("the experts need a width, and moe_intermediate_size is 0 or missing")
        mesh = weights.mesh
        layout = layout or find_layout(weights)

        shared = SharedExperts(weights / "shared_experts", width=gating.shared * width)
        if gated_shared_width:
            gate = weights.take("shared_expert_gate.weight", 1, hidden)
            shared = SharedExperts(weights / "shared_expert", width=gated_shared_width, gate=gate)
        self._shared_mlp: SharedMlp | None = None
        if shared.can_join(width=width, is_quantized=weights.is_quantized(layout.first_tensor)):
            gating = gating._replace(shared=shared.width // width, gates_shared=shared.gate is not None)
            if shared.gate is not None:
                router = torch.cat([router, shared.gate])
        else:
            gating = gating._replace(shared=0)
            self._shared_mlp = shared.load_apart(hidden=hidden, activation=activation)

        if router.dtype != weights.backend.dtype:
            router = ops.split_router(router, weights.backend.dtype)
            gating = gating._replace(split_router=True)
        self.gating = gating
        self.router = weights.backend.pack_weight(router)
        self._no_tokens = router.new_empty(0, hidden)

        self._is_split = mesh.tp.size > 1
        self.exchange = None
        local = Shard.all_of(experts)
        local_width = _shard_in_units(mesh.tp, width, layout.width_unit)
        if mesh.config.expert_parallel and mesh.world.size > 1:
            self.exchange = ExpertExchange(mesh, experts=experts, shared=gating.shared, device=router.device)
            local = self.exchange.local
            local_width = Shard.all_of(width)
        stack = self._load(weights, shared.weights, layout=layout, local=local, width=local_width)
        self.weights = stack.pack(weights.backend, activation)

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
            output = self._shared_mlp(x, step, scale=scale, residual=output)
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

    def _load(
        self, weights: Weights, shared_weights: Weights, *, layout: ExpertLayout, local: Shard, width: Shard
    ) -> ExpertSlot:
        """A stack of this rank's routed experts, and then the shared ones."""
        hidden = self.router.shape[1]
        shared = self.gating.shared
        count = local.size + shared
        weights = weights.for_matrices([layout.first_tensor])
        # Several shared experts are cut from one matrix, so room is made as for the first of them.
        period = width.whole if shared > 1 else 0
        inputs = width._replace(whole=max(shared, 1) * width.whole)
        stack = ExpertSlot(
            gate_up=weights.empty_matrix(layout.first_tensor, count, 2 * width.size, hidden),
            down=weights.empty_matrix(layout.first_tensor, count, hidden, inputs, period=period),
            width=width,
        )
        if layout.has_biases:
            stack = stack._replace(gate_up_bias=weights.empty(count, 2 * width.size))
            if width.start == 0:  # Ranks that split the width sum their results, so only the first adds this bias.
                stack = stack._replace(down_bias=weights.empty(count, hidden))

        for index, expert in enumerate(range(local.start, local.stop)):
            layout.read(weights, Shard(expert, expert + 1, local.whole), stack.at(index))
        for index in range(shared):
            mlp = replace(shared_weights, format=weights.format)
            read_shared_expert(mlp, Shard(index, index + 1, shared), stack.at(local.size + index))
        return stack


def _shard_in_units(group: Group, width: int, unit: int) -> Shard:
    """This rank's part of the width, in whole units if there are enough for every rank."""
    if width % unit or width // unit < group.size:
        return group.shard(width)
    return group.shard(width // unit).times(unit)


def _check_gating(gating: ops.Gating, experts: int) -> None:
    candidates = experts // gating.groups * gating.top_groups
    if experts % gating.groups or not 0 < gating.top_k <= candidates:
        raise UserError(
            f"num_experts_per_tok ({gating.top_k}) cannot be chosen from {gating.top_groups} of {gating.groups} equal "
            f"groups of the {experts} experts"
        )
