"""Grouped-query attention with a sliding window, sinks, partial RoPE, an output gate, and a norm over all heads."""

from typing import NamedTuple

import pytest
import torch
from support import exhaustive
from support.steps import DEVICE, Batch, assert_accurate, assert_close, assert_same_cache, randn, rope_table

from headrace import ops
from headrace.backends.triton import split_kv
from headrace.ops.attention_parts import read_cache
from headrace.ops.cache_rows import encode_rows
from headrace.ops.rope import rotate

BF16 = torch.bfloat16
JUNK_PAGE = 2**31 - 1


class Layer(NamedTuple):
    heads: int = 4
    kv_heads: int = 1
    width: int = 32
    rotary: int = 32
    window: int = 0
    sinks: bool = False
    output_gate: bool = False
    qk_norm: bool = False

    def spec(self, dtype):
        norms = [ops.Norm(1 + randn(self.width, dtype=dtype, scale=0.2), 1e-6) for _ in range(2 * self.qk_norm)]
        return ops.GqaSpec(
            self.heads,
            self.width**-0.5,
            rope_table(2400, self.rotary),
            *norms,
            window=self.window,
            sinks=torch.linspace(-2, 8, self.heads, device=DEVICE) if self.sinks else None,
            output_gate=self.output_gate,
        )

    def qkv(self, tokens, dtype):
        return randn(tokens, ((1 + self.output_gate) * self.heads + 2 * self.kv_heads) * self.width, dtype=dtype)


GPT_OSS = Layer(heads=8, width=64, rotary=64, window=128, sinks=True)
QWEN3_NEXT = Layer(heads=4, kv_heads=2, width=256, rotary=64, output_gate=True, qk_norm=True)
EVERYTHING = Layer(heads=6, kv_heads=2, width=24, rotary=6, window=37, sinks=True, output_gate=True, qk_norm=True)


