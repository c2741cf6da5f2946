"""Which fields are read, ignored or refused, checked against the official clients' own lists of them."""

import logging
from typing import get_type_hints

import pytest
from anthropic.types import MessageCountTokensParams, message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from headrace.errors import UserError
from headrace.server import fields
from headrace.server.errors import ApiError
from headrace.server.fields import FieldReader
from headrace.server.messages_api.request import CountTokensBody, MessagesBody
from headrace.server.protocol import ChatBody, CompletionBody, TokenizeBody
from headrace.server.responses_api.request import ResponsesBody

HELLO = [{"role": "user", "content": "Hello"}]
SMALLEST = {
    ChatBody: {"messages": HELLO},
    CompletionBody: {"prompt": "Hello"},
    ResponsesBody: {"input": "Hello"},
    MessagesBody: {"messages": HELLO, "max_tokens": 1},
    CountTokensBody: {"messages": HELLO},
    TokenizeBody: {"messages": HELLO},
}


def parse(kind, given, reader=None):
    return (reader or FieldReader()).parse(SMALLEST[kind] | given, kind)


def is_refused(kind, name):
    try:
        parse(kind, {name: "something"})
    except ApiError as error:
        assert error.param == name and "did you mean" not in str(error)
        return True
    return False


@pytest.mark.parametrize(
    "kind, official, refused",
    [
        (
            ChatBody,
            chat_create_params.CompletionCreateParamsBase,
            {"audio", "function_call", "functions", "modalities", "moderation", "web_search_options"},
        ),
        (CompletionBody, completion_create_params.CompletionCreateParamsBase, {"suffix"}),
        (
            ResponsesBody,
            response_create_params.ResponseCreateParamsBase,
            {"background", "conversation", "moderation", "previous_response_id", "prompt"},
        ),
        (MessagesBody, message_create_params.MessageCreateParamsBase, {"container"}),
        (CountTokensBody, MessageCountTokensParams, set()),
    ],
)
def test_of_the_official_fields_only_those_whose_effect_is_lacking_are_refused(kind, official, refused):
    others = get_type_hints(official).keys() - set(kind.__struct_fields__)
    assert {name for name in others if is_refused(kind, name)} == refused


@pytest.mark.parametrize(
    "kind, given, advice",
    [
        (ChatBody, {"max_token": 1}, "did you mean max_tokens?"),
        (ChatBody, {"maxTokens": 1}, "did you mean max_tokens?"),
        (ChatBody, {"temprature": 0}, "did you mean temperature?"),
        (ChatBody, {"straem": True}, "did you mean stream?"),
        (ChatBody, {"topP": 1}, "did you mean top_p?"),
        (ChatBody, {"tool": []}, "did you mean tools?"),
        (ChatBody, {"guided_json": {"type": "object"}}, "use structured_outputs"),
        (ChatBody, {"functions": [{"name": "f"}]}, "use tools"),
        (ChatBody, {"enable_thinking": False}, "use reasoning_effort"),
        (ChatBody, {"thinking_token_budget": 0}, "use reasoning_effort or max_tokens"),
        (ChatBody, {"response_format": {"type": "json_object", "schema": {"a": 1}}}, "format.schema: use json_schema"),
        (ChatBody, {"structured_outputs": {"regex": "a", "whitespace_pattern": ""}}, "fix the whitespace"),
        (CompletionBody, {"messages": HELLO}, "use prompt"),
        (CompletionBody, {"tools": [{}]}, "no meaning here"),
        (ResponsesBody, {"max_tokens": 1}, "use max_output_tokens"),
        (ResponsesBody, {"response_format": {"type": "json_object"}}, "use text"),
        (ResponsesBody, {"previous_response_id": "resp_1"}, "send the whole conversation"),
        (MessagesBody, {"n": 2}, "/v1/chat/completions"),
        (MessagesBody, {"reasoning_effort": "low"}, "use thinking"),
        (TokenizeBody, {"chat_template": "{{ 1 }}"}, "--chat-template"),
    ],
)
def test_a_near_miss_or_a_lacking_effect_is_refused_with_the_way_to_get_it(kind, given, advice):
    with pytest.raises(ApiError) as caught:
        parse(kind, given)
    assert caught.value.status == 400 and advice in str(caught.value)


@pytest.mark.parametrize(
    "kind, given",
    [
        (ChatBody, {"best_of": 1, "use_beam_search": False, "functions": [], "modalities": ["text"]}),
        (ChatBody, {"prompt_id": "a", "model_id": "b", "session_id": "c", "stream_interval": 4, "top_a": 0}),
        (ChatBody, {"stream_options": {"include_usage": None, "include_obfuscation": False, "other": 1}}),
        (ResponsesBody, {"store": True, "background": False, "reasoning": {"summary": "auto"}}),
        (MessagesBody, {"context_management": {"edits": []}, "metadata": {"user_id": "a"}}),
        (TokenizeBody, {"max_tokens": 5, "tool_choice": "auto", "n": 2}),
    ],
)
def test_what_asks_for_nothing_changes_nothing(kind, given):
    assert parse(kind, given) == parse(kind, {})


def test_an_ignored_field_is_logged_once_by_name_and_without_its_value(caplog):
    caplog.set_level(logging.INFO)
    reader = FieldReader()
    for _ in range(2):
        parse(ChatBody, {"user": "a secret", "two\nlines": 1, "stream_options": {"other": 1}}, reader)
    assert [record.args for record in caplog.records] == [("user",), ("two\nlines",), ("stream_options.other",)]
    assert "secret" not in caplog.text and caplog.text.count("\n") == 3


def test_made_up_names_fill_neither_the_log_nor_memory(caplog):
    caplog.set_level(logging.INFO)
    reader = FieldReader()
    for index in range(fields.MAX_LOGGED_NAMES + 50):
        parse(ChatBody, {f"{index}".ljust(1000, "x"): 1}, reader)
    assert len(caplog.records) == fields.MAX_LOGGED_NAMES + 1
    assert max(map(len, caplog.messages)) < 200
    with pytest.raises(UserError, match="more than 128 unknown fields"):
        parse(ChatBody, dict.fromkeys(map(str, range(129)), 1))


def test_values_that_openai_or_vllm_allow_become_ones_that_the_sampler_takes():
    params = parse(ChatBody, {"top_p": 0, "stop": ["", "a"], "logit_bias": {"1": -1e9, "2": 3}}).sampling_params()
    assert (params.top_k, params.stop, params.logit_bias) == (1, ["a"], {1: -100, 2: 3})
    assert parse(CompletionBody, {"n": 2, "best_of": 2}).num_sequences == 2
    wanted = {"type": "json_schema", "json_schema": {"name": "anything", "schema": None}}
    assert parse(ChatBody, {"response_format": wanted}).sampling_params().structured_outputs.json == {"type": "object"}


def test_vllms_structured_outputs_may_come_with_all_their_defaults():
    dumped = {"regex": "a", "json": None, "disable_any_whitespace": False, "disable_additional_properties": False}
    assert parse(ChatBody, {"structured_outputs": dumped}).structured_outputs.regex == "a"
