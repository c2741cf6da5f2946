from collections import Counter
from itertools import product

import pytest
import torch
from support import REAL_MODEL, mtp, pools
from support.layouts import name_of
from support.reference import (
    CRAMPED,
    assert_idle,
    assert_matches,
    greedy,
    load,
    random_prompts,
    reference_logprobs,
    tokens_of,
)

from headrace import LLM, SamplingParams, StructuredOutputsParams, ops
from headrace.models.mtp import MultiTokenPredictor
from headrace.runner.speculation.mtp import MtpDrafter
from headrace.scheduler import drafts as policy

pytestmark = pytest.mark.slow

K = 3
NGRAM = {"method": "ngram", "num_speculative_tokens": K, "prompt_lookup_min": 1}
MTP = {"method": "mtp", "num_speculative_tokens": K}
FEW_TOKENS = dict.fromkeys([5, 6, 7], 30.0)  # Random weights repeat themselves only if they have little choice.


def acceptance(llm):
    load = llm.engine.stats
    return load.accepted_tokens / load.draft_tokens


@pytest.fixture
def never_pausing(monkeypatch):
    monkeypatch.setattr(policy, "_LONGEST_PAUSE", 0)


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("family", ["qwen3-moe", "glm-5"])
def test_every_sampling_option_gives_the_tokens_of_a_run_without_drafts(tiny, never_pausing, family, in_flight):
    common = {"max_tokens": 40, "logit_bias": FEW_TOKENS, "logprobs": 2, "seed": 1}
    params = [
        SamplingParams(temperature=0, **common),
        SamplingParams(temperature=0.3, top_p=0.9, n=2, prompt_logprobs=0, **common),
        SamplingParams(temperature=0, frequency_penalty=0.2, presence_penalty=1, repetition_penalty=1.05, **common),
        SamplingParams(temperature=0.5, top_k=2, min_tokens=20, stop_token_ids=[5, 6], **common),
    ]
    prompts, llm = random_prompts(30, 1, 12, 20), load(tiny(family)[0], speculative_config=NGRAM, **CRAMPED)
    llm.engine.max_in_flight = in_flight
    outputs, expected = llm.generate(prompts, params), load(tiny(family)[0]).generate(prompts, params)
    assert tokens_of(outputs) == tokens_of(expected)
    for output, plain in zip(outputs, expected):
        assert output.outputs[0].cumulative_logprob == pytest.approx(plain.outputs[0].cumulative_logprob, abs=1e-2)
    assert 0.1 < acceptance(llm) < 1 and llm.engine.stats.preemptions > 0
    # The pages that drafts were written to hold only confirmed tokens by the time they are shared.
    longer = {"prompt_token_ids": outputs[0].prompt_token_ids + outputs[0].outputs[0].token_ids}
    llm.generate(prompts[0], params[0])
    assert_matches(tiny(family)[1], again := llm.generate(longer, greedy(2, logprobs=3)))
    assert again[0].num_cached_tokens == 69
    assert_idle(llm)


@pytest.mark.parametrize("broken", [False, True])
def test_sampled_output_keeps_its_distribution_only_if_drafts_are_verified(tiny, monkeypatch, broken):
    (folder, model), prompt, tokens = tiny("llama3"), [5, 6, 7, 5, 7, 6], torch.tensor([5, 6, 7])
    if broken:
        monkeypatch.setattr(ops, "accept_drafts", lambda *_: None)
    config = NGRAM | {"num_speculative_tokens": 1, "disable_by_batch_size": 100}
    llm = load(folder, speculative_config=config, max_num_seqs=100)
    counts = Counter()
    for seed in range(10):  # A batch at a time, since a step with a prompt in it has no drafts.
        params = SamplingParams(n=100, seed=seed, max_tokens=3, logit_bias=FEW_TOKENS)
        counts.update(map(tuple, tokens_of(llm.generate({"prompt_token_ids": prompt}, params))))
    chances = {(): 1000.0}
    for _ in range(3):
        following = {start: reference_logprobs(model, [*prompt, *start])[-1, tokens].softmax(0) for start in chances}
        chances = {
            (*start, int(t)): chances[start] * float(p) for start in chances for t, p in zip(tokens, following[start])
        }
    statistic = sum((counts[output] - expected) ** 2 / expected for output, expected in chances.items() if expected > 5)
    assert llm.engine.stats.drafts > 500 and (statistic > 55) == broken  # p < 0.001 for 26 degrees of freedom


def test_drafting_backs_off_for_large_batches_and_poor_drafts(tmp_path):
    mtp.save("deepseek-v3", tmp_path)
    llm = load(tmp_path, speculative_config=MTP | {"disable_by_batch_size": 2})
    llm.generate(random_prompts(5, 5, 5), greedy(20))
    assert llm.engine.stats.drafts == 0
    llm.generate(random_prompts(5), greedy(300))
    assert 0 < llm.engine.stats.drafts < 15


