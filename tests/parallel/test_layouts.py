"""Each layout, in real processes, against transformers' logprobs."""

import pytest
from support import exhaustive, tiny_models
from support.layouts import name_of, start
from support.reference import assert_idle, assert_matches, greedy, load, random_prompts, tokens_of

from headrace import SamplingParams

pytestmark = pytest.mark.slow

FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    "family, overrides, layout",
    [
        ("llama3", {}, {"tp": 2}),
        ("mistral", {}, {"tp": 3}),
        ("qwen2", {"num_attention_heads": 4}, {"tp": 4}),  # more ranks than KV heads
        ("granite-moe", {}, {"tp": 2}),
        ("deepseek-v2", {}, {"tp": 3}),
        ("qwen3-moe", {}, {"tp": 2, "ep": True}),
        ("minimax-m2", {}, {"tp": 2, "ep": True}),
        ("gemma3", {}, {"tp": 2}),
        exhaustive("minimax-m2", {"num_attention_heads": 4}, {"tp": 4, "dcp": 2}),  # Ranks share KV heads.
        exhaustive("glm-4.5", {}, {"tp": 2}),
        exhaustive("mixtral", {}, {"tp": 2}),
        ("llama", {}, {"dp": 2}),
        ("deepseek-v2-lite", {}, {"dp": 2, "tp": 2, "ep": True}),
        ("qwen3", {"num_attention_heads": 4}, {"tp": 4, "dcp": 2}),
        ("granite", {}, {"pcp": 2}),
        ("minimax-m2", {"num_key_value_heads": 1}, {"tp": 2, "dcp": 2}),
        exhaustive("glm-4.5", {}, {"pcp": 2}),
        ("qwen3-moe", {"num_key_value_heads": 1}, {"tp": 2, "dcp": 2, "pcp": 2}),
        ("deepseek-v3", FOUR_HEADS, {"tp": 2, "dcp": 2, "pcp": 2, "ep": True}),
        ("glm-5", {}, {"tp": 2, "dcp": 2, "pcp": 2}),
        ("deepseek-v3.2", {}, {"dp": 2, "pcp": 2, "ep": True}),
    ],
    ids=name_of,
)
def test_layout_gives_the_single_rank_result(tmp_path, family, overrides, layout):
    model = tiny_models.save(family, tmp_path, **overrides)
    # The shortest prompts leave ranks with no token and no page.
    prompts = random_prompts(1, 2, 24, 70, 44, 44, 44, 5)
    seeded = SamplingParams(seed=1, top_p=0.9, frequency_penalty=0.5, max_tokens=6)
    with start(tmp_path, layout) as llm:
        llm.engine.max_in_flight = 2
        assert_matches(model, llm.generate(prompts, greedy(14, logprobs=3, prompt_logprobs=1)))
        assert llm.engine.stats.preemptions > 0
        for _ in range(2):  # Alone, so that any other replica is idle.
            outputs = llm.generate(prompts[3], greedy(3, logprobs=3))
            assert_matches(model, outputs)
        assert outputs[0].num_cached_tokens == 69
        assert tokens_of(llm.generate(prompts[2], seeded)) == tokens_of(load(tmp_path).generate(prompts[2], seeded))
        assert_idle(llm)


def test_all_tokens_on_one_expert(tmp_path):
    model = tiny_models.save("deepseek-v3", tmp_path, num_experts_per_tok=1)
    model.model.layers[1].mlp.gate.e_score_correction_bias.data[11] = 100
    model.save_pretrained(tmp_path)
    with start(tmp_path, {"dp": 3, "ep": True}) as llm:
        assert_matches(model, llm.generate(random_prompts(30, 7), greedy(4, logprobs=2)))


@pytest.mark.parametrize(
    "family, layout, problem, remedy",
    [
        ("llama", {"tp": 4}, "6 attention heads do not divide by 4", "tensor_parallel_size=2, data_parallel_size=2"),
        ("llama", {"tp": 3}, "2 KV heads", "prefill_context_parallel_size=3"),
        ("llama", {"tp": 2, "dcp": 2}, "hold each KV head, which is 1", "\n  tensor_parallel_size=2\n"),
        ("deepseek-v3", {"tp": 3, "dcp": 2}, "which is 3", "tensor_parallel_size=3, decode_context_parallel_size=3"),
        ("llama", {"dp": 2, "ep": True}, "0 experts", "\n  data_parallel_size=2\n"),
    ],
)
def test_an_impossible_layout_is_refused_with_those_that_work(tiny, family, layout, problem, remedy):
    with pytest.raises(ValueError, match=problem) as refusal:
        start(tiny(family)[0], layout)
    assert remedy in str(refusal.value)


@pytest.mark.exhaustive
def test_context_parallelism_is_refused_with_sinks_even_if_the_window_never_slides(tiny):
    with pytest.raises(ValueError, match="attention sinks"):
        start(tiny("gpt-oss")[0], {"pcp": 2}, max_model_len=10)


def test_a_step_large_enough_to_overlap_its_reductions(tmp_path):
    model = tiny_models.save("llama3", tmp_path)
    with load(tmp_path, tensor_parallel_size=2, max_num_batched_tokens=4096) as llm:
        assert_matches(model, llm.generate(random_prompts(*[430] * 5), greedy(1, logprobs=3)))
