"""The lightning indexer, which chooses the tokens that each query of sparse attention may see."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.attention_parts import read_cache, write_cache
from headrace.ops.dispatch import Op
from headrace.ops.mla_absorbed import Absorbed
from headrace.ops.norm import Norm
from headrace.ops.rope import rotate
from headrace.ops.step import Step

_SCORES_AT_ONCE = 2**24


class IndexerSpec(NamedTuple):
    top_k: int
    key_norm: Norm  # a LayerNorm
    rope: Tensor  # covers the first dimensions of a head


@Op
def index_preprocess(queries: Tensor, inputs: Tensor, cache: Tensor, spec: IndexerSpec, step: Step) -> Tensor:
    """Caches every token's index key, and rotates the queries: [tokens, heads * width] -> [tokens, heads, width].

    `inputs` is [tokens, key | a weight for each head].
    """
    width, norm = spec.key_norm.weight.shape[0], spec.key_norm
    keys = F.layer_norm(inputs[:, None, :width], (width,), norm.weight, norm.bias, norm.eps)
    write_cache(cache, step, _rotate_start(keys, spec.rope, step)[:, 0], width)
    return _rotate_start(queries.unflatten(1, (-1, width)), spec.rope, step)


@Op
def lightning_index(
    queries: Tensor,
    inputs: Tensor,
    cache: Tensor,
    spec: IndexerSpec,
    step: Step,
    absorbed: Absorbed,
    found: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The slots chosen for the absorbed tokens, [tokens, top_k]; `found` gets their scores and key numbers.

    A query with n keys gets min(top_k, n) slots in order of position, then -1. Of equal scores the earliest wins.
    """
    size, width = cache.shape[2], queries.shape[2]
    weights = inputs[:, None, width:]
    chosen = step.slots.new_full((absorbed.tokens, spec.top_k), -1)
    for span in (span for span in list(step.spans())[: absorbed.requests] if span.end):
        keys = read_cache(cache, step, span.request, 0, span.end, queries.dtype, width).float()
        positions = torch.arange(span.end, device=keys.device)
        slots = (step.page_table[span.request, positions // size] * size + positions % size).int()
        tile = max(_SCORES_AT_ONCE // (span.end * queries.shape[1]), 1)
        for first in range(span.tokens.start, span.tokens.stop, tile):
            tokens = slice(first, min(first + tile, span.tokens.stop))
            # The paper's constant factor is left out: it cannot change the order.
            scores = (weights[tokens].float() @ (queries[tokens].float() @ keys.T).relu_())[:, 0]
            # A NaN is chosen, so that it reaches the logits and the request fails openly.
            for token, row in enumerate(scores.nan_to_num_(torch.inf, torch.inf, -torch.inf), first):
                best = _top_positions(row[: span.start + token - span.tokens.start + 1], spec.top_k)
                chosen[token, : len(best)] = slots[best]
                if found:
                    found[0][token, : len(best)], found[1][token, : len(best)] = row[best], best
    return chosen


def _rotate_start(x: Tensor, table: Tensor, step: Step) -> Tensor:
    return torch.cat([rotate(x[..., : table.shape[1]], table, step), x[..., table.shape[1] :]], -1)


def _top_positions(scores: Tensor, k: int) -> Tensor:
    bound = scores.topk(min(k, len(scores)), sorted=False).values.min()
    above, tied = scores > bound, scores == bound
    return (above | tied & (tied.cumsum(0) <= k - above.sum())).nonzero()[:, 0]
