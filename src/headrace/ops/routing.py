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


class Routes(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k + shared]; -1 is none, as for a graph's padding
    weights: Tensor  # fp32
    local_share: float = 1.0  # Under expert parallelism, about this share are not -1. It steers only the tiling.


@Op
def route(x: Tensor, norm: Norm | None, router: Matrix, gating: Gating, step: Step) -> Routes:
    """Choose each token's experts from `norm(x) @ router.T` in fp32. Of equal scores the lowest expert wins."""
    if norm:
        x = rms_norm(x, norm)
    logits = F.linear(x.float(), dequantize(router, x.dtype).float())
    scores = logits.sigmoid() if gating.sigmoid else logits.softmax(1)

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

    shared = len(router) + torch.arange(gating.shared, device=x.device)
    return Routes(
        experts=torch.cat([experts, shared.expand(len(x), -1)], dim=1).int(),
        weights=F.pad(weights, (0, gating.shared), value=1.0),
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
