"""The paths of Triton's attention that depend on the card or the cache: tiles, many splits, FP8 and the shortlist."""

import pytest
import torch
from support.steps import DEVICE, Batch, assert_accurate, assert_close, randn, rope_table

from headrace import ops
from headrace.backends.triton import indexer_top_k, mla_absorbed, mla_expanded
from headrace.backends.triton.backend import KERNELS
from headrace.backends.triton.launch import hardware
from headrace.backends.triton.tiles import attention as tiles
from headrace.backends.triton.tiles.tunable import using_choices, watching_entries
from headrace.ops.cache_rows import encode_rows

BF16 = torch.bfloat16
ROPE = 16


def to_fp8(cache, *parts):
    return encode_rows(cache, cache.new_empty(0, dtype=torch.uint8), *parts)


def latent_queries(tokens, heads, latent, *, nope=16, dtype=BF16):
    return ops.MlaQueries(
        absorbed=randn(tokens, heads, latent, dtype=dtype),
        nope=randn(tokens, heads, nope + ROPE, dtype=dtype)[..., :nope],
        rope=randn(tokens, heads, ROPE, dtype=dtype),
        index_queries=None,
        index_inputs=None,
    )


def written_cache(batch, width, dtype=BF16):
    """A cache that holds the step's own tokens too."""
    cache = batch.cache(1, width, dtype)
    slots = batch.step().slots
    page_size = cache.shape[2]
    cache[slots // page_size, 0, slots % page_size] = randn(len(slots), width, dtype=dtype)
    return cache


def check_gqa(requests, *, width=32, fp8=False):
    batch = Batch(requests, page_size=64)
    spec = ops.GqaSpec(3, 0.2, rope_table(max(batch.lengths), width))
    qkv = randn(batch.shape.tokens, 5 * width, dtype=BF16)
    cache = batch.cache(1, 2 * width, BF16)
    if fp8:
        cache = to_fp8(cache, width, width)
    expected = ops.gqa_attention.reference(qkv, cache.clone(), spec, batch.step())
    assert_close(KERNELS["gqa_attention"](qkv, cache, spec, batch.kernel_step()), expected)


def check_absorbed(requests, *, heads=3, latent=32, fp8=False):
    batch = Batch(requests, page_size=64)
    cache = written_cache(batch, latent + ROPE)
    if fp8:
        cache = to_fp8(cache, latent)
    arguments = latent_queries(batch.shape.tokens, heads, latent), cache, latent**-0.5
    lses = torch.full((2, batch.shape.tokens, heads), -torch.inf, device=DEVICE)
    expected = ops.absorbed_attention.reference(*arguments, batch.step(), len(requests), None, lses[0])
    actual = KERNELS["absorbed_attention"](*arguments, batch.kernel_step(), len(requests), None, lses[1])
    assert_close(actual, expected)
    torch.testing.assert_close(lses[1], lses[0], atol=1e-3, rtol=0)


def check_expanded(requests, *, value=16, chunk=1000, dtype=BF16):
    batch = Batch(requests, page_size=64)
    key_up = randn(2, 32, 16, dtype=dtype, scale=0.2)
    value_up = randn(2, value, 32, dtype=dtype, scale=0.2)
    weights = ops.MlaWeights(None, None, None, None, None, key_up, value_up, None)
    q = latent_queries(batch.shape.tokens, 2, 32, dtype=dtype)
    arguments = q, written_cache(batch, 32 + ROPE, dtype), weights, 0.2
    first = batch.shape.decodes
    expected, actual = key_up.new_zeros(2, batch.shape.tokens, 2, value)
    ops.expanded_attention.reference(*arguments, batch.step(), first, chunk, expected)
    KERNELS["expanded_attention"](*arguments, batch.kernel_step(), first, chunk, actual)
    assert_close(actual, expected)


def check_indexer(requests, *, fp8=False):
    """Scores are compared too, which `found` returns."""
    batch = Batch(requests, page_size=64)
    tokens = batch.shape.tokens
    cache = written_cache(batch, 32)
    if fp8:
        cache = to_fp8(cache, 32)
    spec = ops.IndexerSpec(9, None, None)
    arguments = randn(tokens, 30, 32, dtype=BF16), randn(tokens, 32 + 30, dtype=BF16), cache, spec
    absorbed = ops.Absorbed(len(requests), tokens)
    scores = torch.zeros(2, tokens, 9, device=DEVICE)
    keys = torch.zeros_like(scores, dtype=torch.int32)
    expected = ops.lightning_index.reference(*arguments, batch.step(), absorbed, (scores[0], keys[0]))
    actual = KERNELS["lightning_index"](*arguments, batch.kernel_step(), absorbed, (scores[1], keys[1]))
    assert torch.equal(actual, expected) and torch.equal(keys[1], keys[0])
    assert_close(scores[1], scores[0])


CHECKS = {
    tiles.GQA_DECODE: lambda: check_gqa([(300, 1)]),
    tiles.GQA_PREFILL: lambda: check_gqa([(250, 12)]),
    tiles.GQA_PREFILL_FP8: lambda: check_gqa([(150, 9)], fp8=True),
    tiles.GQA_PREFILL_256: lambda: check_gqa([(70, 12)], width=256),
    tiles.GQA_PREFILL_256_FP8: lambda: check_gqa([(40, 5)], width=256, fp8=True),
    tiles.MLA_ABSORBED_SHORT: lambda: check_absorbed([(150, 1)]),
    tiles.MLA_ABSORBED_TALL: lambda: check_absorbed([(100, 30)]),
    tiles.MLA_ABSORBED_TALL_FP8: lambda: check_absorbed([(100, 9)], fp8=True),
    tiles.MLA_EXPANDED: lambda: check_expanded([(70, 70)]),
    tiles.MLA_EXPANDED_WIDE: lambda: check_expanded([(20, 70)], value=136),
    tiles.INDEXER: lambda: check_indexer([(200, 1), (20, 5)]),
}


@pytest.mark.parametrize("entry", CHECKS, ids=lambda entry: entry.name)
def test_every_candidate_tile_is_right(entry):
    for option in entry.options:
        with using_choices({entry.name: option}), watching_entries() as read:
            CHECKS[entry]()
        assert entry in read


@pytest.mark.parametrize("keys, heads, latent", [(380, 16, 512), (1100, 16, 512), (4200, 3, 32)])
def test_many_splits_share_out_their_merge(monkeypatch, keys, heads, latent):
    """They are 6, 18 and 66 splits of 64 keys: one for each size of piece, and more than are read at once."""
    monkeypatch.setattr(mla_absorbed, "hardware", lambda: hardware()._replace(num_sms=keys // 64 + 1))
    check_absorbed([(keys, 1)], heads=heads, latent=latent)


def test_a_split_gqa_prefill_is_merged():
    check_gqa([(2100, 3)])


def test_expanded_attention_splits_a_long_context_over_several_rounds():
    """The last round has too few keys for the second split, and so has the whole of the short request."""
    requests = [(5, 1), (2100, 4), (0, 3)]
    spans = list(Batch(requests).step().spans())[1:]
    assert mla_expanded._count_splits(spans, 2, tiles.MLA_EXPANDED_FP32) == 2
    check_expanded(requests, chunk=1050, dtype=torch.float32)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_gqa_on_an_fp8_cache_keeps_bf16s_range(size):
    """The products are in fp16, which holds neither these queries nor these values."""
    batch = Batch([(100, 1), (70, 5)], page_size=64)
    spec = ops.GqaSpec(2, 0.2, rope_table(128, 32))
    sizes = torch.tensor([size, size, 1 / size, size], device=DEVICE).repeat_interleave(32)
    qkv = (randn(6, 4 * 32) * sizes).to(BF16)
    rows = batch.cache(1, 64, torch.float32) * sizes[64:]
    rows[:, :, ::3, 32:] *= 50  # Values of several scales meet in each tile.
    cache = to_fp8(rows.to(BF16), 32, 32)
    actual = KERNELS["gqa_attention"](qkv, cache, spec, batch.kernel_step())
    expected = ops.gqa_attention.reference(qkv, cache, spec, batch.step())
    assert_close(actual, expected)


@pytest.mark.parametrize("size", [1e-7, 1e7])
def test_absorbed_attention_on_an_fp8_cache_keeps_bf16s_range(size):
    batch = Batch([(150, 1), (70, 5)], page_size=64)
    q = latent_queries(6, 3, 32)
    q = q._replace(absorbed=q.absorbed / size)
    rows = written_cache(batch, 32 + ROPE)
    rows[..., :32] *= size
    rows[:, :, ::3, :32] /= 20
    arguments = q, to_fp8(rows, 32), 0.2
    exact = ops.absorbed_attention.reference(*arguments, batch.step(), 2, None).float()
    assert_accurate(KERNELS["absorbed_attention"](*arguments, batch.kernel_step(), 2, None), exact)


def test_the_indexer_on_an_fp8_cache():
    check_indexer([(200, 1), (20, 3)], fp8=True)


SCORES = {
    "random": lambda n: randn(n),
    "rising": lambda n: torch.arange(n, device=DEVICE).float(),
    "ties within the shortlist": lambda n: (randn(n) * 5).round(),
    "ties that overflow it": lambda n: (randn(n) > 0).float(),
    "the best all in a few groups": lambda n: randn(n) + 9 * (torch.arange(n, device=DEVICE) % 128 < 20),
    "infinities": lambda n: torch.where(randn(n) > 2, torch.inf, -torch.inf),
}


@pytest.mark.parametrize("name", SCORES)
def test_a_shortlist_made_by_several_programs_gives_the_exact_top_k(monkeypatch, name):
    monkeypatch.setattr(indexer_top_k, "SHORTLIST", 64)
    batch = Batch([(63, 1), (64, 1), (700, 1)], page_size=8)
    scores = torch.stack([SCORES[name](704) for _ in batch.lengths])
    chosen = torch.empty(3, 32, dtype=torch.int32, device=DEVICE)
    found_scores = torch.empty_like(chosen, dtype=torch.float32)
    found_keys = torch.empty_like(chosen)
    found = found_scores, found_keys
    indexer_top_k.choose_slots(scores, batch.kernel_step(), chosen, slab_start=0, page_size=8, found=found)
    for query, (length, pages) in enumerate(zip(batch.lengths, batch.pages)):
        best = scores[query, :length].argsort(descending=True, stable=True)[:32].sort().values
        assert found_keys[query].tolist() == best.tolist()
        assert torch.equal(found_scores[query], scores[query, best])
        assert chosen[query].tolist() == [pages[key // 8] * 8 + key % 8 for key in best.tolist()]
