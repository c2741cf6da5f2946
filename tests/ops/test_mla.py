from typing import NamedTuple

import pytest
import torch
from support.steps import DEVICE, DTYPES, Batch, assert_close, assert_same_cache, randn, rope_table

from headrace import ops
from headrace.backends.triton.backend import KERNELS

SCALE, PAGE, CHUNK = 0.15, 4, 12
# Contexts around the ends of a page and of a chunk, in one batch.
EDGES = [(context, 3) for context in (0, 1, PAGE - 1, PAGE, CHUNK, CHUNK + 1)]


class Sizes(NamedTuple):
    heads: int = 3
    hidden: int = 40
    q_rank: int | None = 28
    latent: int = 48
    nope: int = 20
    rope: int = 12
    value: int = 24


DEEPSEEK = Sizes(heads=16, latent=512, nope=128, rope=64, value=128)
GLM_5 = Sizes(heads=2, q_rank=2048, latent=512, nope=192, rope=64, value=256)


def weights_for(sizes, dtype):
    heads, hidden, q_rank, latent, nope, rope, value = sizes

    def matrix(*shape):
        return randn(*shape, dtype=dtype, scale=shape[-1] ** -0.5)

    def norm(width):
        return ops.Norm(1 + randn(width, dtype=dtype, scale=0.2), 1e-6)

    queries = heads * (nope + rope)
    down = matrix((q_rank or queries) + latent + rope + 8, hidden)
    q_norm, q_up = (norm(q_rank), matrix(queries + 16, q_rank)) if q_rank else (None, None)
    up = matrix(heads, nope, latent).mT.contiguous(), matrix(heads, value, latent)
    return ops.MlaWeights(down, None, q_norm, q_up, norm(latent), *up, rope_table(1200, rope)), norm(hidden)


class Layer:
    """A batch after the definition's preprocess."""

    def __init__(self, requests, dtype, sizes=None, page=PAGE):
        self.sizes = sizes = sizes or Sizes()
        self.batch, (self.weights, self.norm) = Batch(requests, page), weights_for(sizes, dtype)
        self.tokens, self.step = self.batch.shape.tokens, self.batch.step()
        self.h, self.cache = (
            randn(self.tokens, sizes.hidden, dtype=dtype),
            self.batch.cache(1, sizes.latent + sizes.rope, dtype),
        )
        self.q = ops.mla_preprocess.reference(self.h, self.norm, self.weights, self.cache, self.step, self.tokens)
        self.q = self.q._replace(rope=self.q.rope.contiguous())

    def values(self):
        return self.h.new_full((self.tokens, self.sizes.heads, self.sizes.value), torch.nan)

    def absorbed(self, chosen=None):
        return ops.absorbed_attention.reference(self.q, self.cache, SCALE, self.step, len(self.step.counts), chosen)


@pytest.mark.parametrize(
    "requests, absorbed, sizes, dtype",
    [
        ([(5, 1)], 1, Sizes(), DTYPES[0]),
        ([(5, 1), (2, 3), (0, 40)], 4, Sizes(q_rank=None), DTYPES[1]),
        ([(0, 5)], 0, Sizes(), DTYPES[0]),
        ([(3, 1), (0, 2)], 3, GLM_5, DTYPES[0]),
    ],
)
def test_fused_preprocess_equals_unfused(kernels_in, requests, absorbed, sizes, dtype):
    kernels = kernels_in(dtype)
    dtype = kernels.dtype
    layer = Layer(requests, dtype, sizes)
    step, cache = (
        layer.batch.kernel_step(padded=layer.tokens > 1, kernels=kernels),
        layer.batch.cache(1, sizes.latent + sizes.rope, dtype),
    )
    h = torch.cat([layer.h, layer.h.new_full((step.shape.tokens - layer.tokens, sizes.hidden), torch.nan)])
    matrices = {name: getattr(layer.weights, name) for name in ("down", "q_up", "key_up", "value_up")}
    packed = {name: kernels.pack(matrix) for name, matrix in matrices.items() if matrix is not None}
    with ops.using_kernels(kernels.table):
        q = ops.mla_preprocess(h, layer.norm, layer.weights._replace(**packed), cache, step, absorbed)
    assert_same_cache(cache, layer.cache)
    assert_close(q.absorbed, layer.q.absorbed[:absorbed])
    for fused, unfused in zip(q[1:], layer.q[1:]):
        assert_close(fused[: layer.tokens], unfused)


@pytest.mark.parametrize(
    "requests, heads, page, dtype",
    [
        (EDGES, 3, PAGE, DTYPES[0]),
        ([(700, 1), (0, 1)], 20, 64, DTYPES[1]),
        ([(3, 1), (500, 30)], 3, 64, DTYPES[0]),
        ([(9, 1), (9, 1), (2, 2)], 70, PAGE, DTYPES[1]),
    ],
)
def test_absorbed_attention(kernels_in, requests, heads, page, dtype):
    kernels = kernels_in(dtype)
    layer = Layer(requests, kernels.dtype, Sizes(heads=heads), page)
    step = layer.batch.kernel_step(padded=True, kernels=kernels)
    actual = kernels.absorbed_attention(layer.q, layer.cache, SCALE, step, step.shape.requests, None)
    assert_close(actual, layer.absorbed())


