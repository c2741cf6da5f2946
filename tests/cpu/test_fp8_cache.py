"""The CPU kernels write the very bytes of an FP8 row that the reference does, and read every one back."""

import pytest
import torch
from support.backends import cpu_kernels, cpu_targets
from support.steps import Batch

from headrace import ops
from headrace.ops.cache_rows import decode_rows

WIDTH = 36


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(cpu_targets())])
def kernels(request):
    torch.manual_seed(0)
    return cpu_kernels(request.param)


def attend_to_self(table, values):
    """Each token is a request of its own, so its output is its value as the cache gives it back."""
    batch = Batch([(0, 1)] * len(values))
    no_rotation = torch.cat([torch.ones(1, WIDTH // 2), torch.zeros(1, WIDTH // 2)], 1)
    row_bytes = ops.fp8_row_bytes((WIDTH, WIDTH), 0, values.dtype)
    cache = torch.full((batch.num_pages, 1, 4, row_bytes), 255, dtype=torch.uint8)
    qkv = torch.cat([torch.zeros_like(values), torch.ones_like(values), values], 1)
    step = batch.step()
    with ops.using_kernels(table):
        out = ops.gqa_attention(qkv, cache, ops.GqaSpec(1, 1.0, no_rotation), step)
    return out, cache[step.slots // 4, 0, 0]


def test_rows_are_the_references_bytes(kernels):
    # Every FP8 value, and every tie between two, beside a peak that makes the scale 1.
    exact = torch.arange(127, dtype=torch.uint8).view(ops.FP8).float()[:-1]
    edges = torch.cat([exact, (exact[1:] + exact[:-1]) / 2])
    edges = torch.cat([edges, -edges])
    edges = torch.nn.functional.pad(edges, (0, -len(edges) % (WIDTH - 1))).view(-1, WIDTH - 1)
    edges = torch.nn.functional.pad(edges, (0, 1), value=416.0)
    spread = torch.randn(40, WIDTH) * 2.0 ** torch.randint(-12, 3, (40, WIDTH)) * 2.0 ** torch.randint(-6, 6, (40, 1))
    values = torch.cat([edges, spread, torch.zeros(1, WIDTH)]).to(kernels.dtype)

    out, rows = attend_to_self(kernels.table, values)
    _, expected_rows = attend_to_self(ops.NO_KERNELS, values)
    assert torch.equal(rows, expected_rows)
    assert torch.equal(out, decode_rows(rows, kernels.dtype, WIDTH, WIDTH)[:, WIDTH:])


@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_is_not_hidden(kernels, broken):
    values = torch.randn(3, WIDTH).to(kernels.dtype)
    values[1, 3] = broken
    out, _ = attend_to_self(kernels.table, values)
    assert out.isfinite().all(1).tolist() == [True, False, True]
