"""Reorders the blocks of a token-major cache, such as a host engine's, after a pull from several sources."""

from torch import Tensor

from headrace.ops.dispatch import Op


@Op
def transpose_kv_cache_by_block(k_caches: list[Tensor], v_caches: list[Tensor], blocks: Tensor, sources: int) -> None:
    """In place, on contiguous caches of [blocks, block size, heads, width]. No block may be listed twice.

    A listed block holds one piece from each source, [sources, block size, heads / sources, width], and comes
    to hold [block size, heads, width].
    """
    for cache in (*k_caches, *v_caches):
        pieces = cache[blocks].view(len(blocks), sources, cache.shape[1], -1)
        cache[blocks] = pieces.transpose(1, 2).reshape(len(blocks), *cache.shape[1:])
