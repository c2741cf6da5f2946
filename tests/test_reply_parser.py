"""Each family's tool calls: read the same however the text is cut, and mended only where the meaning is plain."""

import json
import random
import re
import sys

import pytest
from support import chat_models
from support.tool_calls import BROKEN, dump, events_of, join, write

from headrace.errors import UserError
from headrace.frontend.chat import render_chat
from headrace.frontend.reply import ReplyParser
from headrace.frontend.tool_formats import FORMATS, format_of
from headrace.frontend.tools import Tools
from headrace.messages import Reasoning

PROPERTIES = {
    "code": {"$ref": "#/$defs/code"},
    "serial": {"type": "string"},
    "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "note": {"type": "string"},
    "nested": {"type": "object"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"code": {"enum": ["007"]}}}
TOOLS = [{"function": {"name": "find", "parameters": SCHEMA}}, {"function": {"name": "ping"}}]
NOTE = 'a "b \\ {c\n</tool_call><｜tool▁call▁end｜></｜DSML｜invoke> é\\'
ARGUMENTS = {"code": "007", "serial": "12", "count": 5, "note": NOTE, "nested": {"x": [{}, "}"]}}
CALLS = [("find", ARGUMENTS), ("ping", {})]


def parse(family, pieces, ending="stop", tools=TOOLS, **options):
    return join(events_of(family, tools, pieces, ending, **options))


def cut_at_random(rng, text):
    cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=6)), None]
    return [text[start:end] for start, end in zip(cuts, cuts[1:])]  # noqa: RUF007


@pytest.fixture(params=FORMATS)
def family(request):
    return request.param


def test_a_reply_is_read_the_same_when_cut_at_any_place(family):
    content = "" if family == "llama3_json" else "On it <tool."
    text = f"\n<think>\nA </thin thought.</think>\n\n{content}\n{write(family, CALLS)}\n"
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(family, pieces) == ("A </thin thought.", content, CALLS)


def test_a_call_that_max_tokens_cuts_short_is_text_until_its_first_value_and_never_valid(family):
    text, wrapper = write(family, CALLS[:1]), FORMATS[family].wrapper
    for cut in range(text.index("find"), text.index("007")):
        assert parse(family, [text[:cut]], "length") == ("", text[len(wrapper[0]) if wrapper else 0 : cut], [])
    for cut in range(text.index("007") + 1, text.index("[{}")):
        assert parse(family, [text[:cut]], "length")[2] == [("find", BROKEN)]


def test_arguments_stream_as_they_are_written(family):
    words = "word " * 20
    properties = {"a": {"type": "string"}, "b": {"type": ["string", "null"]}, "c": {"type": "array"}}
    tools = Tools([{"function": {"name": "f", "parameters": {"properties": properties}}}], FORMATS[family])
    for arguments in {"a": words + "END"}, {"b": words + "END"}, {"c": [{"x": words + "END"}]}:
        text = write(family, [("f", arguments)]).partition("END")[0]
        call, piece = ReplyParser(None, tools).push(text)
        assert (call.kind, call.text, piece.text) == ("call", "f", dump(arguments).partition("END")[0])


def test_jumbled_markup_is_read_the_same_however_it_is_cut(family):
    rng, call = random.Random(0), write(family, CALLS[1:])
    parts = [call, *FORMATS[family].markup.split(), *'{}[]"\\ \n;a', "<think>", "</think>"]
    for _ in range(300):
        text = "".join(part[: rng.choice([None, None, 5, -2])] for part in rng.choices(parts, k=rng.randint(1, 9)))
        assert parse(family, cut_at_random(rng, text)) == parse(family, [text]) == parse(family, text), text


def random_call(rng):
    def text():
        return "".join(rng.choices(["a", "é", " b", "\n", "\\", "<", "12", "null"], k=rng.randint(1, 5))) + "."

    values = {"serial": text(), "count": rng.randint(0, 99), "note": text(), "nested": {"x": [text(), {"y": 1}]}}
    return "find", dict(rng.sample(list(values.items()), k=rng.randint(1, 4)))


TAG = re.compile(r"</?[\w｜|▁=]+(?: [^<>]*)?>|\[[A-Z_]+\]|```(?:json)?|[][{}\",:]")


