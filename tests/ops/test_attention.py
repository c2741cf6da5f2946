import pytest
import torch
from support.steps import DEVICE, DTYPES, Batch, assert_close, assert_same_cache, randn, rope_table

from headrace import ops
from headrace.backends.triton.backend import KERNELS

BATCHES = {
    "decodes around page ends": [(0, 1), (3, 1), (4, 1), (5, 1), (70, 1)],
    "one decode split into parts": [(1100, 1)],
    "a long decode among short ones": [(2, 1), (900, 1), (255, 1), (256, 1)],
    "prefills": [(0, 2), (0, 75)],
    "mixed": [(9, 1), (300, 1), (66, 50), (1, 3), (0, 20)],
    "an extend whose first tile misses a part": [(1000, 50)],
}


def spec_for(heads, width, dtype, qk_norm, positions=1200):
    norms = [ops.Norm(1 + randn(width, dtype=dtype, scale=0.2), 1e-6) for _ in range(2 * qk_norm)]
    return ops.GqaSpec(heads, 0.2, rope_table(positions, width), *norms)


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(
    "heads, kv_heads, width, page_size, qk_norm, padded, dtype",
    [(6, 2, 24, 4, True, True, DTYPES[0]), (2, 2, 64, 64, False, False, DTYPES[1])],
)
def test_gqa_attention(name, heads, kv_heads, width, page_size, qk_norm, padded, dtype):
    batch, spec = Batch(BATCHES[name], page_size), spec_for(heads, width, dtype, qk_norm)
    step, tokens = batch.kernel_step(padded), batch.shape.tokens
    cache, expected_cache = batch.cache(kv_heads, 2 * width, dtype), batch.cache(kv_heads, 2 * width, dtype)
    for _ in range(2):  # The second layer reuses the work list and its counters.
        qkv = randn(step.shape.tokens, (heads + 2 * kv_heads) * width, dtype=dtype)
        qkv[tokens:] = torch.nan
        expected = ops.gqa_attention.reference(qkv[:tokens], expected_cache, spec, batch.step())
        assert_close(KERNELS["gqa_attention"](qkv, cache, spec, step)[:tokens], expected)
        assert_same_cache(cache, expected_cache)


def test_offsets_past_two_to_the_31():
    """Only the pages in use are ever touched, so on a CPU the cache takes no real memory."""
    dtype, page_elements = torch.float16, 2**22
    batch, spec = Batch([(0, 20), (0, 1)], page_size=16, first_page=520), spec_for(2, 32, dtype, False)
    memory = torch.empty(batch.num_pages * page_elements, dtype=dtype, device=DEVICE)
    cache = memory.as_strided((batch.num_pages, 1, 16, 64), (page_elements, page_elements, 64, 1))
    qkv = randn(21, 4 * 32, dtype=dtype)
    compact = batch.cache(1, 64, dtype)
    expected = ops.gqa_attention.reference(qkv, compact, spec, batch.step())
    assert_close(KERNELS["gqa_attention"](qkv, cache, spec, batch.kernel_step()), expected)
    full_page = batch.pages[1][0]
    assert full_page * page_elements > 2**31
    assert_close(cache[full_page], compact[full_page])


def test_a_draft_sees_the_keys_of_entries_that_run_after_it():
    batch, spec = Batch([(9, 3)]), spec_for(2, 32, torch.float32, True)
    whole, qkv, cache = batch.step(), randn(3, 4 * 32), batch.cache(1, 64, torch.float32)
    expected = ops.gqa_attention.reference(qkv, batch.cache(1, 64, torch.float32), spec, whole)
    positions, entries = whole.positions.flip(0), torch.arange(4, dtype=torch.int32, device=DEVICE)
    by_entry = entries, entries[:3], positions + 1, whole.page_table.repeat(3, 1)
    step = ops.Step(
        ops.StepShape(3, 3, 0), whole.tokens, positions, whole.slots.flip(0), *by_entry, [], [], has_drafts=True
    )
    assert_close(KERNELS["gqa_attention"](qkv.flip(0), cache, spec, step), expected.flip(0))
