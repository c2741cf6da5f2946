"""The fields that vLLM adds to chat and completions, and the parts of OpenAI's shapes that clients rely on."""

import json

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import chat_models
from support.scripted_engine import saying
from support.servers import events

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
TOKENIZER = chat_models.make_tokenizer()


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def test_fields_that_were_not_asked_for_are_null(scripted):
    (choice,) = scripted.json(COMPLETIONS, {"prompt": "a"} | saying("b"))["choices"]
    assert [choice[name] for name in ("prompt_logprobs", "prompt_token_ids", "token_ids", "stop_reason")] == [None] * 4
    response = ChatCompletion.model_validate(scripted.json(CHAT, {"messages": HELLO} | saying("b")))
    assert (response.prompt_logprobs, response.prompt_token_ids, response.kv_transfer_params) == (None, None, None)
    message = response.choices[0].message.to_dict()
    assert message == {"role": "assistant", "content": "b"} | dict.fromkeys(
        ["refusal", "reasoning", "reasoning_content"]
    )


def test_usage_is_null_until_the_last_chunk_and_counts_the_reasoning(scripted):
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = map(json.loads, events(scripted.ask(CHAT, body | saying("<think>Hm.</think>Yes."))[1])[:-1])
    assert {ChatCompletionChunk.model_validate(chunk).to_dict()["usage"] for chunk in chunks} == {None}
    assert last["usage"]["completion_tokens_details"] == {"reasoning_tokens": 5}


def test_logprobs_can_name_tokens_by_id(scripted):
    fields = {"return_tokens_as_token_ids": True, "max_tokens": 2} | saying("ab")
    names = [f"token_id:{token}" for token in ids("ab")]
    scores = scripted.json(COMPLETIONS, {"prompt": "a", "logprobs": 0} | fields)["choices"][0]["logprobs"]
    assert (scores["tokens"], scores["text_offset"]) == (names, [0, 1])
    assert scores["top_logprobs"] == [{name: -1.0} for name in names]
    scores = scripted.json(CHAT, {"messages": HELLO, "logprobs": True} | fields)["choices"][0]["logprobs"]
    assert [(entry["token"], entry["bytes"]) for entry in scores["content"]] == list(zip(names, [[97], [98]]))


def test_a_chat_can_echo_its_begun_answer_and_return_its_prompt(scripted):
    begun = [*HELLO, {"role": "assistant", "content": "Once"}]
    fields = {"continue_final_message": True, "echo": True, "return_prompt_text": True}
    response = scripted.json(CHAT, {"messages": begun} | fields | saying(" more"))
    assert response["choices"][0]["message"]["content"] == "Once more"
    assert response["prompt_text"] == "<s><|turn|>user>Hello<|turn|>assistant>Once"


def test_a_chat_gets_a_second_bos_only_if_it_asks(scripted):
    plain = scripted.json("/tokenize", {"messages": HELLO})["tokens"]
    body = {"messages": HELLO, "add_special_tokens": True, "return_token_ids": True, "max_tokens": 1}
    expected = [chat_models.BOS, *plain]
    assert scripted.json(CHAT, body)["prompt_token_ids"] == scripted.json("/tokenize", body)["tokens"] == expected


def test_only_allowed_tools_are_shown(scripted):
    tools = [{"type": "function", "function": {"name": name}} for name in ("find", "ping", "sing")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[1:]}}
    body = {"messages": HELLO, "tool_choice": choice, "max_tokens": 1, "return_prompt_text": True}
    assert ": ping,sing<" in scripted.json(CHAT, body | {"tools": tools})["prompt_text"]
    assert "allows 'sing'" in scripted.refusal(CHAT, body | {"tools": tools[:2]})[1]
