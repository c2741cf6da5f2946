"""/v1/messages through Anthropic's client, with every event checked against the client's types."""

import json
from contextlib import closing

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from support.chat_models import CONTEXT
from support.scripted_engine import saying
from support.servers import KEY, named_events

from headrace.server.fields import FieldReader
from headrace.server.messages_api.request import CountTokensBody

pytestmark = pytest.mark.slow

PATH = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
BODY = {"model": "tiny", "messages": HELLO, "max_tokens": 500}
SCHEMA = {"type": "object", "properties": {"code": {"enum": ["007"]}}, "required": ["code"]}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("find", "ping")]
FIND = '<tool_call>{"name": "find", "arguments": {"code": "007"}}</tool_call>'
PING = '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'
NO_THINKING = {"chat_template_kwargs": {"thinking": "off"}}


def answer(server, text, per_step=1, **settings):
    """The whole message, after checking that the client makes the same of its stream."""
    settings = BODY | settings | {"extra_body": saying(text, per_step)}
    whole = server.anthropic.messages.create(timeout=120, **settings)
    Message.model_validate(whole.to_dict())
    with server.anthropic.messages.stream(**settings) as stream:
        streamed = stream.get_final_message()
    assert (summary(streamed), streamed.usage.to_dict()) == (summary(whole), whole.usage.to_dict())
    return whole


def summary(message):
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    blocks = [(getattr(block, "name", block.type), getattr(block, fields[block.type])) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def as_chat(body):
    return FieldReader().parse(body, CountTokensBody).as_chat()


def refusal(server, path, body, key=KEY):
    """The status, type and message of an error in Anthropic's shape."""
    status, text = server.ask(path, body, key)
    match json.loads(text):
        case {"type": "error", "error": {"type": kind, "message": message}}:
            return status, kind, message
    raise AssertionError(text)


@pytest.mark.parametrize("per_step", [1, 7, 1000])
def test_thinking_text_and_calls_are_blocks_in_order(scripted, per_step):
    message = answer(scripted, f"<think>Look.</think>On it 🙂{FIND}{PING}", per_step, tools=TOOLS)
    blocks = [("thinking", "Look."), ("text", "On it 🙂"), ("find", {"code": "007"}), ("ping", {})]
    assert summary(message) == (blocks, "tool_use", None)
    assert message.content[0].signature and message.content[2].id != message.content[3].id


def test_a_stream_has_anthropics_events_in_their_order(scripted):
    text = scripted.ask(PATH, BODY | saying("<think>a</think>b") | {"stream": True})[1]
    events = list(map(pydantic.TypeAdapter(RawMessageStreamEvent).validate_python, named_events(text)))
    names = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]
    assert names == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize(
    "settings, expected",
    [
        ({}, ([("text", "one two")], "end_turn", None)),
        ({"stop_sequences": ["x", " t"]}, ([("text", "one")], "stop_sequence", " t")),
        ({"max_tokens": 2}, ([("text", "on")], "max_tokens", None)),
        ({"max_tokens": 0}, ([], "max_tokens", None)),
    ],
)
def test_each_way_to_stop(scripted, settings, expected):
    assert summary(answer(scripted, "one two", **settings)) == expected


def test_a_max_tokens_beyond_the_context_ends_the_reply_where_that_is_full(scripted):
    empty = scripted.json(f"{PATH}/count_tokens", {"messages": HELLO})["input_tokens"]
    nearly_full = [{"role": "user", "content": "Hello" + "a" * (CONTEXT - empty - 3)}]
    message = answer(scripted, "one two", messages=nearly_full)
    assert summary(message) == ([("text", "one")], "model_context_window_exceeded", None)


def test_a_call_that_is_cut_short_still_has_an_object_for_its_input(scripted):
    message = scripted.json(PATH, BODY | saying(FIND) | {"tools": TOOLS, "max_tokens": 42})
    assert [(block["name"], block["input"]) for block in message["content"]] == [("find", {})]
    assert message["stop_reason"] == "max_tokens"


def test_a_call_that_the_model_breaks_is_not_one_to_run(scripted):
    message = scripted.json(PATH, BODY | saying(FIND.replace('"}}', '", oops}}')) | {"tools": TOOLS})
    assert (message["content"][0]["input"], message["stop_reason"]) == ({}, "schema_enforcement_failed")