def test_no_missing_tag_or_early_end_gives_wrong_arguments(family):
    rng, mended = random.Random(0), 0
    for _ in range(8):
        calls = [random_call(rng), random_call(rng)]
        text = write(family, calls)
        mangled = [(text[: tag.start()] + text[tag.end() :], "stop") for tag in TAG.finditer(text)]
        mangled += [(text[: rng.randrange(len(text))], "length") for _ in range(10)]
        for broken, ending in mangled:
            reply = parse(family, [broken], ending)
            assert reply == parse(family, cut_at_random(rng, broken), ending), broken
            valid = [call for call in reply[2] if call[1] != BROKEN]
            for _, arguments in valid:
                if isinstance(nested := arguments.get("nested"), str):  # Without its brace, it is passed on as written.
                    assert nested in broken
                    arguments["nested"] = json.loads("{" + nested)
                assert arguments in (calls[0][1], calls[1][1]), broken
            mended += valid == calls
    assert mended or family == "llama3_json"


MENDED = {
    "qwen3_coder": ["</parameter>\n", "</function>", "</tool_call>", "<tool_call>"],
    "glm45": ["</arg_value>", "</tool_call>"],
    "glm47": ["</arg_value>", "</tool_call>"],
    "deepseek_v32": ["</｜DSML｜parameter>", "</｜DSML｜invoke>", "<｜DSML｜function_calls>", ' string="true"'],
    "deepseek_v3": ["<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "json"],
    "kimi_k2": ["<|tool_call_end|>", "<|tool_calls_section_end|>", "<|tool_call_argument_begin|>", "functions."],
    "minimax_m2": ["</parameter>", "</invoke>", "<minimax:tool_call>", "</minimax:tool_call>"],
    "hermes": ["</tool_call>"],
    "mistral_v11": ["[ARGS]"],
    "granite": ["<|tool_call|>", "]"],
}


@pytest.mark.parametrize("family, tag", [(family, tag) for family, tags in MENDED.items() for tag in tags])
def test_a_missing_tag_is_mended(family, tag):
    calls = [("find", {"serial": "a b", "count": 5}), ("find", {"count": 6, "note": "c"})]
    text = write(family, calls)
    for found in re.finditer(re.escape(tag), text):
        assert parse(family, text[: found.start()] + text[found.end() :]) == ("", "", calls), found


@pytest.mark.parametrize(
    "family, text",
    [
        ("hermes", '<tool_call>{"arguments": {"count": "5"}, "name": "find"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "find", "arguments": "{\\"count\\": 5}"}</tool_call>'),
        ("hermes", "<tool_call><tool_call>{'name': 'find', 'arguments': {'count': 5,}}</tool_call>"),
        ("qwen3_coder", '<tool_call>\n{"name": "find", "arguments": {"count": 5}}\n</tool_call>'),
        ("qwen3_coder", '<tool_call><function=find>{"count": 5}</function></tool_call>'),
        ("granite", '<tool_call> [{"name": "find", "arguments": {"count": 5}}]'),
        ("mistral", '[TOOL_CALLS] [{"name": "find", "arguments": {"count": 5}, "id": "abcdef123"}]'),
        ("mistral_v11", '[TOOL_CALLS]find[CALL_ID]abcdef123[ARGS]{"count": 5}'),
        ("llama3_json", '{"type": "function", "name": "find", "parameters": {"count": 5}}'),
    ],
)
def test_other_ways_to_write_a_call(family, text):
    _, content, calls = parse(family, text)
    assert calls == [("find", {"count": 5})] and content in ("", "<tool_call>")


@pytest.mark.parametrize(
    "written, value", [(r"\ud83d\ude42\u00e9\/", {"note": "🙂é/"}), (r"a\ud83d", BROKEN), (r"a\d", BROKEN)]
)
def test_escapes_are_read_as_json_has_them(written, value):
    text = '<tool_call>{"name": "find", "arguments": {"note": "' + written + '"}}</tool_call>'
    assert parse("hermes", text)[2] == [("find", value)]


@pytest.mark.parametrize("family", [name for name, each in FORMATS.items() if each.opener])
def test_a_call_ends_unclosed_reasoning_and_a_mention_of_one_does_not(family):
    markup = FORMATS[family]
    thought = f"I could use {' '.join([*markup.wrapper[:1], markup.opener])} here.\n"
    assert parse(family, f"<think>{thought}{write(family, CALLS)}") == (thought, "", CALLS)
    assert parse(family, f"<think>{thought}{write(family, CALLS)}\n</think>") == (thought, "", CALLS)
    assert parse(family, f"<think>{thought}</think>No.") == (thought, "No.", [])


def test_continued_reasoning_keeps_its_first_space():
    continued = Reasoning(opener=None, is_open=True, is_continued=True)
    assert parse("hermes", " and six.</think>\nNine.", reasoning=continued) == (" and six.", "Nine.", [])


@pytest.mark.parametrize(
    "family, pattern",
    [("kimi_k2", "functions.find:3 functions.ping:4"), ("mistral", r"\w{9} \w{9}"), ("hermes", r"call_\w+ call_\w+")],
)
def test_call_ids_are_in_the_models_own_style(family, pattern):
    parser = ReplyParser(None, Tools(TOOLS, FORMATS[family]), num_earlier_calls=3)
    first, second = (event.call_id for event in parser.push(write(family, CALLS), "stop") if event.kind == "call")
    assert re.fullmatch(pattern, f"{first} {second}") and first != second


def work_to_parse(family, text):
    """Python's calls, and the characters that the parser searches, when the text comes a little at a time."""
    parser = ReplyParser(Reasoning(opener=None, is_open=False), Tools(TOOLS, FORMATS[family]))
    work = 0

    def count(frame, event, arg):
        nonlocal work
        work += 1

    for start in range(0, len(text), 7):
        sys.setprofile(count)
        parser.push(text[start : start + 7])
        sys.setprofile(None)
        work += len(parser._scanner._text)
    return work


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "llama3_json", "deepseek_v32"])
def test_the_work_grows_in_step_with_the_reply(family):
    call = write(family, CALLS[:1])
    in_value = call[: call.index("a ")]
    head = call[: call.index("find")]
    shapes = [("", " "), ("", head), ("<think>", head), (head, "a"), ("", call), (in_value, "</function> \\n")]
    for start, repeated in shapes:
        count = 400 // len(repeated) + 1
        short, long = (work_to_parse(family, start + repeated * count * times) for times in (1, 4))
        assert long < 4.6 * short, (start, repeated)


