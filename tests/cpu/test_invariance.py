"""On the CPU back end a request's logprobs do not depend on anything but the request."""

import pytest
import torch
from support import exhaustive, mtp, tiny_models
from support.reference import load, random_prompts

from headrace import SamplingParams

pytestmark = pytest.mark.slow

# Past two segments of keys, so that a decode is split between threads and a prefill is not.
LENGTH = 1100
PARAMS = SamplingParams(seed=5, top_p=0.9, max_tokens=6, ignore_eos=True, logprobs=3)
WITH_MTP = ["deepseek-v3", "deepseek-v3.2", "qwen3-next"]
FAMILIES = ["qwen3", "granite-moe", "deepseek-v2-lite", *WITH_MTP, exhaustive("gpt-oss")]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"intermediate_size": 300, "max_position_embeddings": 1200}
    if request.param == "deepseek-v3.2":
        sizes["index_topk"] = 600  # Sparse attention then has two segments too.
    save = mtp.save if request.param in WITH_MTP else tiny_models.save
    save(request.param, folder, **sizes)
    return folder


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def logprobs_of(output):
    return [{token: entry.logprob for token, entry in step.items()} for step in output.outputs[0].logprobs]


@pytest.mark.parametrize(
    "formats",
    [
        {"dtype": "bfloat16"},
        {"dtype": "float32"},
        {"dtype": "bfloat16", "kv_cache_dtype": "fp8", "quantization": "int4"},
    ],
    ids=["bf16", "fp32", "quantized"],
)
def test_batch_chunks_pages_hits_drafts_and_threads_change_no_bit(folder, threads, formats):
    (prompt,) = random_prompts(LENGTH)
    neighbours = random_prompts(3, 70, 600, 1, 9, 130, seed=1)

    def run(prompts=(prompt,), **options):
        with load(folder, **formats, **options) as llm:
            first = llm.generate(list(prompts), PARAMS)[-1]
            after_a_hit = llm.generate(prompt, PARAMS)[0]
        assert after_a_hit.num_cached_tokens > 0 and logprobs_of(after_a_hit) == logprobs_of(first)
        return logprobs_of(first)

    alone = run()
    assert run([*neighbours, prompt]) == alone
    assert run([*neighbours, prompt], max_num_batched_tokens=37, block_size=7) == alone
    assert run(enforce_eager=True) == alone
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    assert run(speculative_config=drafts) == alone
    if folder.name.startswith(tuple(WITH_MTP)):
        assert run(speculative_config={"method": "mtp", "num_speculative_tokens": 2}) == alone
    threads(2)
    assert run([*neighbours, prompt], max_num_batched_tokens=500) == alone


def test_a_decode_has_the_logprob_that_a_prefill_gives_the_same_token(folder):
    with load(folder, dtype="bfloat16") as llm:
        (decoded,) = llm.generate(random_prompts(LENGTH), PARAMS)
        tokens = decoded.outputs[0].token_ids
        whole = {"prompt_token_ids": decoded.prompt_token_ids + tokens}
        (scored,) = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0))
    for token, from_decode, from_prefill in zip(tokens, decoded.outputs[0].logprobs, scored.prompt_logprobs[LENGTH:]):
        assert from_decode[token].logprob == from_prefill[token].logprob
