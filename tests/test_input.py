"""Bad input gets an error that names its cause, and the engine goes on."""

import math
import shutil

import numpy as np
import pytest
from support.reference import assert_idle, greedy, load, random_prompts, tokens_of
from support.tiny_models import VOCAB

from headrace import SamplingParams
from headrace.frontend.renderer import Prompt


@pytest.fixture(scope="module")
def llm(tiny):
    return load(tiny("llama")[0], max_model_len=32)


@pytest.mark.parametrize(
    "settings",
    [
        {"seed": 2**64},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"temperature": "hot"},
        {"temperature": 10**400},
        {"logit_bias": {"9" * 5000: 1}},
        {"top_p": -1},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n": 10**6},
        {"n": None},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"logprobs": -2},
        {"repetition_penalty": 0},
        {"logit_bias": {-1: 1}},
        {"logit_bias": {1: math.nan}},
        {"stop": [""]},
        {"stop": ["a"] * 10**5},
        {"stop_token_ids": [-1]},
        {"best_of": 2},
    ],
)
def test_bad_sampling_params(settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        SamplingParams(**settings)


@pytest.mark.parametrize(
    "prompt, settings, cause",
    [
        ({"prompt_token_ids": []}, {}, "prompt 1: the prompt is empty"),
        ({"prompt_token_ids": [1]}, {"logprobs": 21}, "logprobs is 21.*max_logprobs allows 20"),
        ({"prompt_token_ids": [-1]}, {}, "token id -1 in the prompt"),
        ({"prompt_token_ids": [VOCAB]}, {}, f"token id {VOCAB} in the prompt"),
        ({"prompt_token_ids": [2**40]}, {}, "list of token ids"),
        ({"prompt_token_ids": [1.5]}, {}, "list of token ids"),
        ({"prompt_token_ids": [1] * 32}, {}, "32 tokens.*limit of 32"),
        ({"prompt_token_ids": [1], "cache_salt": 5}, {}, "cache_salt"),
        ({"prompt_token_ids": [1], "multi_modal_data": {}}, {}, "multi_modal_data"),
        ({"prompt_token_ids": [1]}, {"logit_bias": {VOCAB: 1}}, "in logit_bias"),
        ({"prompt_token_ids": [1]}, {"stop_token_ids": [VOCAB], "min_tokens": 1}, "in stop_token_ids"),
        ({"prompt_token_ids": [1]}, {"stop_token_ids": list(range(VOCAB)), "min_tokens": 1}, "no token to sample"),
        ({"prompt_token_ids": [1]}, {"stop": "x"}, "need a tokenizer"),
        ("text", {}, "needs a tokenizer"),
        (7, {}, "not int"),
    ],
)
def test_a_bad_request_runs_nothing(llm, prompt, settings, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate([*random_prompts(3), prompt], [greedy(), SamplingParams(**settings)])
    assert not llm.engine.has_work
    assert_idle(llm)


def test_params_changed_after_they_were_made_are_checked_too(llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(ValueError, match="top_p"):
        llm.generate(random_prompts(3), params)


def test_sampling_params_take_the_checkpoints_defaults_only_when_asked(tiny, tmp_path):
    shutil.copytree(tiny("llama")[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"repetition_penalty": 0.01, "temperature": 0}')
    with load(tmp_path) as llm:

        def run(params):
            return tokens_of(llm.generate(random_prompts(9), params))

        neutral = run(SamplingParams(temperature=0, repetition_penalty=1))
        penalized = run(SamplingParams(temperature=0, repetition_penalty=0.01))
        assert run(SamplingParams(temperature=0)) == neutral != penalized
        assert run(None) == run(llm.get_default_sampling_params()) == penalized
        assert run(SamplingParams(temperature=None, repetition_penalty=None)) == penalized
    params = SamplingParams()
    assert (params.temperature, params.top_p, params.top_k, params.min_p, params.repetition_penalty) == (1, 1, 0, 0, 1)


def test_prompts_share_their_settings_and_each_is_scored_once(llm):
    params = SamplingParams(n=3, prompt_logprobs=1, stop_token_ids=[5, 7] * 50_000, logit_bias={9: 1})
    groups = llm._open([Prompt([3, 4]), Prompt([6])], [params] * 2)
    requests = [choice.request for group in groups for choice in group]
    assert [request.prompt_logprobs for request in requests] == [1, None, None] * 2
    assert len({(id(each.stop_token_ids), id(each.sampling.logit_bias)) for each in requests}) == 1
    assert params.stop_token_ids == [5, 7]


def test_numpy_values_and_empty_batches_are_accepted(llm):
    params = SamplingParams(temperature=np.float32(0), max_tokens=np.int64(8), ignore_eos=True)
    plain = tokens_of(llm.generate({"prompt_token_ids": [3, 4, 5]}, greedy()))
    assert tokens_of(llm.generate({"prompt_token_ids": np.arange(3, 6)}, params)) == plain
    assert llm.generate([]) == []


def test_output_ends_at_the_context_limit(llm):
    outputs = llm.generate(random_prompts(31, 20), [greedy(100), greedy(None)])
    assert [(len(o.outputs[0].token_ids), o.outputs[0].finish_reason) for o in outputs] == [
        (1, "length"),
        (12, "length"),
    ]


def test_an_interrupt_within_a_step_leaves_a_working_engine(llm, monkeypatch):
    def interrupt(plan):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine.ranks.runner, "execute", interrupt)
        llm.generate(random_prompts(5, 9), greedy())
    assert_idle(llm)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"enable_lora": True}, "does not support the option enable_lora"),
        ({"dtype": "int8"}, "dtype"),
        ({"block_size": 0}, "block_size"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "PyTorch sees"),
        ({"max_model_len": 513}, "context is 512"),
        ({"max_model_len": 512, "num_gpu_blocks_override": 2}, "cache holds 128 tokens"),
    ],
)
def test_bad_options(tiny, options, cause):
    with pytest.raises(ValueError, match=cause):
        load(tiny("llama")[0], **options)


def test_a_small_cache_lowers_the_default_context_limit_and_says_so(tiny, caplog):
    llm = load(tiny("llama")[0], num_gpu_blocks_override=1)
    assert "context limit is 64" in caplog.text
    assert len(tokens_of(llm.generate(random_prompts(60), greedy(None)))[0]) == 4


def test_a_closed_llm_says_so(tiny):
    with load(tiny("llama")[0]) as llm:
        pass
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate(random_prompts(3))
