import pytest
import torch
from support.steps import DTYPES, Batch, assert_same_cache, randn, rope_table

from headrace import ops
from headrace.backends.triton import indexer as kernels

HEADS, WIDTH = 5, 20


def index(op, requests, top_k, dtype=torch.float32, weights=None, absorbed=None, page=4):
    torch.manual_seed(0)
    batch = Batch(requests, page)
    tokens, cache = batch.shape.tokens, batch.cache(1, WIDTH, dtype)
    norm = ops.Norm(randn(WIDTH, dtype=dtype), 1e-6, randn(WIDTH, dtype=dtype))
    spec = ops.IndexerSpec(top_k, norm, rope_table(max(batch.lengths), 12))
    queries, inputs = randn(tokens + 3, HEADS * WIDTH, dtype=dtype), randn(tokens + 3, WIDTH + HEADS, dtype=dtype)
    if weights is not None:
        inputs[:, WIDTH:] = weights
    step = batch.kernel_step(padded=True) if op == "kernel" else batch.step()
    size = step.shape.tokens
    absorbed = absorbed or ops.Absorbed(step.shape.requests, size)
    with ops.using_kernels(None if op == "kernel" else ops.NO_KERNELS):
        rotated = ops.index_preprocess(queries[:size], inputs[:size], cache, spec, step)
        return batch, cache, ops.lightning_index(rotated, inputs[:size], cache, spec, step, absorbed)[:tokens]


@pytest.mark.parametrize(
    "requests, top_k, page",
    [([(5, 1), (6, 1), (7, 1), (0, 1), (150, 20), (0, 9)], 7, 4), ([(9000, 1), (300, 2)], 200, 128)],
)
def test_kernel_chooses_what_the_reference_does(monkeypatch, requests, top_k, page):
    monkeypatch.setattr(kernels, "SCORES_AT_ONCE", 45_000)
    (_, cache, chosen), (_, expected_cache, expected) = (
        index(op, requests, top_k, page=page) for op in ("kernel", "reference")
    )
    assert_same_cache(cache, expected_cache)
    assert torch.equal(chosen, expected)


@pytest.mark.parametrize("op", ["kernel", "reference"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weights", [0.0, torch.nan])
def test_ties_go_to_the_earliest_and_nothing_future_or_foreign_is_chosen(op, dtype, weights):
    batch, _, chosen = index(op, [(40, 1), (3, 6)], 6, dtype, weights)
    for request, position, row in zip([0] + [1] * 6, [40, *range(3, 9)], chosen.tolist()):
        assert row == [batch.pages[request][p // 4] * 4 + p % 4 if p <= position else -1 for p in range(6)]


@pytest.mark.parametrize("op", ["kernel", "reference"])
def test_keys_are_cached_even_when_no_query_needs_a_choice(op):
    _, cache, chosen = index(op, [(0, 5)], 7, absorbed=ops.Absorbed(0, 0))
    assert len(chosen) == 0 and cache.isfinite().sum() == 5 * WIDTH