@pytest.mark.parametrize(
    "family, right_drafts",
    [
        *product(["deepseek-v3", "deepseek-v3.2", "glm-5"], [0, 1, K]),
        ("glm-4.5", 1),
        ("glm-4.7-flash", 1),
        ("qwen3-next", 1),
        ("qwen3.5", 0),
    ],
)
def test_the_mtp_layer_matches_plain_pytorch_at_any_acceptance(
    tmp_path, monkeypatch, never_pausing, family, right_drafts
):
    """Its drafts are checked, and then replaced by ones that are right up to a chosen point."""
    (model, reference), prompt = mtp.save(family, tmp_path), random_prompts(21)[0]
    truth = prompt["prompt_token_ids"] + tokens_of(load(tmp_path).generate(prompt, greedy(20)))[0]
    propose, predict, logits = MtpDrafter.propose, MultiTokenPredictor.predict, []

    def recording_predict(*args):
        result = predict(*args)
        logits.append(result[0][0])
        return result

    def checked_propose(drafter, step):
        propose(drafter, step)
        known = int(step.positions[0]) + 1
        expected, expected_logits = reference.drafts(truth[:known], K)
        torch.testing.assert_close(torch.stack(logits[-K:]), expected_logits, atol=1e-3, rtol=0)
        assert step.tokens[1:].tolist() == expected
        step.tokens[1:] = (
            torch.tensor([token if i < right_drafts else token ^ 1 for i, token in enumerate(truth[known:][:K])]) % 203
        )

    monkeypatch.setattr(MultiTokenPredictor, "predict", recording_predict)
    monkeypatch.setattr(MtpDrafter, "propose", checked_propose)
    llm = load(tmp_path, speculative_config=MTP, **CRAMPED)
    llm.engine.max_in_flight = 2
    assert_matches(model, llm.generate(prompt, greedy(20, logprobs=2)))
    assert llm.engine.stats.drafts > 3 and acceptance(llm) == right_drafts / K


@pytest.mark.parametrize(
    "method, layout",
    [(MTP, {"tp": 2, "dcp": 2, "pcp": 2}), (MTP, {"dp": 2, "ep": True}), (NGRAM, {"tp": 2})],
    ids=name_of,
)
def test_with_several_ranks_and_the_pool(tmp_path, method, layout):
    model, _ = mtp.save("deepseek-v3.2", tmp_path)
    prompts, params = random_prompts(25, 3), [greedy(n, logit_bias=FEW_TOKENS) for n in (30, 9)]
    with pools.start(tmp_path, tmp_path / "pool", layout, speculative_config=method) as llm:
        llm.engine.max_in_flight = 2
        assert tokens_of(llm.generate(prompts, params)) == tokens_of(load(tmp_path).generate(prompts, params))
        assert llm.engine.stats.drafts > 0
    with pools.start(tmp_path, tmp_path / "pool", speculative_config=method) as llm:
        assert llm.generate(prompts[0], greedy(1))[0].num_cached_tokens == 24
        assert_matches(model, llm.generate(prompts[0], greedy(12, logprobs=1)))


def test_the_real_model_quotes_with_stop_strings_and_grammars():
    passage = (
        "The miller opened the gate at dawn, and the water ran down the headrace to the wheel, which began to turn."
    )
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {passage}"}]
    constrained = StructuredOutputsParams(regex="The miller [a-z ]+")
    params = [
        SamplingParams(temperature=0, max_tokens=30, **extra)
        for extra in ({"stop": "headrace"}, {"structured_outputs": constrained})
    ]
    answers = []
    for config in (None, NGRAM):
        with LLM(REAL_MODEL, dtype="float32", speculative_config=config) as llm:
            answers += [[(o.text, o.token_ids) for each in params for o in llm.chat(messages, each)[0].outputs]]
            assert config is None or acceptance(llm) > 0.5
    assert answers[0] == answers[1] and answers[0][0][0].endswith("down the ")


@pytest.mark.parametrize(
    "family, config, cause",
    [
        ("llama", MTP, "needs a DeepSeek or GLM checkpoint"),
        ("deepseek-v3", MTP, r"lacks the tensor model\.layers\.2\.eh_proj"),
        ("qwen3-next", MTP, r"lacks the tensor mtp\.fc"),
        ("llama", NGRAM | {"method": "eagle"}, "eagle"),
        ("llama", NGRAM | {"model": "other"}, "model"),
        ("llama", {"method": "ngram"}, "num_speculative_tokens"),
    ],
)
def test_what_cannot_draft_is_refused_by_name(tiny, family, config, cause):
    with pytest.raises(ValueError, match=cause):
        load(tiny(family)[0], speculative_config=config)
