import os
from functools import partial

import pytest
import torch
import transformers
from support import REAL_MODEL
from support.reference import assert_matches, greedy, load, poison_cache, random_prompts, tokens_of

from headrace import LLM, SamplingParams

SMALL = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 64}
FAMILIES = ["qwen3-moe", "deepseek-v3", "deepseek-v3.2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_equal_eager_as_batches_shrink_and_contexts_grow(tiny, family):
    folder, model = tiny(family)
    prompts = random_prompts(3, 9, 1, 400, 64, 65, 20, 130)
    params = [greedy(n, logprobs=2) for n in (2, 2, 2, 40, 40, 40, 40, 70)]
    with load(folder, **SMALL) as graphs, load(folder, enforce_eager=True, **SMALL) as eager:
        poison_cache(graphs)
        outputs = graphs.generate(prompts, params)
        assert_matches(model, outputs)
        assert tokens_of(outputs) == tokens_of(eager.generate(prompts, params))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_step_never_waits_for_the_device(tiny, family, enforce_eager):
    everything = SamplingParams(
        top_k=5, top_p=0.9, logit_bias={3: 1}, frequency_penalty=1, logprobs=2, prompt_logprobs=2
    )
    with load(tiny(family)[0], enforce_eager=enforce_eager, **SMALL) as llm:
        runner = llm.engine.ranks.runner

        def strictly(launch, *arguments):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        runner.execute = partial(strictly, runner.execute)
        runner.sample = partial(strictly, runner.sample)
        assert all(tokens_of(llm.generate(random_prompts(300, 5, 1), [greedy(), everything, greedy()])))


def test_the_real_model_agrees_with_transformers_in_bf16_under_default_memory_settings():
    """An offline host names its copy of the model in REAL_MODEL."""
    name = os.environ.get("REAL_MODEL", REAL_MODEL)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).cuda()
    with LLM(name) as llm:
        assert llm.engine.ranks.runner.cache.nbytes > torch.cuda.mem_get_info()[1] / 2
        prompts = ["A headrace carries water to the wheel of a mill. " * count for count in (1, 9, 200)]
        assert_matches(reference, llm.generate(prompts, greedy(24, logprobs=0)), tolerance=0.25)
        assert (
            "Paris"
            in llm.chat([{"role": "user", "content": "What is the capital of France?"}], greedy(12))[0].outputs[0].text
        )
        heaviest = random_prompts(8191, *[30] * 255)
        assert all(
            tokens_of(llm.generate(heaviest, SamplingParams(top_p=0.9, logprobs=20, prompt_logprobs=1, max_tokens=4)))
        )
