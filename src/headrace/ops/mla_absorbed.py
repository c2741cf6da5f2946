"""Absorbed MLA: the up-projections move to the query and the output, so attention runs on the cached latents."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.ops.attention_parts import attend, context_slots, read_cache, read_spans
from headrace.ops.dispatch import Op
from headrace.ops.mla_preprocess import MlaQueries
from headrace.ops.step import Step


class Absorbed(NamedTuple):
    """How many of a step's requests, and so of its tokens, take the absorbed form. They come first."""

    requests: int
    tokens: int


def choose_absorbed(step: Step, latent: int, expanded: int, top_k: int | None) -> Absorbed:
    """Divide a step between the two forms at least cost. A head's key and value together are `expanded` wide."""
    if not step.counts or not step.shape.prefills:
        return Absorbed(step.shape.requests, step.shape.tokens)
    spans = list(step.spans())
    # Decodes gain nothing from expansion, and a sparse query has no keys in common with its neighbours.
    sparse = [span.request + 1 for span in spans if top_k and span.end > top_k]
    least = max([step.shape.decodes, *sparse])
    savings = [absorption_saving(span.start, span.end, latent, expanded) for span in spans[least:]]
    totals = [0, *accumulate(savings)]
    requests = least + totals.index(max(totals))
    return Absorbed(requests, sum(step.counts[:requests]))


def absorption_saving(start: int, end: int, latent: int, expanded: int) -> int:
    """Multiply-adds a head saves by absorbing; negative past about 170 new tokens on DeepSeek's sizes."""
    pairs = (end - start) * (start + end) // 2
    return start * latent * expanded - pairs * (2 * latent - expanded)


@Op
def absorbed_attention(
    q: MlaQueries,
    cache: Tensor,
    scale: float,
    step: Step,
    requests: int,
    chosen: Tensor | None,
    lses: Tensor | None = None,
) -> Tensor:
    """[absorbed tokens, heads, latent] for the first `requests`, over all earlier tokens or the `chosen` slots.

    `lses`, if given, starts as -inf and gets the log-sum-exp of each query that has keys. A query may have none.
    """
    num_tokens, _, latent = q.absorbed.shape
    queries = torch.cat([q.absorbed, q.rope[:num_tokens]], dim=2)
    out = torch.empty_like(q.absorbed)

    def attend_to(slots: Tensor, tokens: slice, position: int) -> None:
        keys = read_cache(cache, slots, out.dtype, latent).float()
        values = keys[..., :latent]
        out[tokens], lse = attend(queries[tokens], keys, values, scale=scale, position=position)
        if lses is not None:
            lses[tokens] = lse

    for span in read_spans(step)[:requests]:
        if chosen is None:
            attend_to(context_slots(cache, step, span), span.tokens, position=span.start)
        else:
            for token in range(span.tokens.start, span.tokens.stop):
                slots = chosen[token, chosen[token] >= 0]
                attend_to(slots, slice(token, token + 1), position=len(slots) - 1)
    return out
