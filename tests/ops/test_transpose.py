import pytest
import torch
from support.steps import DEVICE, randn

from headrace import ops
from headrace.backends.triton.backend import KERNELS


@pytest.mark.parametrize(
    "tokens, heads, width, sources", [(128, 4, 128, 4), (6, 6, 20, 3), (16, 4, 24, 2), (16, 2, 8, 1)]
)
def test_pieces_from_each_source_become_one_token_major_block(tokens, heads, width, sources):
    wanted = [randn(5, tokens, heads, width, dtype=torch.float16) for _ in range(6)]
    blocks = torch.tensor([4, 0, 2], device=DEVICE)
    for transpose in (ops.transpose_kv_cache_by_block.reference, KERNELS["transpose_kv_cache_by_block"]):
        caches = [cache.clone() for cache in wanted]
        for cache in caches:
            for block in blocks.tolist():
                pieces = [piece.flatten() for piece in cache[block].chunk(sources, 1)]
                cache[block] = torch.cat(pieces).view_as(cache[block])
        transpose(caches[:3], caches[3:], blocks, sources)
        assert all(map(torch.equal, caches, wanted))
