import pytest
import torch
from support.steps import DEVICE, Batch, assert_accurate, assert_close, assert_same_cache, randn, rope_table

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
    "heads, kv_heads, width, page_size, qk_norm, padded",
    [(6, 2, 24, 4, True, True), (2, 2, 64, 64, False, False), (4, 1, 128, 64, True, True)],
)
def test_gqa_attention(kernels, name, heads, kv_heads, width, page_size, qk_norm, padded):
    dtype = kernels.dtype
    if kernels.interpreted and (width == 24) != (dtype is torch.float32):
        pytest.skip("the interpreter takes each shape in one dtype")
    batch, spec = Batch(BATCHES[name], page_size), spec_for(heads, width, dtype, qk_norm)
    step, tokens = batch.kernel_step(padded, kernels), batch.shape.tokens
    cache, expected_cache = batch.cache(kv_heads, 2 * width, dtype), batch.cache(kv_heads, 2 * width, dtype)
    for _ in range(2):  # The second layer reuses the work list and its counters.
        qkv = randn(step.shape.tokens, (heads + 2 * kv_heads) * width, dtype=dtype)
        qkv[tokens:] = torch.nan
        expected = ops.gqa_attention.reference(qkv[:tokens], expected_cache, spec, batch.step())
        assert_close(kernels.gqa_attention(qkv, cache, spec, step)[:tokens], expected)
        assert_same_cache(cache, expected_cache)


@pytest.mark.parametrize(
    "heads, kv_heads, width, page_size",
    [(9, 3, 64, 64), (32, 8, 128, 16), (7, 1, 80, 48), (2, 1, 256, 1024), (3, 3, 10, 1), (200, 1, 8, 5)],
)
def test_real_and_awkward_heads_on_long_contexts(kernels, heads, kv_heads, width, page_size):
    dtype = kernels.dtype
    if kernels.interpreted and (dtype is torch.float32 or width not in (80, 256)):
        pytest.skip("the interpreter takes the widths that no other test has, in one dtype")
    batch = Batch([(2100, 1), (511, 1), (512, 1), (450, 130), (0, 67)], page_size)
    spec = ops.GqaSpec(heads, 2 * width**-0.5, rope_table(2200, width))
    cache = batch.cache(kv_heads, 2 * width, dtype)
    qkv = randn(batch.shape.tokens, (heads + 2 * kv_heads) * width, dtype=dtype)
    exact = ops.gqa_attention.reference(qkv.float(), cache.float(), spec, batch.step())
    assert_accurate(kernels.gqa_attention(qkv, cache, spec, batch.kernel_step(kernels=kernels)), exact)


def test_gqa_attention_in_fp16():
    batch = Batch(BATCHES["mixed"], page_size=64)
    spec = spec_for(4, 128, torch.float16, qk_norm=True)
    qkv = randn(batch.shape.tokens, 6 * 128, dtype=torch.float16)
    expected = ops.gqa_attention.reference(qkv, batch.cache(1, 256, torch.float16), spec, batch.step())
    actual = KERNELS["gqa_attention"](qkv, batch.cache(1, 256, torch.float16), spec, batch.kernel_step())
    assert_close(actual, expected)


def test_scores_that_keep_rising_do_not_overflow(kernels):
    dtype = kernels.dtype
    batch = Batch([(700, 1), (190, 4)], page_size=16)
    spec = ops.GqaSpec(1, 1.0, torch.cat([torch.ones(704, 8), torch.zeros(704, 8)], 1).to(DEVICE))
    cache = batch.cache(1, 32, dtype)
    for pages in batch.pages:
        for index, page in enumerate(pages):
            cache[page, :, :, 0] = 8 * index
    qkv = randn(5, 48, dtype=dtype, scale=0.1)
    qkv[:, 0] = 1
    exact = ops.gqa_attention.reference(qkv.float(), cache.float(), spec, batch.step())
    assert_close(kernels.gqa_attention(qkv, cache, spec, batch.kernel_step(kernels=kernels)), exact.to(dtype))


def test_a_part_of_the_keys_gives_its_log_sum_exp(kernels):
    dtype = kernels.dtype
    batch, spec = Batch([(3, 1), (600, 1)], page_size=8), spec_for(4, 16, dtype, False)
    step = batch.kernel_step(padded=True, kernels=kernels)
    qkv = randn(step.shape.tokens, 8 * 16, dtype=dtype)
    expected = ops.gqa_decode_part.reference(qkv[:2], batch.cache(2, 32, dtype), spec, batch.step())
    out, lses = kernels.gqa_decode_part(qkv, batch.cache(2, 32, dtype), spec, step)
    assert_close(out[:2], expected[0])
    assert_close(lses[:2].to(dtype), expected[1].to(dtype))


def test_offsets_past_two_to_the_31(kernels):
    """Only the pages in use are ever touched, so on a CPU the cache takes no real memory."""
    dtype, page_elements = kernels.dtype, 2**22
    batch, spec = Batch([(0, 20), (0, 1)], page_size=16, first_page=520), spec_for(2, 32, dtype, False)
    memory = torch.empty(batch.num_pages * page_elements, dtype=dtype, device=DEVICE)
    cache = memory.as_strided((batch.num_pages, 1, 16, 64), (page_elements, page_elements, 64, 1))
    qkv = randn(21, 4 * 32, dtype=dtype)
    compact = batch.cache(1, 64, dtype)
    expected = ops.gqa_attention.reference(qkv, compact, spec, batch.step())
    assert_close(kernels.gqa_attention(qkv, cache, spec, batch.kernel_step(kernels=kernels)), expected)
    full_page = batch.pages[1][0]
    assert full_page * page_elements > 2**31
    assert_close(cache[full_page], compact[full_page])


def test_a_draft_sees_the_keys_of_entries_that_run_after_it(kernels):
    dtype = kernels.dtype
    batch, spec = Batch([(9, 3)]), spec_for(2, 32, dtype, True)
    whole, qkv, cache = batch.step(), randn(3, 4 * 32, dtype=dtype), batch.cache(1, 64, dtype)
    expected = ops.gqa_attention.reference(qkv, batch.cache(1, 64, dtype), spec, whole)
    positions, entries = whole.positions.flip(0), torch.arange(4, dtype=torch.int32, device=DEVICE)
    by_entry = entries, entries[:3], positions + 1, whole.page_table.repeat(3, 1)
    step = ops.Step(
        ops.StepShape(3, 3, 0), whole.tokens, positions, whole.slots.flip(0), *by_entry, [], [], has_drafts=True
    )
    assert_close(kernels.gqa_attention(qkv.flip(0), cache, spec, step), expected.flip(0))