def forget_the_past(batch, cache, step, window):
    """Rows behind each request's window become NaN, and the entries of pages wholly behind it become junk."""
    page_size = cache.shape[2]
    for request, (pages, start) in enumerate(zip(batch.pages, batch.plan.starts)):
        first_key = max(start - window + 1, 0)
        positions = torch.arange(first_key)
        cache[torch.tensor(pages)[positions // page_size], :, positions % page_size] = torch.nan
        step.page_table[request, : first_key // page_size] = JUNK_PAGE


def check(kernels, layer, requests, *, page_size, fp8=False):
    """The kernel gets a padded step, and nothing that lies behind the window."""
    dtype = kernels.dtype
    batch = Batch(requests, page_size)
    spec = layer.spec(dtype)
    step = batch.kernel_step(padded=True, kernels=kernels)
    tokens = batch.shape.tokens
    qkv = layer.qkv(step.shape.tokens, dtype)
    qkv[tokens:] = torch.nan

    reference_step = batch.step()
    cache = batch.cache(layer.kv_heads, 2 * layer.width, dtype)
    expected_cache = batch.cache(layer.kv_heads, 2 * layer.width, dtype)
    if layer.window:
        forget_the_past(batch, cache, step, layer.window)
        forget_the_past(batch, expected_cache, reference_step, layer.window)
    if fp8:
        cache = encode_rows(cache, cache.new_empty(0, dtype=torch.uint8), layer.width, layer.width)
        expected_cache = cache.clone()

    expected = ops.gqa_attention.reference(qkv[:tokens], expected_cache, spec, reference_step)
    actual = kernels.gqa_attention(qkv, cache, spec, step)[:tokens]
    if fp8:
        # A new key may round to the next FP8 value, so the output is compared on the rows that the kernel wrote.
        ours, theirs = (
            read_cache(each, reference_step.slots, dtype, layer.width, layer.width) for each in (cache, expected_cache)
        )
        torch.testing.assert_close(ours, theirs, rtol=0.14, atol=0.02)  # one step of FP8
        reference_step.slots.fill_(-1)
        expected = ops.gqa_attention.reference(qkv[:tokens], cache, spec, reference_step)
    else:
        assert_same_cache(cache, expected_cache)
    assert_close(actual, expected)


def test_the_reference_follows_the_dense_formula(monkeypatch):
    monkeypatch.setattr("headrace.ops.attention_parts.MAX_SCORES", 3000)  # several tiles of queries
    layer = EVERYTHING._replace(qk_norm=False)
    batch = Batch([(0, 60)])
    step = batch.step()
    spec = layer.spec(torch.float32)
    qkv = layer.qkv(60, torch.float32)
    actual = ops.gqa_attention.reference(qkv, batch.cache(2, 48, torch.float32), spec, step)

    q, gates = qkv[:, :288].view(60, 6, 48).chunk(2, dim=2)
    k, v = qkv[:, 288:].view(60, 4, 24).repeat_interleave(3, dim=1).chunk(2, dim=1)
    q = rotate(q, spec.rope, step.positions)
    k = rotate(k, spec.rope, step.positions)
    is_seen = torch.ones(60, 60, dtype=torch.bool, device=DEVICE).tril().triu(1 - layer.window)
    scores = torch.einsum("thd,shd->ths", q, k).mul(spec.scale).masked_fill(~is_seen[:, None], -torch.inf)
    weights = torch.cat([scores, spec.sinks.expand(60, 6)[..., None]], dim=2).softmax(2)[..., :-1]
    assert_accurate(actual, (torch.einsum("ths,shd->thd", weights, v) * gates.sigmoid()).flatten(1))


@pytest.mark.parametrize(
    "window, page_size",
    [(1, 4), (5, 16), (64, 64), (100, 48), exhaustive(16, 16), exhaustive(63, 1), exhaustive(200, 256)],
)
def test_a_window_sees_nothing_behind_it(kernels_in, window, page_size):
    """The requests end just before the window fills, just after, and far on, across a segment's end on the CPU."""
    decodes = [(max(window - 2, 0), 1), (window, 1), (511 + window // 2, 1), (639 + window, 1)]
    check(kernels_in(BF16), Layer(window=window), [*decodes, (500, 40), (0, 70)], page_size=page_size)


def test_a_long_window_is_split_and_its_sinks_count_once(kernels_in):
    layer = Layer(heads=2, window=1100, sinks=True, output_gate=True)
    check(kernels_in(torch.float32), layer, [(2250, 1), (1300, 3)], page_size=64)


@pytest.mark.parametrize("fp8", [False, True], ids=["plain", "fp8"])
@pytest.mark.parametrize(
    "layer, dtype, page_size",
    [(GPT_OSS, BF16, 64), (QWEN3_NEXT, BF16, 16), (EVERYTHING, torch.float32, 4)],
    ids=["gpt-oss", "qwen3-next", "everything"],
)
def test_each_familys_heads(kernels_in, layer, dtype, page_size, fp8):
    check(kernels_in(dtype), layer, [(0, 1), (270, 1), (185, 18), (0, 3)], page_size=page_size, fp8=fp8)


def test_each_draft_has_its_own_window(kernels_in):
    kernels = kernels_in(torch.float32)
    layer = EVERYTHING._replace(window=3)
    batch = Batch([(63, 4)])
    spec = layer.spec(kernels.dtype)
    qkv = layer.qkv(4, kernels.dtype)
    whole = batch.step()
    cache = batch.cache(2, 48, kernels.dtype)
    forget_the_past(batch, cache, whole, layer.window)
    expected = ops.gqa_attention.reference(qkv, cache.clone(), spec, whole)
    entries = torch.arange(5, dtype=torch.int32, device=DEVICE)
    step = ops.Step(
        ops.StepShape.of_decodes(4),
        tokens=whole.tokens,
        positions=whole.positions,
        slots=whole.slots,
        query_starts=entries,
        last_tokens=entries[:4],
        lengths=whole.positions + 1,
        page_table=whole.page_table.repeat(4, 1),
        starts=[],
        counts=[],
        has_drafts=True,
    )
    assert_close(kernels.gqa_attention(qkv, cache, spec, step), expected)


@pytest.mark.parametrize("new", [1, 16])
def test_a_windows_work_list_does_not_grow_with_the_context(new):
    split = split_kv.SplitKV(
        min_query_len=1,
        max_query_len=16,
        tokens_per_item=16,
        keys_per_tile=64,
        head_tiles=1,
        target_items=8,
        min_split_keys=64,
        window=128,
    )

    def keys_of_each_item(cached):
        items = split_kv.plan_work(Batch([(cached, new)], page_size=64).step(), split).items
        items = items[items[:, split_kv._NUM_TOKENS.value] > 0]
        return (items[:, split_kv._KEY_END.value] - items[:, split_kv._KEY_START.value]).tolist()

    assert keys_of_each_item(1024) == keys_of_each_item(32_768) == [64, 64, new]


@pytest.mark.parametrize("layer", [GPT_OSS, EVERYTHING, EVERYTHING._replace(window=520)], ids=lambda each: each.window)
def test_chunks_change_no_bit_under_a_window_on_the_cpu(kernels_in, layer):
    kernels = kernels_in(None)
    if kernels.dtype is None:
        pytest.skip("only the CPU's kernels promise this")
    spec = layer.spec(kernels.dtype)
    qkv = layer.qkv(600, kernels.dtype)
    batch = Batch([(0, 600)], page_size=7)
    whole = batch.step()
    cache = batch.cache(layer.kv_heads, 2 * layer.width, kernels.dtype)
    expected = kernels.gqa_attention(qkv, cache, spec, whole)
    for start, end in [(127, 128), (130, 201), (490, 530), (512, 513), (540, 541), (599, 600)]:
        step = Batch([(start, end - start)], page_size=7).step()
        step.slots = whole.slots[start:end]
        step.page_table = whole.page_table
        assert torch.equal(kernels.gqa_attention(qkv[start:end], cache, spec, step), expected[start:end])


@pytest.mark.parametrize("ranks, kv_heads", [(1, 2), (2, 2), (4, 2)], ids=["whole", "split", "replicated"])
def test_the_norm_over_all_heads_is_the_same_on_any_number_of_ranks(kernels, ranks, kv_heads):
    dtype = kernels.dtype
    q_norm = ops.Norm(randn(4 * 200, dtype=dtype), 0.1)
    k_norm = ops.Norm(randn(kv_heads * 200, dtype=dtype), 0.1)
    sizes = torch.arange(1, 5, device=DEVICE).repeat_interleave(200)  # Each head has another mean square.
    q = (randn(3, 4 * 200) * sizes).to(dtype)
    k = (randn(3, kv_heads * 200) / sizes[: kv_heads * 200]).to(dtype)
    v = randn(3, kv_heads * 200, dtype=dtype)

    def shard(rank, q, *others):
        pieces = min(ranks, kv_heads)
        own = [each.chunk(pieces, dim=-1)[rank * pieces // ranks] for each in others]
        return torch.cat([q.chunk(ranks, dim=-1)[rank], *own], dim=-1)

    qkvs = [shard(rank, q, k, v) for rank in range(ranks)]
    weights = [shard(rank, q_norm.weight, k_norm.weight) for rank in range(ranks)]
    norms = [ops.JointNorm(weight, q_width=800 // ranks, eps=0.1, ranks=ranks) for weight in weights]
    mean_squares = [kernels.qk_mean_squares(qkv, norm) for qkv, norm in zip(qkvs, norms)]
    for rank, (qkv, norm) in enumerate(zip(qkvs, norms)):
        assert_close(mean_squares[rank], ops.qk_mean_squares.reference(qkv, norm))
        expected = shard(rank, ops.rms_norm.reference(q, q_norm), ops.rms_norm.reference(k, k_norm), v)
        assert_close(kernels.joint_qk_norm(qkv, sum(mean_squares), norm), expected)
        assert_close(ops.joint_qk_norm.reference(qkv, sum(mean_squares), norm), expected)
