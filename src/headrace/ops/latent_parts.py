"""What the definitions of MLA and the indexer share: a cache with one head, and attention that can be merged."""

import torch
from torch import Tensor

from headrace.ops.step import Step

_QUERY_TILE = 128  # bounds the scores held at once


def merge_attention(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Join attention over two disjoint sets of keys. A set with no keys has lse -inf, and any output."""
    total = torch.logaddexp(lse, other_lse)

    def share(part: Tensor, part_lse: Tensor) -> Tensor:
        return torch.where(part_lse[..., None] == -torch.inf, 0, part * (part_lse - total).exp()[..., None])

    return share(out, lse) + share(other, other_lse), total


def attend(q: Tensor, keys: Tensor, values: Tensor, scale: float, position: int) -> tuple[Tensor, Tensor]:
    """Query i of [tokens, heads, width] sees the keys up to `position + i`. Keys have heads, or are shared."""
    outs, lses, keys, values = [], [], keys.float(), values.float()
    for first in range(0, len(q), _QUERY_TILE):
        scores = q[first : first + _QUERY_TILE].transpose(0, 1).float() * scale @ keys.mT
        if position + first + 1 < scores.shape[2]:
            future = torch.ones_like(scores[0], dtype=torch.bool).triu_(position + first + 1)
            scores.masked_fill_(future, -torch.inf)
        lses.append(scores.logsumexp(2).T)
        outs.append((scores.softmax(2) @ values).transpose(0, 1))
    return torch.cat(outs), torch.cat(lses)


def write_cache(cache: Tensor, step: Step, rows: Tensor) -> None:
    cache[step.slots // cache.shape[2], 0, step.slots % cache.shape[2]] = rows


def read_cache(cache: Tensor, step: Step, request: int, start: int, end: int) -> Tensor:
    size = cache.shape[2]
    pages = step.page_table[request, start // size : -(-end // size)]
    return cache[pages, 0].flatten(0, 1)[start % size :][: end - start]
