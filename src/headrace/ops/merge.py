"""Joins attention over disjoint sets of keys."""

import torch
from torch import Tensor

from headrace.ops.dispatch import Op


@Op
def merge_parts(outs: Tensor, lses: Tensor) -> Tensor:
    """Merge [parts, ..., width] by their natural log-sum-exps. A part with no keys has -inf, and any output."""
    weights = lses.softmax(0)[..., None]
    has_keys = (lses != -torch.inf)[..., None]
    return torch.where(has_keys, outs * weights, 0).sum(0).to(outs.dtype)
