"""A mixture of experts. Shared experts are stored and run as experts that every token chooses.

They run apart if their width is no multiple of the others', or if the checkpoint quantizes only one of the two kinds.
"""

from dataclasses import replace

import torch
from torch import Tensor

from headrace import ops
from headrace.errors import UserError
from headrace.layers.expert_layouts import ExpertLayout, ExpertSlot, find_layout, read_shared_expert
from headrace.layers.mlp import load_projections
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.parallel import ExpertExchange, Group, Shard

_DOWN = "down_proj.weight"  # shows whether an MLP is quantized


class Experts:
    """Tensor ranks split every expert's width, unless expert parallelism deals out whole experts.

    The shared experts are the `gating.shared` in `shared_experts`. Or, with a `gated_shared_width`, there is one
    `shared_expert` of that width, whose output is weighed by the sigmoid of `shared_expert_gate`.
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

        shared_width = gated_shared_width or gating.shared * width
        shared = weights / ("shared_expert" if gated_shared_width else "shared_experts")
        shared_gate = weights.take("shared_expert_gate.weight", 1, hidden) if gated_shared_width else None
        is_stored_alike = _is_quantized(weights, layout.first_tensor) == _is_quantized(shared, _DOWN)
        can_join = is_stored_alike and shared_width % width == 0
        self._shared_mlp: _SharedMlp | _GatedSharedMlp | None = None
        if shared_width and not can_join:
            gating = gating._replace(shared=0)
            if shared_gate is None:
                self._shared_mlp = _SharedMlp(shared, hidden=hidden, width=shared_width, activation=activation)
            else:
                self._shared_mlp = _GatedSharedMlp(shared, shared_gate, width=shared_width, activation=activation)
        elif shared_gate is not None:
            gating = gating._replace(shared=shared_width // width, gates_shared=True)
            router = torch.cat([router, shared_gate])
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
        loaded = self._load(weights, shared, layout=layout, local=local, width=local_width)
        self.weights = _pack(weights, loaded, activation)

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


class _SharedMlp:
    """Shared experts that run apart."""

    def __init__(self, weights: Weights, *, hidden: int, width: int, activation: ops.Activation) -> None:
        self.gate_up, self.down = load_projections(weights, hidden=hidden, width=width, activation=activation)

    def __call__(self, x: Tensor, step: ops.Step, *, scale: float, residual: Tensor) -> Tensor:
        return self.down(self.gate_up(x), scale=scale, residual=residual)


class _GatedSharedMlp:
    """A shared expert with a gate that runs apart, as a mixture of that one expert with the gate for its router."""

    def __init__(self, weights: Weights, gate: Tensor, *, width: int, activation: ops.Activation) -> None:
        hidden = gate.shape[1]
        inner = weights.mesh.tp.shard(width)
        stack = ExpertSlot(
            gate_up=weights.matrix({"gate_proj.weight": inner, "up_proj.weight": inner}, hidden)[None],
            down=weights.matrix({_DOWN: hidden}, inner)[None],
            width=inner,
        )
        self.router = weights.backend.pack_weight(gate)
        self.weights = _pack(weights, stack, activation)

    def __call__(self, x: Tensor, step: ops.Step, *, scale: float, residual: Tensor) -> Tensor:
        routes = ops.route(x, None, self.router, ops.Gating(top_k=1, sigmoid=True), step)
        return ops.run_experts(x, None, self.weights, routes, scale=scale, residual=residual)


def _pack(weights: Weights, stack: ExpertSlot, activation: ops.Activation) -> ops.ExpertWeights:
    return ops.ExpertWeights(
        gate_up=weights.backend.pack_weight(stack.gate_up, gated=True),
        down=weights.backend.pack_weight(stack.down),
        gate_up_bias=stack.gate_up_bias,
        down_bias=stack.down_bias,
        activation=activation,
    )


def _is_quantized(weights: Weights, name: str) -> bool:
    return weights.for_matrices([name]).format.is_quantized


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