def test_a_message_can_be_sent_back_and_gives_the_prompt_that_a_chat_does(scripted):
    first = answer(scripted, f"<think>Look.</think>On it.{FIND}", tools=TOOLS)
    call_id = first.content[2].id
    failed = {"type": "tool_result", "tool_use_id": call_id, "content": [{"type": "text", "text": "no"}]}
    document = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Try again."}}
    billing = {"type": "text", "text": "x-anthropic-billing-header: 123"}
    settings = {
        "system": [billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "tools": TOOLS,
        "messages": [
            *HELLO,
            {"role": "assistant", "content": [block.to_dict() for block in first.content]},
            {"role": "user", "content": [failed | {"is_error": True}, document]},
        ],
    }

    chat = as_chat(settings)
    call = {"id": call_id, "type": "function", "function": {"name": "find", "arguments": {"code": "007"}}}
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "On it.", "reasoning": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": "Error: no", "tool_call_id": call_id},
        {"role": "user", "content": "Note\nTry again."},
    ]
    count = scripted.json("/tokenize", {"messages": chat.messages, "tools": chat.tools})["count"]
    assert answer(scripted, "Sorry.", **settings).usage.input_tokens == count
    assert scripted.anthropic.messages.count_tokens(model="tiny", **settings).input_tokens == count


def test_a_last_message_from_the_assistant_is_continued(scripted):
    def count(messages):
        return scripted.anthropic.messages.count_tokens(model="tiny", messages=messages).input_tokens

    assert count([*HELLO, {"role": "assistant", "content": "Once"}]) == count(HELLO) + len("Once")


@pytest.mark.parametrize(
    "settings, effort",
    [
        ({}, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}, "none"),
    ],
)
def test_thinking_is_the_chats_reasoning_effort(settings, effort):
    assert as_chat({"messages": HELLO} | settings).reasoning_effort == effort


class Code(pydantic.BaseModel):
    is_odd: bool


def test_the_clients_parse_gets_its_object(server):
    message = server.anthropic.messages.parse(output_format=Code, extra_body=NO_THINKING | {"seed": 0}, **BODY)
    assert isinstance(message.parsed_output, Code)


@pytest.mark.parametrize("choice, names", [({"type": "tool", "name": "ping"}, ["ping"]), ({"type": "any"}, ["find"])])
def test_a_chosen_tool_is_called(server, choice, names):
    tools = TOOLS if "name" in choice else TOOLS[:1]
    settings = {"tools": tools, "tool_choice": choice | {"disable_parallel_tool_use": True}}
    message = server.anthropic.messages.create(extra_body=NO_THINKING | {"seed": 0}, **BODY, **settings)
    assert summary(message) == ([(name, {"code": "007"}) for name in names], "tool_use", None)


def test_either_header_carries_the_key_and_cached_tokens_are_counted_apart(server):
    body = {"messages": [{"role": "user", "content": "Which of these pages are cached?"}], "max_tokens": 1}
    first = server.json(PATH, body)["usage"]
    with closing(server.send(PATH, body, key="another server's", headers={"x-api-key": KEY})) as connection:
        second = json.loads(connection.getresponse().read())["usage"]
    assert second["cache_read_input_tokens"] == 48 == first["input_tokens"] - second["input_tokens"]
    assert server.response(PATH, body, key=None, headers={"x-api-key": KEY[:-1]}).status == 401


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0] has a 'image' block"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]}, "tool_result block that lacks"),
        ({"system": [{"type": "text"}]}, "system has a 'text' block without text"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "Anthropic's own"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "needs a name"),
    ],
)
def test_a_bad_request_is_refused_before_its_stream_starts(scripted, fields, cause):
    status, kind, message = refusal(scripted, PATH, BODY | {"stream": True} | fields)
    assert (status, kind) == (400, "invalid_request_error") and cause in message, message


def test_every_error_has_anthropics_shape(scripted):
    assert refusal(scripted, PATH, BODY, key=None)[:2] == (401, "authentication_error")
    assert refusal(scripted, f"{PATH}/count_tokens", BODY, key=None)[:2] == (401, "authentication_error")
    assert refusal(scripted, PATH, BODY | {"model": "claude"})[:2] == (404, "not_found_error")
    assert refusal(scripted, f"{PATH}/batches", BODY)[:2] == (404, "not_found_error")
    failing = saying("a" * 900, then="error")
    assert refusal(scripted, PATH, BODY | failing | {"max_tokens": 1000})[:2] == (500, "api_error")
    with pytest.raises(anthropic.APIStatusError, match="says to fail"):
        list(scripted.anthropic.messages.create(**BODY | {"max_tokens": 1000}, stream=True, extra_body=failing))


def test_the_client_lists_the_models(scripted):
    (model,) = scripted.anthropic.models.list()
    assert (model.id, model.type, model.max_input_tokens) == ("tiny", "model", CONTEXT)
    assert scripted.anthropic.models.retrieve("tiny") == model