@pytest.mark.parametrize("tokens", [1, 130])
def test_head_linear(kernels, tokens):
    x = randn(tokens, 3, 40, dtype=kernels.dtype)[..., :20]
    weight = randn(3, 70, 20, dtype=kernels.dtype)
    actual, expected = x.new_empty(2, tokens, 3, 70)
    kernels.head_linear(x, kernels.pack(weight), actual)
    ops.head_linear.reference(x, weight, expected)
    assert_close(actual, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("requests, chunk", [(EDGES, CHUNK), (EDGES, 1000), ([(9, 1), (150, 140), (0, 70)], 100)])
def test_expanded_in_chunks_equals_absorbed_for_every_request(requests, chunk, dtype):
    layer = Layer(requests, dtype)
    expected, first = layer.values(), layer.batch.shape.decodes
    KERNELS["head_linear"](layer.absorbed(), layer.weights.value_up, expected)
    for attend, step in (
        (ops.expanded_attention.reference, layer.step),
        (KERNELS["expanded_attention"], layer.batch.kernel_step()),
    ):
        out = layer.values()
        attend(layer.q, layer.cache, layer.weights, SCALE, step, first, chunk, out)
        assert out[:first].isnan().all()
        assert_close(out[first:], expected[first:])


@pytest.mark.parametrize(
    "top_k, requests, sizes, dtype",
    [(6, [(4, 1), (5, 1), (6, 1), (0, 9)], Sizes(), torch.float32), (300, [(600, 1)], DEEPSEEK, torch.bfloat16)],
)
def test_sparse_attention_reads_only_the_chosen_slots(kernels_in, top_k, requests, sizes, dtype):
    kernels = kernels_in(dtype)
    layer = Layer(requests, kernels.dtype, sizes)
    chosen = torch.full((layer.tokens, top_k), -1, dtype=torch.int32, device=DEVICE)
    for span, pages in zip(layer.step.spans(), layer.batch.pages):
        for token, position in enumerate(range(span.start, span.end), span.tokens.start):
            positions = torch.randperm(position + 1)[:top_k]
            chosen[token, : len(positions)] = torch.tensor(pages)[positions // PAGE] * PAGE + positions % PAGE
    dense, within = layer.absorbed(), layer.step.positions < top_k
    unread = torch.ones(len(layer.cache) * PAGE, dtype=torch.bool, device=DEVICE).index_fill_(
        0, chosen[chosen >= 0].long(), False
    )
    layer.cache[:, 0][unread.view(-1, PAGE)] = torch.nan
    step = layer.batch.kernel_step(kernels=kernels)
    out = kernels.absorbed_attention(layer.q, layer.cache, SCALE, step, len(requests), chosen)
    assert_close(out, layer.absorbed(chosen))
    assert_close(out[within], dense[within])


@pytest.mark.parametrize(
    "requests, heads", [([(1100, 1), (70, 1)], 16), ([(700, 1), (0, 1)], 128), ([(9, 1), (300, 9)], 16)]
)
def test_absorbed_attention_at_deepseeks_widths(kernels_in, requests, heads):
    kernels = kernels_in(torch.bfloat16)
    layer = Layer(requests, kernels.dtype, DEEPSEEK._replace(heads=heads), page=64)
    step = layer.batch.kernel_step(padded=True, kernels=kernels)
    actual = kernels.absorbed_attention(layer.q, layer.cache, SCALE, step, step.shape.requests, None)
    assert_close(actual, layer.absorbed())


@pytest.mark.parametrize("sizes", [DEEPSEEK._replace(heads=2), GLM_5])
def test_expanded_attention_at_real_widths(sizes):
    layer = Layer([(300, 140), (0, 70)], torch.bfloat16, sizes, page=64)
    arguments = layer.q, layer.cache, layer.weights, SCALE
    expected = layer.values()
    ops.expanded_attention.reference(*arguments, layer.step, 0, 256, expected)
    actual = layer.values()
    KERNELS["expanded_attention"](*arguments, layer.batch.kernel_step(), 0, 256, actual)
    assert_close(actual, expected)


def test_offsets_past_two_to_the_31():
    layer = Layer([(5, 1), (9, 4)], torch.float16)
    expected, stride = layer.absorbed(), 2**31 // 3
    # Only the pages in use are ever touched, so on a CPU this takes no real memory.
    memory = torch.empty(len(layer.cache) * stride, dtype=torch.float16, device=DEVICE)
    cache = memory.as_strided(layer.cache.shape, (stride, stride, layer.cache.shape[3], 1)).copy_(layer.cache)
    assert max(map(max, layer.batch.pages)) * stride > 2**31
    assert_close(KERNELS["absorbed_attention"](layer.q, cache, SCALE, layer.batch.kernel_step(), 2, None), expected)


def test_an_empty_part_drops_out_of_a_merge_whatever_it_holds(kernels):
    outs, lses = randn(3, 2, 5, dtype=kernels.dtype), randn(3, 2)
    expected = (lses[::2, 0].softmax(0) @ outs[::2, 0].float(), 0 * outs[0, 1].float())
    outs[1], lses[1], outs[:, 1], lses[:, 1] = torch.nan, -torch.inf, torch.nan, -torch.inf
    for merge in (ops.merge_parts.reference, kernels.merge_parts):
        assert_close(merge(outs, lses), torch.stack(expected).to(kernels.dtype))


@pytest.mark.parametrize(
    "requests, top_k, absorbed",
    [
        ([(9, 1), (30_000, 150), (0, 500)], None, 2),
        ([(9, 1), (30_000, 190), (0, 500)], None, 1),
        ([(9, 1), (30_000, 190), (0, 500)], 2048, 2),
        ([(0, 2049), (0, 2048)], 2048, 1),
    ],
)
def test_short_extends_and_sparse_queries_are_absorbed(requests, top_k, absorbed):
    step = Batch(requests, page_size=64).step()
    assert ops.choose_absorbed(step, 512, 256, top_k) == (absorbed, sum(count for _, count in requests[:absorbed]))
