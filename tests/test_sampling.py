"""Sampling through `LLM`, against plain references."""

import json
import shutil
from collections import Counter

import pytest
import torch
from support.reference import (
    CRAMPED,
    assert_idle,
    greedy,
    load,
    random_prompts,
    reference_logprobs,
    tokens_of,
)
from support.tiny_models import VOCAB

from headrace import SamplingParams
from headrace.ops.sampling import gumbel_noise

PROMPT = random_prompts(6)[0]


@pytest.fixture(scope="module")
def llm(tiny):
    return load(tiny("llama3")[0])


def sorted_reference(logprobs, temperature=1.0, top_k=VOCAB, top_p=1.0, min_p=0.0):
    probabilities, order = (logprobs.double() / temperature).softmax(0).sort(descending=True)
    probabilities[probabilities < min_p * probabilities[0]] = 0
    probabilities[top_k:] = 0
    probabilities /= probabilities.sum()
    probabilities[probabilities.cumsum(0) - probabilities >= top_p] = 0
    return torch.zeros(VOCAB).double().index_put((order,), probabilities / probabilities.sum())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 7},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"temperature": 2.0, "top_k": 30, "top_p": 0.7},
    ],
)
def test_draws_follow_the_filtered_distribution(tiny, llm, settings):
    expected = 3072 * sorted_reference(reference_logprobs(tiny("llama3")[1], [9])[-1], **settings)
    params = [SamplingParams(n=1024, seed=seed, max_tokens=1, **settings) for seed in range(3)]
    counts = Counter(tokens[0] for tokens in tokens_of(llm.generate([{"prompt_token_ids": [9]}] * 3, params)))
    observed, common = torch.tensor([counts[token] for token in range(VOCAB)]), expected > 5
    assert observed[expected == 0].sum() == 0
    freedom = int(common.sum())
    assert ((observed - expected) ** 2 / expected)[common].sum() < freedom + 4 * (2 * freedom) ** 0.5


def test_noise_is_independent_between_neighbouring_tokens_positions_and_seeds():
    ids = torch.arange(100_001, dtype=torch.int32)
    noise = [gumbel_noise(ids, *key) for key in [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2)]]
    correlation = torch.stack([each[1:] for each in noise] + [noise[0][:-1]]).corrcoef()
    assert (correlation - torch.eye(5)).abs().max() < 0.015
    assert noise[0].mean() == pytest.approx(0.5772, abs=0.015) and noise[0].std() == pytest.approx(1.2825, abs=0.015)


def test_a_seed_gives_the_same_tokens_in_any_batch_and_under_preemption(tiny, llm):
    seeded = SamplingParams(
        seed=-5, top_p=0.9, presence_penalty=1.5, repetition_penalty=1.3, max_tokens=40, ignore_eos=True
    )
    (alone,) = tokens_of(llm.generate(PROMPT, seeded))
    neighbours = [
        greedy(40),
        SamplingParams(top_k=3, max_tokens=9),
        SamplingParams(min_p=0.3, max_tokens=40),
        seeded,
    ]
    cramped = load(tiny("llama3")[0], **CRAMPED)
    for engine in (llm, cramped):
        assert tokens_of(engine.generate([*random_prompts(9, 20, 3, seed=1), PROMPT], neighbours))[3] == alone
    assert cramped.engine.stats.preemptions > 0


def test_choices_are_independent_and_repeatable(llm):
    first, second, other = (tokens_of(llm.generate(PROMPT, SamplingParams(n=4, seed=seed))) for seed in (1, 1, -1))
    assert first == second and len({tuple(tokens) for tokens in first + other}) == 8
    assert len({tuple(tokens) for tokens in tokens_of(llm.generate([PROMPT] * 4, SamplingParams()))}) == 4


