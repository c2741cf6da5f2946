import random

import pytest
import torch
from support.steps import Batch


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("padded", [False, True])
def test_kernel_and_both_paths_of_the_reference_agree_field_by_field(kernels, seed, padded):
    rng = random.Random(seed)
    counts = [[1], [2, 7, 600], [1, 1, 2, 9]][seed % 3]
    requests = [(rng.choice([0, 1, 3, 4, 5, 700]), rng.choice(counts)) for _ in range(rng.randint(1, 6))]
    batch, twin = Batch(requests, page_size=1 + seed % 4), Batch(requests, page_size=1 + seed % 4)
    expected, step = twin.step(), batch.kernel_step(padded, kernels)
    tokens, size = batch.shape.tokens, batch.rows.page_size
    positions = [(index, p) for index, span in enumerate(expected.spans()) for p in range(span.start, span.end)]
    assert expected.tokens.tolist() == [batch.tokens[index][p] for index, p in positions]
    assert expected.slots.tolist() == [batch.pages[index][p // size] * size + p % size for index, p in positions]
    for name in ("tokens", "positions", "slots", "query_starts", "last_tokens", "lengths"):
        assert torch.equal(getattr(step, name)[: len(getattr(expected, name))], getattr(expected, name)), name
    for index, (row, pages) in enumerate(zip(batch.plan.rows, batch.pages)):
        for table in (step.page_table[index], expected.page_table[index], batch.rows.pages[row]):
            assert table[: len(pages)].tolist() == pages
    assert (step.slots[tokens:] == -1).all() and (step.lengths[len(requests) :] == 0).all()
    assert (step.query_starts[len(requests) :] == tokens).all()
