"""The kernels on quantized weights and an FP8 cache."""

import pytest
import torch
from support import quantized_models
from support.reference import greedy, load, random_prompts
from support.steps import DEVICE, DTYPES, Batch, assert_close, randn, rope_table

from headrace import ops
from headrace.backends.triton.backend import KERNELS
from headrace.ops.cache_rows import decode_rows, encode_rows

KINDS = [(ops.FP8, 128), (ops.FP8, 32), (ops.FP8, ops.WHOLE_ROW), (torch.int8, ops.WHOLE_ROW)]


def matrix(kind, *shape):
    """Rows and groups differ in size, so that a wrong scale shows."""
    sizes = torch.rand(*shape[:-1], 1, device=DEVICE) + torch.arange(shape[-1], device=DEVICE) // 32 % 5 / 4
    return ops.quantize.reference(randn(*shape, scale=shape[-1] ** -0.5) * sizes, *kind)


def with_8_bit_inputs(op, *arguments, **options):
    """An op's reference, with the input of each product rounded as the kernels round it in a large step."""

    def linear(x, weight, bias=None, *, norm=None, **epilogue):
        if norm:
            x = ops.rms_norm(x, norm)
        group = weight.group
        if op is ops.run_experts and not epilogue.get("gated"):
            group = min(group, ops.WIDEST_GROUP)
        # The kernels keep fp32 from here to the next rounding to 8 bits, or to the output.
        rounded = ops.dequantize(ops.quantize(x, weight.values.dtype, group), torch.float32)
        return ops.linear.reference(rounded, weight, None if bias is None else bias.float(), **epilogue)

    with ops.using_kernels({"linear": linear}):
        return op(*arguments, **options).to(arguments[0].dtype)


def assert_kernel_matches(op, x, *arguments, **options):
    actual = KERNELS[op.name](x, *arguments, **options)
    if len(x) <= 32:
        assert_close(actual, op.reference(x, *arguments, **options))
    else:
        assert_nearly_close(actual, with_8_bit_inputs(op, x, *arguments, **options))


def assert_nearly_close(actual, expected):
    """A last-bit difference can tip a rounding to 8 bits, and Hopper sums FP8 products in less than fp32."""
    error = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert error.max() < 0.04 and error.median() < {torch.bfloat16: 2e-2}.get(expected.dtype, 3e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_quantize_rounds_as_torch_does(kind):
    x = randn(6, 2308)[:, :2300] * torch.logspace(-7, 1, 2300, device=DEVICE)[torch.randperm(2300)]
    x[1], x[2, 128:256], x[3, 5], x[4, 5] = 0, 0, torch.nan, torch.inf
    x[5] = torch.arange(2300, device=DEVICE) % 255 - 127  # In FP8, many of these are ties.
    made, expected, finite = KERNELS["quantize"](x, *kind), ops.quantize.reference(x, *kind), [0, 1, 2, 5]
    assert torch.equal(made.scales[finite], expected.scales[finite])
    assert torch.equal(made.values.float()[finite], expected.values.float()[finite])
    for each in made, expected:
        restored = ops.dequantize(each, torch.float32)
        assert not restored[3:5, 5].isfinite().any() and not restored[1].any()
        assert ((restored - x)[finite].abs().amax(1) <= x[finite].abs().amax(1) / 16).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "tokens, fused, dtype", [(1, True, DTYPES[0]), (1, False, DTYPES[1]), (5, True, DTYPES[1]), (70, True, DTYPES[0])]
)
def test_linear(kind, tokens, fused, dtype):
    n, k = 21, 1100 if tokens == 1 else 300
    x, weight = randn(tokens, k + 8, dtype=dtype)[:, :k], matrix(kind, n * (1 + fused), k)
    options = {"bias": randn(2 * n, dtype=dtype), "norm": ops.Norm(randn(k, dtype=dtype), 1e-5), "gated": True}
    options = options | {"residual": randn(tokens, n, dtype=dtype), "scale": 0.7} if fused else {}
    assert_kernel_matches(ops.linear, x, weight, **options)


