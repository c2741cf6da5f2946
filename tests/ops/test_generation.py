"""Whole generations through the kernels, against transformers."""

import pytest
from support import exhaustive, real_widths
from support.reference import assert_matches, greedy, load, poison_cache, random_prompts, tokens_of
from support.steps import DEVICE

from headrace import SamplingParams

SMALL = {"block_size": 3, "max_num_batched_tokens": 11, "max_num_seqs": 4, "max_model_len": 64}


@pytest.mark.parametrize(
    "family",
    [
        "llama3",
        "qwen3-moe",
        "deepseek-v2-lite",
        "glm-5",
        *map(exhaustive, ["granite-moe", "deepseek-v3", "deepseek-v3.2"]),
    ],
)
def test_chunks_prefix_hits_and_preemption(tiny, family):
    folder, model = tiny(family)
    with load(
        folder,
        device=DEVICE.type,
        enforce_eager=True,
        **SMALL | {"max_model_len": 24},
        num_gpu_blocks_override=8,
    ) as llm:
        assert llm.engine.ranks.runner.backend.name == "Triton kernels"
        prompts = random_prompts(15, 5)
        assert_matches(model, llm.generate(prompts, greedy(4, logprobs=2, prompt_logprobs=0)))
        again = llm.generate(prompts[1], greedy(2, logprobs=2))
        assert_matches(model, again)
        assert llm.engine.stats.preemptions > 0 and again[0].num_cached_tokens > 0


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3", exhaustive("qwen3-next")])
def test_bf16_at_real_head_widths(tmp_path, family):
    model = real_widths.save(family, tmp_path)
    options = SMALL | {"block_size": 16, "max_num_batched_tokens": 32, "num_gpu_blocks_override": 8}
    with load(tmp_path, device=DEVICE.type, dtype="bfloat16", **options) as llm:
        outputs = llm.generate(random_prompts(40, 5), [greedy(n, logprobs=2) for n in (1, 3)])
    assert_matches(model, outputs, tolerance=real_widths.BF16_TOLERANCE)


@pytest.mark.parametrize("family", ["qwen3", exhaustive("qwen3.5-moe"), "deepseek-v3.2"])
def test_padded_steps_as_graphs_replay_them(tiny, family):
    """Without a GPU a "graph" is its function, called again with the bucket's shape and no plan."""
    folder, model = tiny(family)
    prompts = random_prompts(14, 1, 4)
    with load(folder, device=DEVICE.type, num_gpu_blocks_override=40, **SMALL) as llm:
        if DEVICE.type == "cpu":
            llm.engine.ranks.runner.capture(lambda work: work)
        llm.engine.max_in_flight = 2
        poison_cache(llm)
        assert_matches(model, llm.generate(prompts, [greedy(n, logprobs=1) for n in (2, 5, 3)]))
        params = SamplingParams(seed=3, top_k=20, top_p=0.9, frequency_penalty=1.0, max_tokens=3)
        sampled = tokens_of(llm.generate(prompts[1:], params))
    with load(folder, kernels="torch", **SMALL) as llm:
        assert tokens_of(llm.generate(prompts[1:], params)) == sampled
