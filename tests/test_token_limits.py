"""`allowed_token_ids`, `bad_words`, `truncate_prompt_tokens` and `priority`, through `LLM`."""

import pytest
from support.chat_models import BOS, EOS, NUM_TOKENS, VOCAB
from support.reference import assert_idle, greedy, load, reference_logprobs, tokens_of

from headrace import SamplingParams, StructuredOutputsParams
from headrace.errors import PromptTooLongError, UserError

pytestmark = pytest.mark.slow
CONTEXT = 64


@pytest.fixture(scope="module")
def llm(chat_model):
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    options = {"max_model_len": CONTEXT, "block_size": 4, "num_gpu_blocks_override": 20, "max_num_seqs": 3}
    options["scheduling_policy"] = "priority"
    with load(chat_model[0], skip_tokenizer_init=False, speculative_config=drafts, **options) as llm:
        yield llm


def ids(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


def plain_greedy(model, prompt, allowed, bad_words, count):
    output = []
    for _ in range(count):
        logprobs = reference_logprobs(model, prompt + output)[-1]
        candidates = [
            token for token in allowed if not any([*output, token][-len(word) :] == word for word in bad_words)
        ]
        output.append(max(candidates, key=lambda token: logprobs[token]))
    return output


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("bad_words", [[], ["a"], ["ab", "ba", "cc", "aa", "dcd", "bbb", "dd"]])
def test_the_best_permitted_token_wins_under_drafts_and_preemption(llm, chat_model, in_flight, bad_words):
    llm.engine.max_in_flight = in_flight
    before = llm.engine.stats
    allowed = ids(llm, "abcd")
    limited = greedy(30, allowed_token_ids=allowed, bad_words=bad_words)
    prompts = ["a cab", "dad a", "free"]
    first, second, free = llm.generate(prompts, [limited, limited, greedy(30)])
    words = [ids(llm, word) for word in bad_words]
    for output in (first, second):
        assert output.outputs[0].token_ids == plain_greedy(chat_model[1], output.prompt_token_ids, allowed, words, 30)
    assert tokens_of([free]) == tokens_of(llm.generate("free", greedy(30)))
    assert llm.engine.stats.preemptions > before.preemptions and llm.engine.stats.drafts > before.drafts
    assert_idle(llm)


def test_a_bad_word_is_looked_for_in_the_output_alone_and_outweighs_a_bias(llm):
    a, b, c = ids(llm, "abc")
    params = greedy(3, logit_bias={b: 100, c: 50}, bad_words=["ab", "bb"], logprobs=0)
    assert llm.generate("a", params)[0].outputs[0].text == "bcb"
    assert tokens_of(llm.generate("a", greedy(2, logit_bias={b: 100}, allowed_token_ids=[a]))) == [[a, a]]


def test_draws_keep_to_the_allowed_tokens_and_to_min_tokens(llm):
    allowed = [*ids(llm, "xy"), EOS]
    params = SamplingParams(
        n=6, seed=0, top_k=20, top_p=0.99, min_tokens=5, allowed_token_ids=allowed, bad_words=["xx"]
    )
    for choice in llm.generate("go", params)[0].outputs:
        assert len(choice.text) >= 5 and set(choice.text) <= {"x", "y"} and "xx" not in choice.text


def test_limits_and_a_grammar_hold_together(llm):
    params = SamplingParams(
        n=4,
        seed=0,
        structured_outputs=StructuredOutputsParams(regex="[abc]{12}"),
        allowed_token_ids=[*ids(llm, "abz"), EOS],
        bad_words=["aa", "bb"],
    )
    for choice in llm.generate("go", params)[0].outputs:
        assert choice.text in ("ab" * 6, "ba" * 6) and choice.finish_reason == "stop"


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_dead_end_fails_alone_and_names_its_cause(llm, caplog, in_flight):
    llm.engine.max_in_flight = in_flight
    params = [
        SamplingParams(structured_outputs=StructuredOutputsParams(choice=["abc"]), bad_words=["bc"]),
        SamplingParams(allowed_token_ids=[*ids(llm, "a"), EOS], bad_words=["aaa"], min_tokens=3),
        greedy(8),
    ]
    outputs = [output.outputs[0] for output in llm.generate(["go"] * 3, params)]
    assert [choice.finish_reason for choice in outputs] == ["error", "error", "length"]
    assert [choice.text for choice in outputs[:2]] == ["ab", "aa"]
    assert caplog.text.count("after 2 tokens, allowed_token_ids and bad_words leave no token") == 2
    assert_idle(llm)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"allowed_token_ids": []}, "at least one token id"),
        ({"allowed_token_ids": [5, -1]}, "allowed_token_ids must be between"),
        ({"allowed_token_ids": [VOCAB]}, "outside the vocabulary"),
        ({"allowed_token_ids": [NUM_TOKENS]}, "leave no token"),
        ({"allowed_token_ids": [EOS], "bad_words": ["</s>"]}, "leave no token"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "min_tokens leaves no token"),
        ({"bad_words": "word"}, "must be a list"),
        ({"bad_words": [""]}, "not empty"),
        ({"bad_words": ["\ud800"]}, "surrogate"),
        ({"bad_words": ["a"] * 1025}, "at most 1024"),
        ({"bad_words": ["a" * 8193]}, "at most 8192"),
        ({"truncate_prompt_tokens": 0}, "at least 1"),
        ({"truncate_prompt_tokens": CONTEXT + 1}, "above the context limit"),
        ({"truncation_side": "top"}, "truncation_side"),
    ],
)
def test_settings_that_cannot_hold_are_refused(llm, settings, cause):
    with pytest.raises(UserError, match=cause):
        llm.generate("go", SamplingParams(**settings))


@pytest.mark.parametrize("filler", [1, 100, 100_000])
def test_truncation_keeps_one_end_of_a_prompt_and_its_bos(llm, filler):
    text = "start" + "-" * filler + "finish"
    (left,) = llm.generate(text, greedy(2, truncate_prompt_tokens=7))
    assert (left.prompt, left.prompt_token_ids) == ("finish", [BOS, *ids(llm, "finish")])
    assert tokens_of([left]) == tokens_of(llm.generate("finish", greedy(2)))
    options = {"truncate_prompt_tokens": 6, "truncation_side": "right"}
    assert llm.generate(text, greedy(2), tokenization_kwargs=options)[0].prompt_token_ids == [BOS, *ids(llm, "start")]
    (chat,) = llm.chat([{"role": "user", "content": text + "<s>"}], greedy(2, truncate_prompt_tokens=20))
    assert chat.prompt == "finish<s><|turn|>assistant:" and BOS not in chat.prompt_token_ids


def test_truncation_to_minus_one_leaves_room_for_the_output(llm):
    prompt = {"prompt_token_ids": list(range(5, 205))}
    (output,) = llm.generate(prompt, greedy(10, truncate_prompt_tokens=-1))
    assert output.prompt_token_ids == prompt["prompt_token_ids"][10 - CONTEXT :]
    assert len(output.outputs[0].token_ids) == 10
    with pytest.raises(PromptTooLongError):
        llm.generate(prompt, greedy(10))


def test_priority_decides_which_request_computes_a_shared_prefix(llm):
    outputs = llm.generate(["the same few pages"] * 3, greedy(1), priority=[0, -1, 7])
    assert [output.num_cached_tokens for output in outputs] == [16, 0, 16]
    for priority in ([1], 2**31, 0.5):
        with pytest.raises(UserError, match="priorit"):
            llm.generate(["a", "b"], priority=priority)
