"""What the definitions of attention share: results that can be merged, and a cache with one head."""

import torch
from torch import Tensor

from headrace.ops.cache_rows import decode_rows, encode_rows
from headrace.ops.step import Step

_QUERY_TILE = 128  # bounds the scores held at once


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


def write_cache(cache: Tensor, step: Step, rows: Tensor, part: int) -> None:
    """An FP8 cache rounds the first `part` columns."""
    slots = step.stored(step.slots)
    cache[slots // cache.shape[2], 0, slots % cache.shape[2]] = encode_rows(step.stored(rows), cache, part)


def read_cache(cache: Tensor, step: Step, request: int, start: int, end: int, dtype: torch.dtype, part: int) -> Tensor:
    size = cache.shape[2]
    pages = step.page_table[request, start // size : -(-end // size)]
    return decode_rows(cache[pages, 0].flatten(0, 1)[start % size :][: end - start], dtype, part)
