"""Text, reasoning and tool calls through a real front process, with an engine that says what it is told to."""

import json

import openai
import pytest
from support.scripted_engine import saying
from support.servers import events

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}, "count": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("find", "ping")]
TRICKY = {"code": "007", "note": 'a "b" {c} </tool_call>', "nested": {"x": [{}]}}
FIND = f'<tool_call>\n{{"name": "find", "arguments": {json.dumps(TRICKY)}}}\n</tool_call>'
PING = '<tool_call>{"name": "ping"}</tool_call>'


def reply(server, text, per_step=1, thinking=None, **settings):
    """The whole response, after checking that the official client makes the same of its stream."""
    extra = saying(text, per_step) | {"chat_template_kwargs": {"thinking": thinking}}
    settings |= {"model": "tiny", "messages": HELLO, "extra_body": extra}
    whole = server.client.chat.completions.create(**settings)
    with server.client.chat.completions.stream(**settings, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    assert summary(streamed) == summary(whole) and streamed.usage == whole.usage
    assert "\ufffd" not in "".join(chunk.model_dump_json() for chunk in chunks)
    calls = [call for chunk in chunks[:-1] for call in chunk.choices[0].delta.tool_calls or []]
    begun = [call for call in calls if call.id]  # The others are further pieces of arguments.
    assert [call.index for call in begun] == list(range(len({call.id for call in begun})))
    return whole


def summary(response):
    (choice,) = response.choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []]
    return getattr(choice.message, "reasoning", None) or "", choice.message.content or "", calls, choice.finish_reason


def test_characters_that_span_tokens_arrive_whole_and_their_bytes_join_up(scripted):
    (choice,) = reply(scripted, " a🙂数据", logprobs=True).choices
    assert choice.message.content == " a🙂数据"
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == " a🙂数据</s>"


@pytest.mark.parametrize("per_step", [1, 4])
def test_a_stop_string_is_never_shown_and_a_partial_one_is_released(scripted, per_step):
    assert summary(reply(scripted, "one two three", per_step, stop="wo t")) == ("", "one t", [], "stop")
    assert summary(reply(scripted, "one <tool", per_step, stop="tool!", tools=TOOLS)) == ("", "one <tool", [], "stop")
    cut = reply(scripted, "one <tool!", per_step, stop="tool!", tools=TOOLS, max_tokens=9)
    assert summary(cut) == ("", "one <tool", [], "length")


@pytest.mark.parametrize("text, stop, content", [("a</s>bc", None, "a"), ("abcdefgh", "b", "a")])
def test_what_follows_the_end_within_one_step_is_dropped(scripted, text, stop, content):
    response = reply(scripted, text, 4, stop=stop, logprobs=True)
    (choice,) = response.choices
    assert (choice.message.content, len(choice.logprobs.content), response.usage.completion_tokens) == (content, 2, 2)


@pytest.mark.parametrize("per_step", [1, 2, 3, 5, 8, 13, 1000])
def test_reasoning_text_and_two_calls_at_any_step_size(scripted, per_step):
    response = reply(scripted, f"<think>\nLook.</think>\n\nOn it.\n{FIND}\n{PING}\n", per_step, tools=TOOLS)
    assert summary(response) == ("Look.", "On it.", [("find", TRICKY), ("ping", {})], "tool_calls")


def test_a_call_that_is_cut_short_or_malformed_is_text(scripted):
    _, content, calls, ending = summary(reply(scripted, PING + FIND, tools=TOOLS, max_tokens=60))
    assert (calls, ending) == ([("ping", {})], "length") and FIND.startswith(content) and '"arguments"' in content
    broken = "<tool_call>{name: ping}</tool_call> Sorry."
    assert summary(reply(scripted, broken, tools=TOOLS)) == ("", broken, [], "stop")


def test_tool_choice_none_and_one_call_at_a_time(scripted):
    assert summary(reply(scripted, PING, tools=TOOLS, tool_choice="none")) == ("", PING, [], "stop")
    assert summary(reply(scripted, PING + FIND, tools=TOOLS, parallel_tool_calls=False))[2] == [("ping", {})]


def test_a_reply_with_calls_can_be_sent_back(scripted):
    message = reply(scripted, PING, tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "pong"}
    tokens = scripted.json("/tokenize", {"messages": [*HELLO, message.model_dump(), result], "tools": TOOLS})["tokens"]
    prompt = scripted.json("/detokenize", {"tokens": tokens})["prompt"]
    assert '<tool_call>{"arguments": {}, "name": "ping"}</tool_call><|turn|>tool>pong' in prompt


@pytest.mark.parametrize(
    "text, thinking, stop, expected",
    [
        ("Hm.</think>Yes.", "on", None, ("Hm.", "Yes.")),
        ("Hm.</think>Yes. More", "on", ["</thinking>", " More"], ("Hm.", "Yes.")),
        ("<think>Hm. Well.</think>Yes.", None, ["Well"], ("Hm. Well.", "Yes.")),
        ("<think>Hm.</think>Yes.", None, ["</think>"], ("Hm.", "")),
        ("Hm, so", "on", None, ("Hm, so", "")),
        ("Write <think> first.", None, None, ("", "Write <think> first.")),
        ("Yes.", "off", None, ("", "Yes.")),
    ],
)
def test_reasoning_stays_out_of_content(scripted, text, thinking, stop, expected):
    assert summary(reply(scripted, text, thinking=thinking, stop=stop))[:2] == expected


def test_a_failure_is_a_500_or_an_error_event(scripted):
    body = {"messages": HELLO, "model": "tiny"}
    failing = saying("a" * 900, then="error")
    assert scripted.refusal("/v1/chat/completions", body | failing) == (500, "the script says to fail")
    with pytest.raises(openai.APIError, match="says to fail"):
        list(scripted.client.chat.completions.create(**body, stream=True, extra_body=failing))
    assert events(scripted.ask("/v1/chat/completions", body | {"stream": True} | saying("a"))[1])[-1] == "[DONE]"
    scripted.assert_idle()
