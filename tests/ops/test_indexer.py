import pytest
import torch
from support.steps import Batch, assert_close, assert_same_cache, randn, rope_table

from headrace import ops

HEADS, WIDTH = 5, 20


class Indexer:
    """A batch after the preprocess of these kernels, padded, or else after the reference's."""

    def __init__(self, kernels, requests, *, top_k, dtype, head_weights=None, page=4, heads=HEADS, width=WIDTH):
        torch.manual_seed(0)
        self.batch = Batch(requests, page)
        self.tokens = self.batch.shape.tokens
        self.cache = self.batch.cache(1, width, dtype)
        norm = ops.Norm(randn(width, dtype=dtype), 1e-6, randn(width, dtype=dtype))
        self.spec = ops.IndexerSpec(top_k, norm, rope_table(max(self.batch.lengths), 12))
        self.step = self.batch.kernel_step(padded=True, kernels=kernels) if kernels else self.batch.step()
        self.table = kernels.table if kernels else ops.NO_KERNELS
        size = self.step.shape.tokens
        queries = randn(self.tokens + 3, heads * width, dtype=dtype)[:size]
        self.inputs = randn(self.tokens + 3, width + heads, dtype=dtype)[:size]
        if head_weights is not None:
            self.inputs[:, width:] = head_weights
        with ops.using_kernels(self.table):
            self.queries = ops.index_preprocess(queries, self.inputs, self.cache, self.spec, self.step)

    def choose(self, absorbed=None, found=None):
        absorbed = absorbed or ops.Absorbed(self.step.shape.requests, self.step.shape.tokens)
        with ops.using_kernels(self.table):
            chosen = ops.lightning_index(self.queries, self.inputs, self.cache, self.spec, self.step, absorbed, found)
        return chosen[: self.tokens]


@pytest.mark.parametrize(
    "requests, sizes",
    [
        ([(5, 1), (6, 1), (7, 1), (0, 1), (150, 20), (0, 9)], {"top_k": 7}),
        ([(9000, 1), (300, 2)], {"top_k": 200, "page": 128}),
        ([(400, 1), (30, 1)], {"top_k": 50, "page": 64, "heads": 64, "width": 128}),
    ],
)
def test_kernel_chooses_what_the_reference_does(kernels_in, monkeypatch, requests, sizes):
    monkeypatch.setattr("headrace.backends.triton.indexer.SCORES_AT_ONCE", 45_000)
    monkeypatch.setattr("headrace.backends.cpu.indexer.SCORES_AT_ONCE", 2_500)
    kernels = kernels_in(torch.float32)
    actual = Indexer(kernels, requests, dtype=kernels.dtype, **sizes)
    expected = Indexer(None, requests, dtype=kernels.dtype, **sizes)
    assert_same_cache(actual.cache, expected.cache)
    assert_close(actual.queries[: actual.tokens], expected.queries)
    # A last bit of a 16-bit key could change the choice.
    expected.cache = actual.cache
    expected.queries = actual.queries[: actual.tokens]
    assert torch.equal(actual.choose(), expected.choose())


def test_the_scores_and_numbers_of_the_chosen_keys_are_reported(kernels_in):
    kernels = kernels_in(torch.float32)
    results = []
    for each in (kernels, None):
        indexer = Indexer(each, [(3, 1), (90, 1)], top_k=7, dtype=kernels.dtype)
        keys = indexer.step.slots.new_zeros(indexer.step.shape.tokens, 7)
        scores = keys.float()
        is_chosen = indexer.choose(found=(scores, keys)) >= 0
        results.append((keys[:2][is_chosen], scores[:2][is_chosen].to(kernels.dtype)))
    (keys, scores), (expected_keys, expected_scores) = results
    assert len(keys) == 4 + 7 and torch.equal(keys, expected_keys)
    assert_close(scores, expected_scores)


@pytest.mark.parametrize("head_weights", [0.0, torch.nan])
def test_ties_go_to_the_earliest_and_nothing_future_or_foreign_is_chosen(kernels, head_weights):
    for each in (kernels, None):
        indexer = Indexer(each, [(40, 1), (3, 6)], top_k=6, dtype=kernels.dtype, head_weights=head_weights)
        for request, position, row in zip([0] + [1] * 6, [40, *range(3, 9)], indexer.choose().tolist()):
            pages = indexer.batch.pages[request]
            assert row == [pages[p // 4] * 4 + p % 4 if p <= position else -1 for p in range(6)]


def test_keys_are_cached_even_when_no_query_needs_a_choice(kernels):
    for each in (kernels, None):
        indexer = Indexer(each, [(0, 5)], top_k=7, dtype=kernels.dtype)
        assert len(indexer.choose(ops.Absorbed(0, 0))) == 0
        assert indexer.cache.isfinite().sum() == 5 * WIDTH