@pytest.mark.parametrize(
    "text", [" Plain text. \n", '{"name": "Ada"}', '{"name": "ping", "age": 3} ok', "[a](b) {", ""]
)
def test_a_reply_without_calls_is_untouched(family, text):
    assert parse(family, text) == ("", text, [])


def test_arguments_get_their_declared_types():
    written = {"serial": 12, "count": "5", "nested": "{}", "note": "5", "other": "5"}
    expected = {"serial": "12", "count": 5, "nested": {}, "note": "5", "other": "5"}
    assert parse("llama3_json", [write("llama3_json", [("find", written)])])[2] == [("find", expected)]


def test_a_format_is_recognised_from_the_markup_in_a_template(family):
    assert format_of(write(family, [("find", {"count": 1})])).name == family


@pytest.mark.parametrize("template", ["{{ tools }}", "<tool_call>{{ tools }}", "<|tool_call|>", "<｜DSML｜tool_calls>"])
def test_an_unknown_format_is_not_guessed(template):
    assert format_of(template) is None
    with pytest.raises(UserError, match="--tool-call-parser"):
        Tools(TOOLS, None).check_model_can_choose(are_shown=True)


def test_loose_type_names_are_understood():
    properties = {"a": {"type": "int"}, "b": {"type": "str"}, "c": {"type": "List[float]"}, "d": {"type": "Path"}}
    tools = [{"function": {"name": "f", "parameters": {"type": "dict", "properties": properties}}}]
    calls = [("f", {"a": 1, "b": "2", "c": [3.5], "d": "/tmp"})]
    assert parse("glm47", [write("glm47", calls)], tools=tools)[2] == calls


@pytest.mark.parametrize("expression", ["call.function.arguments | tojson", "'' + call['function']['arguments'] + ''"])
@pytest.mark.parametrize("arguments", ['{"count": 1}', {"count": 1}])
def test_a_template_gets_past_arguments_in_the_form_that_it_needs(expression, arguments):
    template = "{% for call in messages[0].tool_calls %}{{ " + expression + " }}{% endfor %}"
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": arguments}}]}
    assert render_chat(chat_models.make_tokenizer(), [message], chat_template=template) == '{"count": 1}'
