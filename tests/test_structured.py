"""Structured output and prompt scoring in `LLM`. The model is random, so only the masks make its output valid."""

import json
import re
import shutil

import pytest
from support.reference import assert_idle, greedy, load, random_prompts, reference_logprobs, tokens_of

from headrace import SamplingParams, StructuredOutputsParams

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 4}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
pytestmark = pytest.mark.slow
PATTERN = r"[a-f]{20}-\d{3}é"


@pytest.fixture(scope="module")
def llm(chat_model):
    with load(chat_model[0], skip_tokenizer_init=False) as llm:
        yield llm


def under(constraint, **settings):
    settings = {"max_tokens": 400, "seed": 0} | settings
    return SamplingParams(structured_outputs=StructuredOutputsParams(**constraint), **settings)


def favouring(llm, text, bias=50):
    return dict.fromkeys(llm.get_tokenizer().encode(text, add_special_tokens=False), bias)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize(
    "constraint, holds",
    [
        ({"json": SCHEMA}, lambda text: list(map(type, json.loads(text).values())) == [str, int]),
        ({"json": json.dumps({"enum": [1, "b"]})}, lambda text: json.loads(text) in (1, "b")),
        ({"regex": PATTERN}, re.compile(PATTERN).fullmatch),
        ({"choice": ['a "b"', "🙂"]}, lambda text: text in ('a "b"', "🙂")),
        ({"choice": ["", *map(str, range(5000))]}, lambda text: int(text or 0) < 5000),
        ({"regex": "<think>/\n?"}, lambda text: text.strip() == "<think>/"),
        ({"grammar": 'root ::= "(" ("x" | "y") ")"'}, lambda text: text in ("(x)", "(y)")),
        ({"grammar": 'start: "[" /[ab]/ "]"'}, lambda text: text in ("[a]", "[b]")),
    ],
)
def test_output_matches_its_constraint(llm, constraint, holds, temperature):
    for choice in llm.generate("go", under(constraint, n=3, temperature=temperature))[0].outputs:
        assert choice.finish_reason == "stop" and holds(choice.text), choice.text


@pytest.mark.parametrize("in_flight", [1, 2])
def test_overlap_chunks_and_preemption_change_no_output(llm, chat_model, in_flight):
    prompts = random_prompts(*range(3, 35, 4))
    params = [under({"regex": PATTERN}, seed=seed, max_tokens=40) if seed % 3 else greedy(20) for seed in range(8)]
    expected = [tokens_of(llm.generate(prompt, each))[0] for prompt, each in zip(prompts, params)]
    cramped = {"block_size": 3, "max_num_batched_tokens": 7, "num_gpu_blocks_override": 30, "max_model_len": 90}
    tight = load(chat_model[0], skip_tokenizer_init=False, max_num_seqs=4, **cramped)
    tight.engine.max_in_flight = in_flight
    assert tokens_of(tight.generate(prompts, params)) == expected
    assert tight.engine.stats.preemptions > 0
    assert_idle(tight)


def test_a_vocabulary_that_fills_its_last_word_of_bits(chat_model, tmp_path):
    shutil.copytree(chat_model[0], tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 288}))
    with load(tmp_path, skip_tokenizer_init=False, load_format="dummy") as llm:
        (output,) = llm.generate("go", under({"regex": PATTERN}, n=2))
    assert all(re.fullmatch(PATTERN, choice.text) for choice in output.outputs)


@pytest.mark.parametrize("filler", [" ", "\n"])
def test_a_model_stuck_on_whitespace_still_closes_its_value(llm, filler):
    schema = {"type": "array", "items": {"type": "number"}, "minItems": 1, "maxItems": 1}
    choice = llm.generate("go", under({"json": schema}, logit_bias=favouring(llm, filler)))[0].outputs[0]
    assert choice.finish_reason == "stop" and len(json.loads(choice.text)) == 1 and filler * 30 in choice.text


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_a_run_of_digits_is_never_cut(llm, kind):
    schema = {"type": "array", "items": {"type": kind}, "minItems": 1}
    params = under({"json": schema}, logit_bias=favouring(llm, "7") | favouring(llm, "["), max_tokens=101)
    assert llm.generate("go", params)[0].outputs[0].text == "[" + "7" * 100


