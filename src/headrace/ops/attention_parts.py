"""What the references of attention share: softmax attention itself, and access to a paged cache.

A cache is [pages, KV heads, page size, row]. A token's slot is `page * page size + offset`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.ops.cache_rows import decode_rows, encode_rows
from headrace.ops.step import Span, Step

MAX_SCORES = 2**22  # Queries are taken in tiles with this many scores, which bounds memory on a long prompt.


def query_tiles(tokens: slice, scores_per_query: int) -> Iterator[slice]:
    """Cut a range of queries into tiles of at most MAX_SCORES scores, or of one query if that has more."""
    size = max(MAX_SCORES // max(scores_per_query, 1), 1)
    for first in range(tokens.start, tokens.stop, size):
        yield slice(first, min(first + size, tokens.stop))


def first_visible(position: int, window: int) -> int:
    """The first key that the query at this position sees. A window of 0 has no limit."""
    return max(position - window + 1, 0) if window else 0


def attend(
    q: Tensor, keys: Tensor, values: Tensor, *, scale: float, position: int, window: int = 0
) -> tuple[Tensor, Tensor]:
    """Causal attention in fp32, in which query i sees the keys up to `position + i`, or the last `window` of them.

    `q` is [tokens, heads, width], and `keys` and `values` are [length, KV heads, width]. Returns the output and
    the log-sum-exps, [tokens, heads]. A query that sees no key gets a log-sum-exp of -inf, and any output.
    """
    num_tokens, num_heads, _ = q.shape
    length, num_kv_heads, _ = keys.shape
    q = q.unflatten(1, (num_kv_heads, -1))
    keys = keys.float()
    values = values.float()
    out = values.new_empty(num_tokens, num_heads, values.shape[2])
    lses = values.new_empty(num_tokens, num_heads)
    for tile in query_tiles(slice(0, num_tokens), num_heads * length):
        first_key = first_visible(position + tile.start, window)
        visible = slice(first_key, min(max(position + tile.stop, 0), length))
        query_positions = position + torch.arange(tile.start, tile.stop, device=q.device)
        distances = query_positions[:, None] - torch.arange(visible.start, visible.stop, device=q.device)
        is_hidden = distances < 0
        if window:
            is_hidden |= distances >= window
        # t: query, s: key, h: KV head, g: query head within its group, d: width
        scores = torch.einsum("thgd,shd->hgts", q[tile].float() * scale, keys[visible])
        scores.masked_fill_(is_hidden, -torch.inf)
        out[tile] = torch.einsum("hgts,shd->thgd", scores.softmax(-1), values[visible]).flatten(1, 2)
        lses[tile] = scores.logsumexp(-1).flatten(0, 1).T
    return out, lses


def read_spans(step: Step) -> list[Span]:
    """Each request's tokens and keys, read from the device as a kernel reads them.

    Under context parallelism a decode's span counts only this rank's keys, of which there may be none.
    """
    query_starts = step.query_starts.tolist()
    spans = []
    for request, length in enumerate(step.lengths.tolist()):
        first, stop = query_starts[request : request + 2]
        spans.append(Span(request, slice(first, stop), start=length - (stop - first), end=length))
    return spans


def context_slots(cache: Tensor, step: Step, span: Span, first_key: int = 0) -> Tensor:
    """The slots of a request's keys from `first_key` on, in order of position."""
    page_size = cache.shape[2]
    positions = torch.arange(first_key, span.end, dtype=torch.int32, device=cache.device)
    return step.page_table[span.request, positions // page_size] * page_size + positions % page_size


def read_cache(cache: Tensor, slots: Tensor, dtype: torch.dtype, *parts: int) -> Tensor:
    """The rows in these slots, [slots, KV heads, width]. `parts` is as for `encode_rows`."""
    page_size = cache.shape[2]
    return decode_rows(cache[slots // page_size, :, slots % page_size], dtype, *parts)


def write_cache(cache: Tensor, slots: Tensor, rows: Tensor, *parts: int) -> None:
    """Store [tokens, KV heads, width], leaving out the tokens whose slot is negative."""
    page_size = cache.shape[2]
    has_slot = slots >= 0
    slots = slots[has_slot]
    cache[slots // page_size, :, slots % page_size] = encode_rows(rows[has_slot], cache, *parts)
