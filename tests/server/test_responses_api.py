"""/v1/responses through the official client, with every event checked against the client's types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from support.chat_models import CONTEXT
from support.scripted_engine import saying
from support.servers import named_events

from headrace.server.fields import FieldReader
from headrace.server.responses_api.request import ResponsesBody

pytestmark = pytest.mark.slow

PATH = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"code": {"enum": ["007"]}}, "required": ["code"]}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("find", "ping")]
FIND = '<tool_call>{"name": "find", "arguments": {"code": "007"}}</tool_call>'
PING = '<tool_call>{"name": "ping", "arguments": {}}</tool_call>'
NO_THINKING = {"chat_template_kwargs": {"thinking": "off"}}


@pytest.fixture(scope="module")
def respond(scripted):
    """Gives the whole response, after checking that its stream is well formed and says the same."""
    check_event = pydantic.TypeAdapter(ResponseStreamEvent).validate_python

    def respond(text, per_step=1, **fields):
        body = {"input": "Hello"} | saying(text, per_step) | fields
        whole = Response.model_validate(scripted.json(PATH, body))
        events = list(map(check_event, named_events(scripted.ask(PATH, body | {"stream": True})[1])))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
        streamed = events[-1].response
        assert (summary(streamed), streamed.usage) == (summary(whole), whole.usage)
        assert [event.item for event in events if event.type == "response.output_item.done"] == streamed.output
        for item in streamed.output:
            deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
            assert "".join(deltas) == text_of(item)
        return whole

    return respond


def text_of(item):
    if item.type == "custom_tool_call":
        return item.input
    return item.arguments if item.type == "function_call" else item.content[0].text


def summary(response):
    return [(getattr(item, "name", item.type), text_of(item), item.status) for item in response.output]


def as_chat(body):
    return FieldReader().parse(body, ResponsesBody).as_chat()


@pytest.mark.parametrize("per_step", [1, 7, 1000])
def test_reasoning_text_and_calls_are_items_in_order(respond, per_step):
    response = respond(f"<think>Look.</think>On it 🙂{FIND}{PING}Done.", per_step, tools=TOOLS)
    kinds, texts, statuses = zip(*summary(response))
    assert kinds == ("reasoning", "message", "find", "ping", "message") and set(statuses) == {"completed"}
    assert texts == ("Look.", "On it 🙂", '{"code": "007"}', "{}", "Done.")
    assert response.output[2].call_id != response.output[3].call_id
    assert response.usage.output_tokens_details.reasoning_tokens == len("Look.") + 2


def test_custom_tools_and_namespaces_are_functions_to_the_model(respond):
    tools = [
        {"type": "namespace", "name": "shed", "description": "", "tools": TOOLS},
        {"type": "custom", "name": "say"},
    ]
    say = '<tool_call>{"name": "say", "arguments": {"input": "a\\nb"}}</tool_call>'
    response = respond(FIND.replace("find", "shed__find") + say, tools=tools)
    assert summary(response) == [("find", '{"code": "007"}', "completed"), ("say", "a\nb", "completed")]
    assert [item.namespace for item in response.output] == ["shed", None]
    (turn,) = as_chat({"input": [item.to_dict() for item in response.output]}).messages
    assert [call["function"] for call in turn["tool_calls"]] == [
        {"name": "shed__find", "arguments": '{"code": "007"}'},
        {"name": "say", "arguments": {"input": "a\nb"}},
    ]


def test_the_limit_makes_the_response_and_its_last_item_incomplete(respond):
    response = respond("<think>Hm.</think>Yes, and more", max_output_tokens=8)
    assert summary(response) == [("reasoning", "Hm.", "completed"), ("message", "Yes", "incomplete")]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.usage.output_tokens == 8


def test_a_call_that_the_model_breaks_is_incomplete(respond):
    call = respond(FIND.replace('"}}', '", oops}}'), tools=TOOLS).output[0]
    assert (call.name, call.status) == ("find", "incomplete")


def test_a_reply_with_no_answer_has_an_empty_message(respond):
    assert summary(respond("")) == [("message", "", "completed")]


def test_logprobs_are_those_of_the_text(scripted):
    body = {"input": "Hello", "include": ["message.output_text.logprobs"]} | saying("<think>Hm.</think>Yes", 2)
    events = named_events(scripted.ask(PATH, body | {"stream": True})[1])
    in_deltas = [entry for each in events if each["type"] == "response.output_text.delta" for entry in each["logprobs"]]
    assert [entry["token"] for entry in in_deltas] == list("Yes")
    for response in (events[-1]["response"], scripted.json(PATH, body)):
        assert response["output"][1]["content"][0]["logprobs"] == in_deltas


def test_the_clients_stream_can_be_sent_back_and_gives_the_prompt_that_a_chat_does(scripted):
    asked = [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    settings = {"model": "tiny", "instructions": "Be brief.", "tools": TOOLS}
    script = saying(f"<think>Look.</think>On it.{FIND}{PING}")
    with scripted.client.responses.stream(input=asked, extra_body=script, **settings) as stream:
        output = stream.get_final_response().output
    ids = [item.call_id for item in output[2:]]
    results = [{"type": "function_call_output", "call_id": each, "output": "ok"} for each in ids]
    history = [*asked, *(item.to_dict() for item in output), *results]

    chat = as_chat({"input": history} | settings)
    functions = [{"name": "find", "arguments": '{"code": "007"}'}, {"name": "ping", "arguments": "{}"}]
    calls = [{"id": each, "type": "function", "function": function} for each, function in zip(ids, functions)]
    assert chat.messages == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "On it.", "reasoning": "Look.", "tool_calls": calls},
        *({"role": "tool", "content": "ok", "tool_call_id": each} for each in ids),
    ]
    count = scripted.json("/tokenize", {"messages": chat.messages, "tools": chat.tools})["count"]
    second = scripted.client.responses.create(input=history, extra_body=saying("Found."), **settings)
    assert (second.output_text, second.usage.input_tokens) == ("Found.", count)
    assert scripted.client.responses.input_tokens.count(input=history, **settings).input_tokens == count


def test_settings_reach_the_chat():
    begun = {"role": "assistant", "content": "Once", "status": "incomplete"}
    chat = as_chat({"input": [begun], "reasoning": {"effort": "none"}, "temperature": 0.5})
    assert (chat.reasoning_effort, chat.temperature) == ("none", 0.5)
    assert chat.continue_final_message and not as_chat({"input": [begun | {"status": None}]}).continue_final_message


@pytest.mark.parametrize("limit, kept", [(10, CONTEXT - 10), (None, CONTEXT * 7 // 8)])
def test_automatic_truncation_leaves_room_for_the_reply(scripted, limit, kept):
    body = {"input": "a" * CONTEXT, "truncation": "auto", "max_output_tokens": limit}
    response = scripted.json(PATH, body | saying("Yes."))
    assert (response["usage"]["input_tokens"], response["status"]) == (kept, "completed")


def test_automatic_truncation_drops_whole_turns_and_keeps_the_instructions(scripted):
    def round_of(text):
        call = {"type": "function_call", "call_id": "a", "name": "ping", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "a", "output": text}]

    def assert_kept(items, kept):
        body = {"instructions": "Be brief.", "max_output_tokens": CONTEXT - 500} | saying("Yes.")
        truncated = scripted.json(PATH, body | {"input": items, "truncation": "auto"})
        expected = scripted.json(PATH, body | {"input": kept})
        assert truncated["usage"]["input_tokens"] == expected["usage"]["input_tokens"]

    long_turn = [{"role": "user", "content": "a" * 600}, {"role": "assistant", "content": "b"}]
    short_turn = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]
    question = [{"role": "user", "content": "Go on."}]
    assert_kept(short_turn + question, short_turn + question)
    assert_kept(short_turn + long_turn + short_turn + question, short_turn + question)
    assert_kept(short_turn + question + round_of("a" * 600) + round_of("e"), question + round_of("e"))


class Code(pydantic.BaseModel):
    code: str = pydantic.Field(pattern="^[0-9]{3}$")


def test_the_clients_parse_gets_its_object(server):
    settings = {"model": "tiny", "input": "Hello", "max_output_tokens": 500, "extra_body": NO_THINKING | {"seed": 0}}
    assert server.client.responses.parse(text_format=Code, **settings).output_parsed.code.isdigit()


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "ping"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ping"}]},
    ],
)
def test_a_chosen_tool_is_called(server, choice):
    body = {"input": "Hello", "tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "seed": 0}
    response = server.json(PATH, body | NO_THINKING | {"max_output_tokens": 500})
    (call,) = response["output"]
    assert (call["name"], json.loads(call["arguments"]), response["tool_choice"]) == ("ping", {"code": "007"}, choice)


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"input": []}, "at least one item"),
        ({"input": [{"role": "user"}]}, "input[0] needs a role and content"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image' part"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "send the item itself"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call'"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "needs a call_id"),
        ({"tools": [{"type": "web_search"}]}, "tools[0] has the type 'web_search'"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "a chat's shape"),
        ({"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "has a grammar"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "needs a name"),
        ({"text": {"format": {"type": "json_schema"}}}, "needs a schema"),
        ({"max_output_tokens": CONTEXT}, "prompt is too long"),
    ],
)
def test_a_bad_request_is_refused_before_its_stream_starts(scripted, fields, cause):
    status, message = scripted.refusal(PATH, {"input": "Hello", "stream": True} | fields)
    assert status == 400 and cause in message, message


def test_a_failure_in_mid_stream_has_both_events_and_raises_in_the_client(scripted):
    failing = saying("a" * 900, then="error")
    *earlier, error, failed = named_events(scripted.ask(PATH, {"input": "Hello", "stream": True} | failing)[1])
    assert (error["type"], error["code"], error["sequence_number"]) == ("error", "server_error", len(earlier))
    assert Response.model_validate(failed["response"]).error.message == "the script says to fail"
    with pytest.raises(openai.APIError, match="says to fail"):
        list(scripted.client.responses.create(model="tiny", input="Hello", stream=True, extra_body=failing))
