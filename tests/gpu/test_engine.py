from functools import partial

import pytest
import torch
import transformers
from support import real_widths
from support.reference import assert_matches, greedy, load, poison_cache, random_prompts, tokens_of

from headrace import LLM, SamplingParams

SMALL = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 64}
FAMILIES = ["qwen3-moe", "qwen3-next", "deepseek-v3", "deepseek-v3.2"]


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
def test_graphs_in_4_bits_agree_with_the_references(tiny, family):
    prompts = random_prompts(3, 70, 1)
    params = [greedy(n) for n in (2, 4, 8)]

    def tokens(**options):
        with load(tiny(family)[0], quantization="int4", **SMALL | options) as llm:
            return tokens_of(llm.generate(prompts, params))

    assert tokens() == tokens(kernels="torch", enforce_eager=True)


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


@pytest.mark.parametrize("family", real_widths.FAMILIES)
def test_long_prompts_in_bf16_under_default_memory_settings(tmp_path, family):
    model = real_widths.save(family, tmp_path).cuda()
    with load(tmp_path, device="cuda", dtype="bfloat16") as llm:
        assert llm.engine.ranks.runner.cache.nbytes > torch.cuda.mem_get_info()[1] / 2
        outputs = llm.generate(random_prompts(12, 110, 2400), greedy(24, logprobs=0))
        assert_matches(model, outputs, tolerance=real_widths.BF16_TOLERANCE)
        heaviest = random_prompts(8191, *[30] * 255)
        params = SamplingParams(top_p=0.9, logprobs=20, prompt_logprobs=1, max_tokens=4)
        assert all(tokens_of(llm.generate(heaviest, params)))


def test_the_real_model_agrees_with_transformers_in_bf16(real_model):
    reference = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32).cuda()
    with LLM(real_model, num_gpu_blocks_override=256) as llm:
        prompts = ["A headrace carries water to the wheel of a mill. " * count for count in (1, 9, 200)]
        assert_matches(reference, llm.generate(prompts, greedy(24, logprobs=0)), tolerance=0.25)
        (reply,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], greedy(12))
        assert "Paris" in reply.outputs[0].text
