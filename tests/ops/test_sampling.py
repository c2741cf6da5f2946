import pytest
import torch
import triton
import triton.language as tl
from support.steps import DEVICE, Batch, randn

from headrace import ops
from headrace.backends.triton.selection import top_k_bound
from headrace.messages import FAILED, Masks, Sampling
from headrace.runner.request_table import set_masks

SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 0.0, "repetition_penalty": 3.0, "frequency_penalty": 1.0, "presence_penalty": -0.5},
    {"temperature": 0.0, "logit_bias": {2: 100.0, 7: 50.0}, "min_tokens": 1000},
    {"temperature": 1.0},
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 1.5, "top_p": 0.3},
    {"temperature": 1.5, "min_p": 0.2},
    {"temperature": 3.0, "top_k": 50, "top_p": 0.6, "min_p": 0.01, "repetition_penalty": 0.5},
    {"temperature": 1.0, "top_p": 1e-9},
    {"temperature": 0.0, "masked": True},
    {"temperature": 2.0, "top_k": 4, "top_p": 0.9, "masked": True, "logit_bias": {0: 100.0}},
]


def run(sample, logits, samplings, all_argmax=False):
    requests, vocab = len(samplings), logits.shape[1]
    batch = Batch([(200 + index, 1) for index in range(requests)], vocab=vocab, samplings=samplings)
    out = torch.full((len(logits),), -7, dtype=torch.int32, device=DEVICE)
    # Of each 32 tokens, masked rows allow the second and the last, which is a sign bit.
    set_masks(batch.rows, Masks(batch.plan.rows, bytearray(b"\2\0\0\x80" * -(-vocab // 32) * requests)))
    sample(logits, batch.rows, batch.buffer, all_argmax, out)
    assert all(token % 32 in (1, 31) for token, each in zip(out.tolist(), samplings) if each.masked)
    written = [int(batch.rows.tokens[row, length]) for row, length in zip(batch.plan.rows, batch.lengths)]
    assert written == out[:requests].clamp(min=0).tolist()
    seen = [batch.rows.seen[row].tolist() for row, each in zip(batch.plan.rows, samplings) if each.adjusts_logits]
    return out.tolist(), seen


@pytest.mark.parametrize("vocab", [203, 9001])
@pytest.mark.parametrize("seed", range(3))
def test_every_option_gives_the_references_token(kernels, vocab, seed):
    samplings = [Sampling(seed=(seed << 60) + 977 * index, **settings) for index, settings in enumerate(SETTINGS)]
    # Rounding makes ties; the two rows past the batch are a graph's padding.
    logits = randn(len(SETTINGS) + 2, vocab + 5, scale=1 + seed).bfloat16().to(kernels.dtype)[:, :vocab]
    assert run(kernels.sample, logits, samplings) == run(ops.sample.reference, logits, samplings)


def test_only_allowed_tokens_are_drawn_even_if_top_k_is_larger(kernels):
    vocab = 4500
    allowed = (1 << 7 | 1 << 33 | 1 << 4499).to_bytes(-(-vocab // 8), "little")
    samplings = [Sampling(seed=seed, allowed_tokens=allowed, **each) for seed, each in enumerate(SETTINGS)]
    logits = randn(len(samplings), vocab, dtype=kernels.dtype)
    logits[:, 4499] = 20  # A bias then picks 7, and a mask 33.
    tokens, seen = run(kernels.sample, logits, samplings)
    assert set(tokens) == {7, 33, 4499}
    assert (tokens, seen) == run(ops.sample.reference, logits, samplings)


@pytest.mark.parametrize("all_argmax", [False, True])
def test_ties_go_to_the_lowest_token_and_broken_rows_fail_alone(kernels, all_argmax):
    logits = randn(5, 5000, dtype=kernels.dtype)
    logits[0, [4500, 2100, 2101]] = 9
    logits[1, 4999], logits[2, 7], logits[3] = torch.nan, torch.inf, -torch.inf
    logits[4, :4999] = -torch.inf
    for sample in (kernels.sample, ops.sample.reference):
        assert run(sample, logits, [Sampling()] * 5, all_argmax)[0] == [2100, FAILED, FAILED, FAILED, 4999]


def test_a_real_vocabulary(kernels):
    if kernels.interpreted:
        pytest.skip("too large for the interpreter")
    settings = [*SETTINGS, {"temperature": 1.0, "top_k": 100_000}, {"temperature": 0.7, "top_p": 0.95}]
    samplings = [Sampling(seed=index, **each) for index, each in enumerate(settings)]
    logits = randn(len(samplings), 151_936, scale=3, dtype=kernels.dtype)
    assert run(kernels.sample, logits, samplings) == run(ops.sample.reference, logits, samplings)


@pytest.mark.parametrize("vocab, real, top", [(203, 197, 0), (203, 197, 197), (17, 17, 5), (49_152, 49_152, 20)])
def test_token_logprobs(kernels, vocab, real, top):
    if "token_logprobs" not in kernels.table:
        pytest.skip("this back end runs the reference")
    logits = randn(4, vocab + 3, scale=4, dtype=kernels.dtype)[:, :vocab]
    logits[:, real:] = 12  # Padding counts in the softmax, and nowhere else.
    logits[1, 5] = -torch.inf
    tokens = torch.tensor([3, 5, FAILED, real - 1], dtype=torch.int32, device=DEVICE)
    rows = torch.tensor([3, 1, 2], dtype=torch.int32, device=DEVICE)
    actual = kernels.token_logprobs(logits, tokens, rows, top, real)
    expected = ops.token_logprobs.reference(logits, tokens, rows, top, real)
    assert torch.equal(actual.tokens, expected.tokens) and torch.equal(actual.ranks, expected.ranks)
    torch.testing.assert_close(actual.logprobs, expected.logprobs)
    torch.testing.assert_close(actual.top_logprobs, expected.top_logprobs)
    # Tied tokens may come in any order.
    assert torch.equal(*(logits[rows].gather(1, each.top_tokens.long()) for each in (actual, expected)))
    assert all(len(set(listed)) == top for listed in actual.top_tokens.tolist())


@triton.jit
def _bound(values, out, n, k):
    tl.store(out, top_k_bound(values, n, k, 64))


@pytest.mark.parametrize("n, k", [(50, 1), (50, 49), (1000, 3), (1000, 60), (1000, 500)])
@pytest.mark.parametrize("kind", ["distinct", "tied", "mostly -inf"])
def test_top_k_bound(n, k, kind):
    values, out = randn(n), torch.empty(1, device=DEVICE)
    values = {
        "distinct": values,
        "tied": values.round(),
        "mostly -inf": values.masked_fill(values < 1, -torch.inf),
    }[kind]
    # Made here, since Triton picks the interpreter as a kernel is declared.
    triton.jit(_bound.fn)[(1,)](values, out, n, k)
    assert torch.equal(values >= out, values >= values.topk(k).values[-1])
