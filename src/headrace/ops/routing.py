"""Top-k gating: which experts each token goes to, and with what weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
from headrace.ops.quantized import Matrix, dequantize
from headrace.ops.step import Step


class Gating(NamedTuple):
    top_k: int
    sigmoid: bool = False  # or else softmax
    renormalize: bool = False
    factor: float = 1.0
    bias: Tensor | None = None  # fp32; it steers the choice, and is no part of the weights
    groups: int = 1
    top_groups: int = 1  # A group ranks by its best score, or under sigmoid by the sum of its best two.
    shared: int = 0  # experts that every token takes at weight 1, numbered after the routed ones
    gates_shared: bool = False  # Their weight is then the sigmoid of one more logit, from the router's last row.
    logit_bias: Tensor | None = None  # in the model's dtype, for each row of the router
    split_router: bool = False  # whether the router comes from `split_router`, so that its two halves' logits add up

    def count_routed(self, router: Matrix) -> int:
        """The experts that a token chooses among."""
        rows = len(router) // 2 if self.split_router else len(router)
        return rows - self.gates_shared


class Routes(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k + shared]; -1 is none, as for a graph's padding
    weights: Tensor  # fp32
    local_share: float = 1.0  # Under expert parallelism, about this share are not -1. It steers only the tiling.


def split_router(router: Tensor, dtype: torch.dtype) -> Tensor:
    """An fp32 router in a 16-bit type: its rounded rows, and below them what the rounding lost.

    That keeps at least 16 bits of each weight, and the product still runs on 16-bit kernels.
    """
    rounded = router.to(dtype)
    return torch.cat([rounded, (router - rounded).to(dtype)])


@Op
def route(x: Tensor, norm: Norm | None, router: Matrix, gating: Gating, step: Step) -> Routes:
    """Choose each token's experts from `norm(x) @ router.T` in fp32. Of equal scores the lowest expert wins."""
    if norm:
        x = rms_norm(x, norm)
    logits = F.linear(x.float(), dequantize(router, x.dtype).float())
    if gating.logit_bias is not None:
        logits += gating.logit_bias
    if gating.split_router:
        logits = logits.unflatten(1, (2, -1)).sum(1)
    num_experts = gating.count_routed(router)
    routed = logits[:, :num_experts]
    scores = routed.sigmoid() if gating.sigmoid else routed.softmax(1)

    biased = scores
    if gating.bias is not None:
        biased = scores + gating.bias
    if gating.top_groups < gating.groups:
        biased = _keep_best_groups(biased, gating)
    experts = _best_first(biased)[:, : gating.top_k]

    weights = scores.gather(1, experts)
    if gating.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= gating.factor

    shared = num_experts + torch.arange(gating.shared, device=x.device)
    shared_weights = weights.new_ones(len(x), gating.shared)
    if gating.gates_shared:
        shared_weights *= logits[:, num_experts:].sigmoid()
    return Routes(
        experts=torch.cat([experts, shared.expand(len(x), -1)], dim=1).int(),
        weights=torch.cat([weights, shared_weights], dim=1),
    )


def _keep_best_groups(scores: Tensor, gating: Gating) -> Tensor:
    """[tokens, experts], with -inf for the experts outside each token's `top_groups`."""
    grouped = scores.unflatten(1, (gating.groups, -1))
    group_scores = grouped.topk(2 if gating.sigmoid else 1).values.sum(2)
    losers = _best_first(group_scores)[:, gating.top_groups :]
    is_dropped = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, losers, True)
    return grouped.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(dim=1, descending=True, stable=True)