def test_a_model_cannot_invent_keys(llm):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    eager = favouring(llm, ",")
    assert json.loads(llm.generate("go", under({"json": schema}, logit_bias=eager))[0].outputs[0].text) == {"a": 1}
    opened = under({"json": schema | {"additionalProperties": True}}, logit_bias=eager, max_tokens=60)
    assert "," in llm.generate("go", opened)[0].outputs[0].text


def test_an_array_with_unique_items_has_no_repeat_or_fails(llm):
    def outputs(items):
        schema = {"type": "array", "items": items, "minItems": 3, "maxItems": 3, "uniqueItems": True}
        return llm.generate("go", under({"json": schema}, n=3, logit_bias=favouring(llm, "1")))[0].outputs

    assert [sorted(json.loads(each.text)) for each in outputs({"enum": [1, 2, 3]})] == [[1, 2, 3]] * 3
    assert {each.finish_reason for each in outputs({"type": "integer", "minimum": 0, "maximum": 9})} == {"error"}


def test_digits_within_a_string_are_not_cut_short(llm):
    params = under({"json": {"type": "string", "maxLength": 50}}, logit_bias=favouring(llm, "7"))
    assert json.loads(llm.generate("go", params)[0].outputs[0].text) == "7" * 50


@pytest.mark.parametrize("thinking, start", [("on", ""), ("model's choice", "<think>")])
def test_the_grammar_binds_where_reasoning_ends(llm, thinking, start):
    bias = favouring(llm, "<think>", 9) | favouring(llm, "</think>", 4) | favouring(llm, "</s>", 100)
    params = under({"choice": ["yes", "no"]}, logit_bias=bias)
    (output,) = llm.chat([{"role": "user", "content": "?"}], params, chat_template_kwargs={"thinking": thinking})
    reasoning, answer = output.outputs[0].text.split("</think>")
    assert reasoning.startswith(start) and len(reasoning) > len(start) and answer in ("yes", "no")


@pytest.mark.parametrize(
    "constraint, cause",
    [
        ({"json": "{"}, "not valid"),
        ({"json": {"type": "strin"}}, "strin"),
        ({"json": {"contains": {"const": 1}, "x-guidance": {"lenient": True}}}, "contains"),
        ({"json": {"$ref": "file:///no/such/schema.json"}}, "does not fetch"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"regex": "(a"}, "unclosed"),
        ({"regex": 7}, "regex"),
        ({"regex": "a" * 2**20}, "limit"),
        ({"grammar": "\n" * 3000}, "3000 lines"),
        ({"choice": ["a" * 2**20]}, "limit"),
        ({"choice": []}, "empty"),
        ({"grammar": "start: missing"}, "missing"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ],
)
def test_a_bad_constraint_is_refused(llm, constraint, cause):
    with pytest.raises(ValueError, match=cause):
        llm.generate("go", under(constraint))
    assert_idle(llm)


@pytest.mark.parametrize("in_flight", [1, 2])
def test_max_tokens_0_scores_prompts_up_to_the_whole_context(chat_model, in_flight):
    llm = load(chat_model[0], max_model_len=12, block_size=4, num_gpu_blocks_override=3, max_num_batched_tokens=5)
    llm.engine.max_in_flight = in_flight
    for output in llm.generate(random_prompts(1, 12, 6), SamplingParams(max_tokens=0, prompt_logprobs=0)):
        prompt = output.prompt_token_ids
        expected = [row[token] for row, token in zip(reference_logprobs(chat_model[1], prompt).tolist(), prompt[1:])]
        scored = [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], prompt[1:])]
        assert scored == pytest.approx(expected, abs=1e-3)
        assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([], "length")
    assert_idle(llm)
