"""A Harmony reply through each API, whole and streamed, with vLLM's flags for gpt-oss."""

import openai
import pytest
from support.scripted_engine import saying
from support.servers import Server

pytestmark = pytest.mark.slow

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
THOUGHT_TOKENS = 3 + len("analysisHm.")
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
CALL = '<|channel|>commentary to=functions.find <|constrain|>json<|message|>{"n":1}<|call|>'
ANSWER = "<|channel|>final<|message|>Yes."
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def gpt_oss(harmony_model):
    flags = "--tool-call-parser=openai", "--reasoning-parser=openai_gptoss", "--served-model-name=tiny"
    with Server(harmony_model, *flags, scripted=True) as started:
        yield started.ready()


def test_the_log_names_the_format(gpt_oss):
    assert "reasoning on the analysis channel, tool calls as Harmony messages" in gpt_oss.log


@pytest.mark.parametrize("per_step", [1, 7])
@pytest.mark.parametrize("include_reasoning", [True, False])
def test_chat(gpt_oss, per_step, include_reasoning):
    extra = saying(THOUGHT + PREAMBLE + THOUGHT + CALL, per_step) | {"include_reasoning": include_reasoning}
    tools = [{"type": "function", "function": {"name": "find", "parameters": SCHEMA}}]
    settings = {"model": "tiny", "messages": HELLO, "tools": tools, "extra_body": extra}
    completions = gpt_oss.client.chat.completions
    with completions.stream(**settings, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for response in streamed, completions.create(**settings):
        (choice,) = response.choices
        (call,) = choice.message.tool_calls
        assert getattr(choice.message, "reasoning", None) == ("Hm.\nHm." if include_reasoning else None)
        assert (choice.message.content, choice.finish_reason) == ("Wait.", "tool_calls")
        assert (call.function.name, call.function.arguments) == ("find", '{"n": 1}')
        reasoning_tokens = response.usage.completion_tokens_details.reasoning_tokens
        assert reasoning_tokens == 2 * THOUGHT_TOKENS + 1 + len("assistant")


def test_responses(gpt_oss):
    tools = [{"type": "function", "name": "find", "parameters": SCHEMA}]
    settings = {"model": "tiny", "input": HELLO, "tools": tools, "extra_body": saying(THOUGHT + CALL)}
    with gpt_oss.client.responses.stream(**settings) as stream:
        streamed = stream.get_final_response()
    for response in streamed, gpt_oss.client.responses.create(**settings):
        reasoning, call = response.output
        assert (reasoning.content[0].text, call.name, call.arguments) == ("Hm.", "find", '{"n": 1}')

    settings |= {"extra_body": saying(THOUGHT + ANSWER), "include": ["message.output_text.logprobs"]}
    answer = gpt_oss.client.responses.create(**settings)
    assert "".join(entry.token for entry in answer.output[1].content[0].logprobs) == answer.output_text == "Yes."
    assert answer.usage.output_tokens_details.reasoning_tokens == THOUGHT_TOKENS


def test_messages_with_the_reasoning_passed_back(gpt_oss):
    settings = {"model": "tiny", "tools": [{"name": "find", "input_schema": SCHEMA}]}
    request = settings | {"messages": HELLO, "max_tokens": 200, "extra_body": saying(THOUGHT + PREAMBLE + CALL)}
    with gpt_oss.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in streamed, gpt_oss.anthropic.messages.create(**request):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.input, message.stop_reason) == ("Hm.", "Wait.", {"n": 1}, "tool_use")

    def count(messages):
        return gpt_oss.anthropic.messages.count_tokens(**settings, messages=messages).input_tokens

    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"}]}
    shown = f"<|start|>functions.find to=assistant<|channel|>commentary<|message|>ok{NEXT}"
    result_tokens = gpt_oss.json("/tokenize", {"prompt": shown, "add_special_tokens": False})["count"]
    added = count([*HELLO, {"role": "assistant", "content": message.content}, result]) - count(HELLO)
    assert added == message.usage.output_tokens + result_tokens


def test_the_tool_choice_holds_a_random_model_to_a_call_or_to_an_answer(harmony_model):
    schema = {"type": "object", "properties": {"n": {"enum": [1]}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "find", "parameters": schema}}]
    with Server(harmony_model, "--kernels=torch", "--dtype=float32", "--max-model-len=1024") as server:
        ends = server.ready().json("/tokenize", {"prompt": "<|end|><|return|>", "add_special_tokens": False})["tokens"]
        body = {"messages": HELLO, "tools": tools, "seed": 0, "n": 3, "logit_bias": dict.fromkeys(ends, 4)}

        def messages(**fields):
            return [choice["message"] for choice in server.json("/v1/chat/completions", body | fields)["choices"]]

        for message in messages(tool_choice="required"):
            assert [call["function"] for call in message["tool_calls"]] == [{"name": "find", "arguments": '{"n": 1}'}]
        forbidden = body | {"tool_choice": "none", "return_token_ids": True}
        for choice in server.json("/v1/chat/completions", forbidden)["choices"]:
            assert "<|channel|>final" in server.json("/detokenize", {"tokens": choice["token_ids"]})["prompt"]
        answer = {"type": "json_schema", "json_schema": {"schema": {"const": 42}}}
        assert {message["content"] for message in messages(tool_choice="none", response_format=answer)} == {"42"}


def test_min_tokens_is_refused_where_a_grammar_must_keep_the_model_from_calling(gpt_oss):
    tools = [{"type": "function", "function": {"name": "find"}}]
    with pytest.raises(openai.BadRequestError, match="min_tokens cannot be used with tool_choice"):
        gpt_oss.client.chat.completions.create(
            model="tiny", messages=HELLO, tools=tools, tool_choice="none", extra_body={"min_tokens": 1}
        )
