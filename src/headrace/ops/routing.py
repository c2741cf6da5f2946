"""Top-k gating: which experts each token goes to, and with what weights."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.dispatch import Op
from headrace.ops.norm import Norm, rms_norm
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


@Op
def route(x: Tensor, norm: Norm | None, router: Tensor, gating: Gating, step: Step) -> Routes:
    """From `norm(x) @ router.T` in fp32. Of equal scores the lowest expert wins."""
    logits = F.linear((rms_norm.reference(x, norm) if norm else x).float(), router.float())
    scores = logits.sigmoid() if gating.sigmoid else logits.softmax(1)
    choice = scores if gating.bias is None else scores + gating.bias
    if gating.top_groups < gating.groups:
        grouped = choice.unflatten(1, (gating.groups, -1))
        ranks = grouped.topk(2 if gating.sigmoid else 1).values.sum(2).argsort(dim=1, descending=True, stable=True)
        dropped = torch.ones_like(ranks, dtype=torch.bool).scatter_(1, ranks[:, : gating.top_groups], False)
        choice = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    experts = choice.argsort(dim=1, descending=True, stable=True)[:, : gating.top_k]
    weights = scores.gather(1, experts)
    if gating.renormalize:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    weights *= gating.factor
    if gating.shared:
        shared = torch.arange(len(router), len(router) + gating.shared, device=x.device).expand(len(x), -1)
        experts, weights = torch.cat([experts, shared], 1), F.pad(weights, (0, gating.shared), value=1.0)
    return Routes(experts.int(), weights)
