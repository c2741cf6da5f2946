"""fp32 logprobs against transformers, on a small random model of each family."""

import pytest
import torch
from support.reference import CRAMPED, assert_idle, assert_matches, greedy, load, poison_cache, random_prompts
from support.tiny_models import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_default_settings(tiny, family):
    folder, model = tiny(family)
    llm, prompts = load(folder), random_prompts(1, 2, 63, 64, 65, 400)
    poison_cache(llm)
    assert_matches(model, llm.generate(prompts, greedy(logprobs=5, prompt_logprobs=2)))
    prompts.append({"prompt_token_ids": prompts[-1]["prompt_token_ids"][:100] + [5] * 300})
    again = llm.generate(prompts, greedy(logprobs=5))
    assert_matches(model, again)
    assert [output.num_cached_tokens for output in again] == [0, 0, 0, 0, 64, 384, 64]


@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_pages_odd_chunks_and_preemption(tiny, family):
    folder, model = tiny(family)
    llm = load(folder, **CRAMPED)
    llm.engine.max_in_flight = 2
    poison_cache(llm)
    assert_matches(model, llm.generate(random_prompts(18, 1, 35, 4, 60), greedy(25, logprobs=3, prompt_logprobs=1)))
    assert llm.engine.scheduler.preemptions > 0
    assert_idle(llm)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 0.25), ("float16", 0.03)])
def test_narrow_dtypes(tiny, dtype, tolerance):
    folder, model = tiny("llama3")
    llm = load(folder, dtype=dtype, **CRAMPED)
    assert llm.engine.runner.cache.dtype == getattr(torch, dtype)
    assert_matches(model, llm.generate(random_prompts(30, 3), greedy(logprobs=0)), tolerance)