@pytest.mark.parametrize("kind", KINDS[::2])
def test_large_tiles_and_padding_rows_that_touch_no_real_one(kind):
    x, weight = randn(140, 160), matrix(kind, 1400 if DEVICE.type == "cpu" else 24_000, 160)
    x[-3:] = torch.nan
    assert_nearly_close(KERNELS["linear"](x, weight)[:-3], with_8_bit_inputs(ops.linear, x[:-3], weight))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tokens", [1, 7, 36])
def test_run_experts(kind, tokens):
    """Expert 0 gets every token, expert 1 is all zeros, and expert 3 gets none."""
    hidden, width, dtype = 168, 136, DTYPES[0]
    weights = ops.ExpertWeights(matrix(kind, 5, 2 * width, hidden), matrix(kind, 5, hidden, width))
    weights.gate_up.values[1], weights.gate_up.scales[3], weights.down.scales[3] = 0, torch.nan, torch.nan
    experts = torch.tensor([[0, 4, -1], [1, 0, 2]], dtype=torch.int32, device=DEVICE).repeat(tokens, 1)[:tokens]
    x, norm = randn(tokens, hidden, dtype=dtype), ops.Norm(randn(hidden, dtype=dtype), 1e-6)
    arguments = x, norm, weights, ops.Routes(experts, torch.rand(tokens, 3, device=DEVICE)), 0.7, None
    assert_kernel_matches(ops.run_experts, *arguments)


@pytest.mark.parametrize("width, page_size, dtype", [(24, 4, torch.float32), (128, 64, torch.bfloat16)])
def test_gqa_attention_on_an_fp8_cache(kernels_in, width, page_size, dtype):
    kernels = kernels_in(dtype)
    dtype = kernels.dtype
    batch, spec = Batch([(9, 1), (600, 1), (66, 50), (0, 20)], page_size), ops.GqaSpec(4, 0.2, rope_table(700, width))
    wide = batch.cache(2, 2 * width, dtype) * torch.tensor([1] * width + [9] * width, dtype=dtype, device=DEVICE)
    cache = encode_rows(wide, wide.new_empty(0, dtype=torch.uint8), width, width)
    step, tokens, expected_cache = batch.kernel_step(padded=True, kernels=kernels), batch.shape.tokens, cache.clone()
    qkv = randn(step.shape.tokens, 8 * width, dtype=dtype)
    qkv[tokens:] = torch.nan
    expected = ops.gqa_attention.reference(qkv[:tokens], expected_cache, spec, batch.step())
    assert_nearly_close(kernels.gqa_attention(qkv, cache, spec, step)[:tokens], expected)
    written, expected = (decode_rows(each, dtype, width, width) for each in (cache, expected_cache))
    torch.testing.assert_close(written, expected, rtol=0.13, atol=0.02, equal_nan=True)


def test_latent_attention_on_quantized_weights_and_an_fp8_cache(tiny, tmp_path):
    """A fresh prompt is expanded, the next chunk absorbed, and then come decodes."""
    quantized_models.quantize(tiny("deepseek-v3.2")[0], tmp_path, "fp8-block", block=32)
    options = {"block_size": 3, "max_num_batched_tokens": 9, "max_num_seqs": 2, "max_model_len": 24}
    options |= {"device": DEVICE.type, "kv_cache_dtype": "fp8", "num_gpu_blocks_override": 8}

    def logprobs(kernels):
        with load(tmp_path, kernels=kernels, **options) as llm:
            with torch.inference_mode():
                llm.engine.ranks.runner.cache.fill_(255)
            (output,) = llm.generate(random_prompts(13), greedy(3, logprobs=0, prompt_logprobs=0))
        return [
            each.logprob
            for entries in output.prompt_logprobs[1:] + output.outputs[0].logprobs
            for each in entries.values()
        ]

    assert logprobs("auto") == pytest.approx(logprobs("torch"), abs=2e-3)