@pytest.mark.parametrize("settings", [{"temperature": 1e-8}, {"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1.0}])
def test_extreme_settings_are_greedy(llm, settings):
    outputs = llm.generate([PROMPT] * 2, [greedy(), greedy(**{"temperature": 1.0} | settings)])
    assert outputs[0].outputs[0].token_ids == outputs[1].outputs[0].token_ids


def test_top_k_above_the_vocabulary_filters_nothing(llm):
    plain, huge = tokens_of(llm.generate([PROMPT] * 2, [SamplingParams(seed=1, top_k=k) for k in (-1, 2**40)]))
    assert plain == huge


@pytest.mark.parametrize("in_flight", [1, 2])
def test_penalties_and_bias_see_the_newest_token_and_stay_with_their_request(tiny, in_flight):
    folder, model = tiny("llama3")
    llm, prompt, expected = load(folder, max_num_seqs=1), PROMPT["prompt_token_ids"], []
    llm.engine.max_in_flight = in_flight
    for _ in range(30):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + expected])).logits[0, -1]
        logits[7] += 5
        seen = list({*prompt, *expected})
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.2, logits[seen] * 1.2)
        for token, count in Counter(expected).items():
            logits[token] -= 0.3 * count - 0.5
        expected.append(int(logits.argmax()))
    adjusted = greedy(30, logit_bias={7: 5}, repetition_penalty=1.2, frequency_penalty=0.3, presence_penalty=-0.5)
    params = [greedy(30), adjusted, greedy(30), greedy(30, min_tokens=1), adjusted]
    before, first, after, neutral, second = tokens_of(llm.generate([PROMPT] * 5, params))
    assert first == second == expected != before and before == after == neutral


def test_generation_config_supplies_defaults_and_every_eos(tiny, tmp_path):
    shutil.copytree(tiny("llama3")[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [4, 5], "top_k": 1, "max_new_tokens": 3})
    )
    llm = load(tmp_path)
    assert tokens_of(llm.generate(PROMPT)) == tokens_of(llm.generate(PROMPT, greedy(3)))
    assert tokens_of(llm.generate(PROMPT, SamplingParams(top_k=0, max_tokens=3))) != tokens_of(llm.generate(PROMPT))
    for eos in (4, 5):
        (output,) = llm.generate(PROMPT, SamplingParams(logit_bias={eos: 100, 9 - eos: 50}, min_tokens=3))[0].outputs
        assert output.token_ids[3:] == [eos] and not {4, 5} & set(output.token_ids[:3])
        assert (output.finish_reason, output.stop_reason) == ("stop", None)
    (output,) = llm.generate(PROMPT, SamplingParams(logit_bias={8: 100}, stop_token_ids=[8]))[0].outputs
    assert (output.token_ids, output.stop_reason) == ([8], 8)


def test_logprob_ranks_and_totals(tiny, llm):
    (output,) = llm.generate(PROMPT, SamplingParams(seed=0, logprobs=2, max_tokens=5, ignore_eos=True))[0].outputs
    expected = reference_logprobs(tiny("llama3")[1], PROMPT["prompt_token_ids"] + output.token_ids)[5:]
    for row, token, entries in zip(expected, output.token_ids, output.logprobs):
        ranks = {other: rank for rank, other in enumerate(row.argsort(descending=True).tolist(), 1)}
        assert {t: entry.rank for t, entry in entries.items()} == {
            t: r for t, r in ranks.items() if r <= 2 or t == token
        }
    assert output.cumulative_logprob == pytest.approx(
        sum(map(lambda row, t: float(row[t]), expected, output.token_ids)), abs=1e-3
    )


def test_a_request_with_nan_logits_fails_alone(tiny, caplog):
    llm = load(tiny("llama3")[0], block_size=2)
    with torch.inference_mode():
        llm.engine.ranks.runner.model.vocabulary.embedding[1] = torch.nan
    poisoned = {"prompt_token_ids": [9, 1, 9, 9, 9]}
    for _ in range(2):
        bad, good = llm.generate([poisoned, PROMPT], greedy(logprobs=1))
        assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids, bad.num_cached_tokens) == (
            "error",
            [],
            0,
        )
        assert tokens_of([good]) == tokens_of(llm.generate(PROMPT, greedy()))
    assert "not finite" in caplog.text
    assert_idle(llm)
