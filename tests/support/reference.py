"""Runs prompts through Headrace, and checks every logprob against transformers."""

import random

import torch

from headrace import LLM, SamplingParams
from support.tiny_models import VOCAB

# Tiny pages, an odd chunk size, and too few pages for the whole batch.
CRAMPED = {"block_size": 3, "max_num_batched_tokens": 17, "num_gpu_blocks_override": 30, "max_model_len": 90}


def load(folder, **options):
    """The self-check is off, since it would hide a wrong kernel behind its reference."""
    defaults = {"dtype": "float32", "skip_tokenizer_init": True, "device": "cpu", "self_check": False}
    return LLM(folder, **defaults | options)


@torch.inference_mode()
def poison_cache(llm):
    for cache in llm.engine.ranks.runner.caches.values():
        cache[:100].fill_(torch.nan)


def random_prompts(*lengths, seed=0):
    rng = random.Random(seed)
    return [{"prompt_token_ids": rng.choices(range(3, VOCAB), k=length)} for length in lengths]


def greedy(max_tokens=8, **settings):
    return SamplingParams(**{"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True} | settings)


def tokens_of(outputs):
    return [choice.token_ids for output in outputs for choice in output.outputs]


@torch.no_grad()
def reference_logprobs(model, tokens):
    return model(torch.tensor([tokens], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def assert_matches(model, outputs, tolerance=1e-3):
    for output in outputs:
        prompt, choice = output.prompt_token_ids, output.outputs[0]
        expected = reference_logprobs(model, prompt + choice.token_ids)
        assert len(choice.logprobs) == len(choice.token_ids) > 0
        reported = list(enumerate(choice.logprobs, len(prompt)))
        if output.prompt_logprobs is not None:
            assert len(output.prompt_logprobs) == len(prompt) and output.prompt_logprobs[0] is None
            reported += list(enumerate(output.prompt_logprobs))[1:]
        for position, entries in reported:
            assert (prompt + choice.token_ids)[position] in entries
            for token, entry in entries.items():
                assert abs(entry.logprob - expected[position - 1, token]) < tolerance, (position, token)
        for position, token in enumerate(choice.token_ids, len(prompt)):
            assert expected[position - 1].max() - expected[position - 1, token] < 2 * tolerance


def assert_idle(llm):
    """No page or row has leaked, and the engine still answers."""
    engine = llm.engine
    while engine.has_work:
        assert engine.step() == []
    if engine.transfers:
        engine.transfers.wait_for_jobs()
        engine.step()
    assert engine.stats.cache_usage == 0
    assert llm.generate(random_prompts(3), greedy(2))[0].outputs[0].finish_reason == "length"
