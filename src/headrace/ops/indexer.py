"""The lightning indexer, which chooses the tokens that each query of sparse attention may see."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.ops.attention_parts import context_slots, query_tiles, read_cache, read_spans, write_cache
from headrace.ops.dispatch import Op
from headrace.ops.mla_absorbed import Absorbed
from headrace.ops.norm import Norm
from headrace.ops.rope import rotate
from headrace.ops.step import Step


class IndexerSpec(NamedTuple):
    top_k: int
    key_norm: Norm  # a LayerNorm, with weights in fp32 whatever the model's dtype
    rope: Tensor  # covers the first dimensions of a head


@Op
def index_preprocess(queries: Tensor, inputs: Tensor, cache: Tensor, spec: IndexerSpec, step: Step) -> Tensor:
    """Caches every token's index key, and rotates the queries: [tokens, heads * width] -> [tokens, heads, width].

    `inputs` is [tokens, key | a weight for each head].
    """
    norm = spec.key_norm
    width = len(norm.weight)
    keys = F.layer_norm(inputs[:, None, :width].float(), (width,), eps=norm.eps) * norm.weight
    if norm.bias is not None:
        keys += norm.bias
    keys = rotate(keys, spec.rope, step.positions)
    write_cache(cache, step.slots, keys.to(inputs.dtype), width)
    return rotate(queries.unflatten(1, (-1, width)), spec.rope, step.positions)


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
    _, num_heads, width = queries.shape
    head_weights = inputs[:, width:]
    chosen = step.slots.new_full((absorbed.tokens, spec.top_k), -1)
    for span in read_spans(step)[: absorbed.requests]:
        slots = context_slots(cache, step, span)
        keys = read_cache(cache, slots, queries.dtype, width)[:, 0].float()
        key_positions = torch.arange(span.end, device=cache.device)
        for tile in query_tiles(span.tokens, num_heads * span.end):
            offsets = torch.arange(tile.start, tile.stop, device=cache.device) - span.tokens.start
            is_future = key_positions > (span.start + offsets)[:, None]
            scores = _index_scores(queries[tile], keys, head_weights[tile])
            scores.masked_fill_(is_future, -torch.inf)
            best = _top_positions(scores, spec.top_k)
            columns = slice(0, best.shape[1])
            chosen[tile, columns] = slots[best].masked_fill(is_future.gather(1, best), -1)
            if found:
                found_scores, found_keys = found
                found_scores[tile, columns] = scores.gather(1, best)
                found_keys[tile, columns] = best
    return chosen


def _index_scores(queries: Tensor, keys: Tensor, head_weights: Tensor) -> Tensor:
    """[tokens, keys]: the weighted sum over heads of `relu(query . key)`.

    The paper's constant factor is left out, as it cannot change the order.
    """
    by_head = torch.einsum("thd,sd->ths", queries.float(), keys).relu_()
    scores = torch.einsum("th,ths->ts", head_weights.float(), by_head)
    # A NaN is chosen, so that it reaches the logits and the request fails openly.
    return scores.masked_fill(scores.isnan(), torch.inf)


def _top_positions(scores: Tensor, k: int) -> Tensor:
    """The positions of each row's k best scores, in ascending order."""
    best_first = scores.argsort(dim=1, descending=True, stable=True)
    return best_first[:, :k].sort(dim=1).values
