"""Responses of the real engine, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from support import chat_models
from support.reference import reference_logprobs
from support.servers import events, with_and_without_overlap

import headrace

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:deprecated"),  # OpenAI has retired /v1/completions; vLLM has not.
    with_and_without_overlap,
]

HELLO = [{"role": "user", "content": "Hello"}]
TOKENIZER = chat_models.make_tokenizer()


def complete(server, prompt, extra=None, **settings):
    settings = {"model": "tiny", "temperature": 0, "max_tokens": 8} | settings
    return server.client.completions.create(prompt=prompt, extra_body={"ignore_eos": True} | (extra or {}), **settings)


def chat(server, messages=HELLO, **settings):
    return server.client.chat.completions.create(messages=messages, **{"model": "tiny", "max_tokens": 8} | settings)


def test_models_version_and_start_up_log(server):
    assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [
        ("tiny", chat_models.CONTEXT),
        ("org/alias", chat_models.CONTEXT),
    ]
    assert server.client.models.retrieve("org/alias").id == "org/alias"
    assert chat(server, model="org/alias").model == "tiny"
    with pytest.raises(openai.NotFoundError, match=r"gpt-4.*tiny"):
        chat(server, model="gpt-4")
    assert server.json("/version") == {"version": headrace.__version__}
    tokens = 16 * int(server.ask("/metrics")[1].split('num_gpu_blocks="')[1].split('"')[0])
    assert f"a cache of {tokens:,} tokens, a context of 65,536" in server.log
    assert "reasoning in <think> blocks, tool calls as hermes" in server.log


def test_a_seeded_chat_is_the_same_streamed_and_whole(server):
    settings = {"seed": 3, "n": 3, "max_tokens": 40, "logprobs": True, "top_logprobs": 2, "stop": ["a", "bc"]}
    whole = chat(server, **settings)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **settings)
    assert last.choices == [] and len({chunk.id for chunk in chunks}) == 1
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (whole.usage.prompt_tokens, whole.usage.total_tokens)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        streamed, expected = [entry for part in parts for entry in part.logprobs.content], choice.logprobs.content
        assert [each.bytes for each in streamed] == [each.bytes for each in expected]
        assert [each.logprob for each in streamed] == pytest.approx([each.logprob for each in expected], abs=1e-4)
        assert {len(each.top_logprobs) for each in streamed} == {2}


def test_a_stream_ends_with_done_and_can_report_usage_as_it_goes(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": "abc", "max_tokens": 3, "ignore_eos": True, "stream": True, "stream_options": options}
    *chunks, done = events(server.ask("/v1/completions", body)[1])
    assert done == "[DONE]" and [json.loads(chunk)["usage"]["total_tokens"] for chunk in chunks] == [5, 6, 7, 7]


def test_every_form_of_prompt(server):
    ids = [TOKENIZER.encode(text) for text in ("one", "three")]
    singles = [complete(server, prompt).choices[0].text for prompt in ("one", ids[1])]
    for prompts in (["one", "three"], ids):
        response = complete(server, prompts, n=2)
        assert [(each.index, each.text) for each in response.choices] == [(i, singles[i // 2]) for i in range(4)]
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (10, 32)
    assert complete(server, ids[1], echo=True).choices[0].text == "<s>three" + singles[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(server, chat_model, stream, max_tokens):
    prompt = "A prompt that takes three chunks to compute."
    extra = {"return_token_ids": True}
    response = complete(server, prompt, extra, echo=True, logprobs=1, n=2, max_tokens=max_tokens, stream=stream)
    choices = [chunk.choices[0] for chunk in response] if stream else response.choices
    for index in range(2):
        parts = [choice for choice in choices if choice.index == index]
        tokens = TOKENIZER.encode(prompt) + [token for part in parts for token in part.token_ids]
        first, *scores = [score for part in parts for score in part.logprobs.token_logprobs]
        expected = reference_logprobs(chat_model[1], tokens)[range(len(tokens) - 1), tokens[1:]]
        assert first is None and scores == pytest.approx(expected.tolist(), abs=1e-3)
        assert len(tokens) == 1 + len(prompt) + max_tokens and parts[-1].finish_reason == "length"
        assert parts[0].text.startswith(prompt) and parts[0].logprobs.text_offset[:4] == [0, 0, 1, 2]


def test_prompt_logprobs_of_a_chat(server):
    response = chat(server, extra_body={"prompt_logprobs": 1, "return_token_ids": True})
    first, *rest = response.prompt_logprobs
    assert first is None and len(rest) + 1 == len(response.prompt_token_ids) == response.usage.prompt_tokens
    assert all(str(token) in entry for token, entry in zip(response.prompt_token_ids[1:], rest))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_once_and_every_choice_has_the_scores(server, stream):
    def hits():
        return server.metric("vllm:prefix_cache_hits_total")

    # Scoring needs every position's logits, so only choices that do not score can skip the cached pages.
    # These finish before the first choice has scored its prompt.
    body = {"prompt": [8] * 100, "max_tokens": 1}
    server.json("/v1/completions", body)
    before = hits()
    text = server.ask("/v1/completions", body | {"n": 3, "prompt_logprobs": 2, "stream": stream})[1]
    responses = map(json.loads, events(text)[:-1] if stream else [text])
    scores = [choice["prompt_logprobs"] for response in responses for choice in response["choices"]]
    assert hits() - before == 2 * 96
    assert len(scores[0]) == 100 and scores == [scores[0]] * 3


def test_a_streamed_chat_gives_its_prompts_logprobs_once(server):
    chunks = list(chat(server, n=3, stream=True, extra_body={"prompt_logprobs": 1}))
    assert [hasattr(chunk, "prompt_logprobs") for chunk in chunks] == [True] + [False] * (len(chunks) - 1)
    assert len(chunks[0].prompt_logprobs) == chat(server).usage.prompt_tokens


def test_vllms_sampling_fields_reach_the_sampler(server):
    def tokens(**extra):
        return complete(server, "go", extra | {"return_token_ids": True}, temperature=1, seed=0).choices[0].token_ids

    greedy = tokens(top_k=1)
    assert tokens(min_p=1) == greedy != tokens()
    assert len(set(tokens(top_k=1, repetition_penalty=1e-3))) < len(set(tokens(top_k=1, repetition_penalty=1e3)))
    assert tokens(top_k=1, stop_token_ids=[greedy[0]]) == greedy[:1]


def test_two_live_requests_with_one_id_each_get_their_own_output(server):
    def answer(prompt):
        return complete(server, prompt, {"request_id": "same"}, max_tokens=200)

    with ThreadPoolExecutor() as pool:
        together = list(pool.map(answer, ["one", "two"]))
    assert [each.id for each in together] == ["cmpl-same"] * 2
    assert [each.choices[0].text for each in together] == [answer(text).choices[0].text for text in ("one", "two")]


@pytest.mark.parametrize("eos", [chat_models.EOS, chat_models.OTHER_EOS])
def test_either_eos_stops_and_min_tokens_holds_off_both(server, eos):
    for min_tokens in (0, 5):
        response = chat(server, logit_bias={str(eos): 100}, seed=0, extra_body={"min_tokens": min_tokens})
        assert (response.choices[0].finish_reason, response.usage.completion_tokens) == ("stop", min_tokens + 1)


def test_tokenize_and_detokenize_with_exactly_one_bos(server):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    counted = server.json("/tokenize", {"messages": parts, "chat_template_kwargs": {"thinking": "on"}})
    text = server.json("/detokenize", {"tokens": counted["tokens"]})["prompt"]
    assert text == "<s><|turn|>system:a\nb<|turn|>assistant:<think>"
    assert chat(server, parts).usage.prompt_tokens == counted["count"] - 1
    assert server.json("/tokenize", {"prompt": "é", "return_token_strs": True})["token_strs"] == ["<s>", "Ã", "©"]


def test_cached_tokens_are_reported_and_never_cross_salts(server):
    def cached(salt, prompt=(7,) * 40):
        return complete(server, list(prompt), {"cache_salt": salt}).usage.prompt_tokens_details.cached_tokens

    assert [cached(salt) for salt in ("a", "b", "a")] == [0, 0, 32]
    # The same bytes as above, with one page moved from the prompt into the salt.
    assert cached("a" + "\7\0\0\0" * 16, [7] * 24) == 0


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(pattern="^[a-z]{3}$")
    legs: list[float] = pydantic.Field(max_length=2)


@pytest.mark.parametrize("favoured", [" ", "\n"])
def test_the_clients_parse_gets_a_whole_object_though_the_model_favours_whitespace(server, favoured):
    bias = {str(TOKENIZER.encode(favoured)[1]): 50}
    parse = server.client.chat.completions.parse
    settings = {"seed": 0, "max_tokens": 2000, "extra_body": {"chat_template_kwargs": {"thinking": "off"}}}
    response = parse(model="tiny", messages=HELLO, response_format=Pet, logit_bias=bias, **settings)
    assert len(response.choices[0].message.parsed.name) == 3


@pytest.mark.parametrize(
    "fields, start",
    [
        ({"response_format": {"type": "json_object"}}, "{"),
        ({"structured_outputs": {"regex": " x+"}}, " x"),
        ({"structured_outputs": {"choice": ["maybe"]}}, "maybe"),
        ({"structured_outputs": {"grammar": 'root ::= "ab" "c"'}}, "abc"),
        ({"structured_outputs": {"json": {"const": [1]}}}, "["),
    ],
)
def test_a_constraint_binds_from_the_end_of_reasoning(server, fields, start):
    bias = {str(TOKENIZER.convert_tokens_to_ids("</think>")): 3}
    extra = fields | {"chat_template_kwargs": {"thinking": "on"}}
    message = chat(server, extra_body=extra, logit_bias=bias, seed=1, max_tokens=150).choices[0].message
    assert message.reasoning and message.content.startswith(start)


def tool(name, strict=False):
    """Its schema refers to its own root, which must survive being one of several."""
    schema = {"properties": {"id": {"$ref": "#/$defs/id"}}, "required": ["id"], "additionalProperties": False}
    schema["$defs"] = {"id": {"enum": [f"{name}-id"]}}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


@pytest.mark.parametrize(
    "choice, names",
    [("required", {"f", "g"}), ({"type": "function", "function": {"name": "g"}}, {"g"}), ("auto", {"f", "g"})],
)
def test_forced_and_strict_calls_fit_their_schemas(server, choice, names):
    bias = {str(TOKENIZER.convert_tokens_to_ids("<tool_call>")): 50}
    settings = {"tool_choice": choice, "parallel_tool_calls": False, "logit_bias": bias, "temperature": 2}
    settings["extra_body"] = {"chat_template_kwargs": {"thinking": "off"}}
    response = chat(
        server, tools=[tool("f", True), tool("g", choice == "auto")], n=8, seed=0, max_tokens=500, **settings
    )
    calls = [call.function for each in response.choices for call in each.message.tool_calls]
    assert {each.finish_reason for each in response.choices} == {"tool_calls"} and len(calls) == 8
    assert {(call.name, call.arguments) for call in calls} == {(name, f'{{"id": "{name}-id"}}') for name in names}


def test_metrics_count_what_was_served(server):
    names = "prompt_tokens_total", "generation_tokens_total", "request_success_total", "request_params_n_sum"
    names += "time_to_first_token_seconds_count", "inter_token_latency_seconds_count", "request_generation_tokens_sum"

    def read():
        return [server.metric(f"vllm:{name}", model_name="tiny") for name in names]

    before = read()
    complete(server, "abc", n=2, max_tokens=5)
    assert [after - earlier for after, earlier in zip(read(), before)] == [8, 10, 2, 2, 2, 8, 10]
    assert (
        0 < server.metric("vllm:request_queue_time_seconds_sum") < server.metric("vllm:e2e_request_latency_seconds_sum")
    )
    assert server.metric("http_requests_total", handler="/v1/completions", status="2xx") > 0
