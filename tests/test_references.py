"""Promises of the ops' references that no comparison with a kernel would show."""

import pytest
import torch
import torch.nn.functional as F
from support.steps import DEVICE, Batch, assert_close, randn, rope_table

from headrace import ops
from headrace.ops import attention_parts


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("max_scores", [1, 500, 2**22])
def test_attention_in_tiles_equals_pytorchs(monkeypatch, max_scores):
    monkeypatch.setattr(attention_parts, "MAX_SCORES", max_scores)
    q = randn(9, 6, 8)
    keys = randn(20, 2, 8)
    values = randn(20, 2, 5)
    out, _ = attention_parts.attend(q, keys, values, scale=0.3, position=11)
    visible = torch.ones(9, 20, dtype=torch.bool, device=DEVICE).tril(11)
    by_head = [each.transpose(0, 1) for each in (q, keys, values)]
    expected = F.scaled_dot_product_attention(*by_head, visible, scale=0.3, enable_gqa=True)
    assert_close(out, expected.transpose(0, 1))


@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.uint8])
def test_a_rank_with_none_of_a_decodes_keys_drops_out_of_the_merge(cache_dtype):
    step = Batch([(5, 1)]).step()
    step.lengths.zero_()
    step.slots.fill_(-2)
    row = ops.fp8_row_bytes([8, 8], 0, torch.float32) if cache_dtype is torch.uint8 else 16
    cache = torch.zeros(4, 1, 4, row, dtype=cache_dtype, device=DEVICE)
    spec = ops.GqaSpec(2, 0.3, rope_table(6, 8))
    _, lses = ops.gqa_decode_part.reference(randn(1, 4 * 8), cache, spec, step)
    assert lses.tolist() == [[-torch.inf, -torch.inf]]
    assert not cache.any()


@pytest.mark.parametrize("dtype", [ops.FP8, torch.int8])
def test_quantized_weights_leave_the_activations_of_a_large_step_unrounded(dtype):
    x = randn(70, 64)
    quantized = [ops.quantize(randn(2, rows, 64, scale=0.1), dtype, 32) for rows in (128, 64)]
    plain = [ops.dequantize(matrix, torch.float32) for matrix in quantized]
    assert torch.equal(ops.linear(x, quantized[0][0]), F.linear(x, plain[0][0]))

    experts = torch.randint(2, (70, 1), dtype=torch.int32, device=DEVICE)
    routes = ops.Routes(experts, randn(70, 1))
    actual = ops.run_experts(x, None, ops.ExpertWeights(*quantized), routes, 1.0, None)
    assert torch.equal(actual, ops.run_experts(x, None, ops.ExpertWeights(*plain), routes, 1.0, None))


def test_the_index_keys_of_a_bf16_model_are_normalized_in_fp32():
    """The weight and the bias nearly cancel, so rounding either to bf16 would leave nothing of the key."""
    batch = Batch([(0, 1)])
    cache = batch.cache(1, 4, torch.bfloat16)
    signs = torch.tensor([1.0, -1.0, 1.0, -1.0], device=DEVICE)
    norm = ops.Norm(torch.full_like(signs, 1 + 2**-10), 0.0, -signs)
    spec = ops.IndexerSpec(2, norm, rope_table(1, 2))
    inputs = F.pad(signs, (0, 1))[None].bfloat16()
    ops.index_preprocess.reference(randn(1, 4, dtype=torch.bfloat16), inputs, cache, spec, batch.step())
    assert cache[batch.pages[0][0], 0, 0].tolist() == (signs * 2**-10).tolist()
