"""Joins attention over disjoint sets of keys."""

import torch
from torch import Tensor

from headrace.ops.dispatch import Op


@Op
def merge_parts(outs: Tensor, lses: Tensor) -> Tensor:
    """[parts, ..., width], with natural log-sum-exps in fp32. A part with no keys has -inf, and any output."""
    shares = (lses - lses.logsumexp(0)).exp()[..., None]
    return torch.where(lses[..., None] == -torch.inf, 0, outs * shares).sum(0).to(outs.dtype)
