"""Each family's tool calls: read the same however the text is cut, and written by a grammar that the reader follows."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer
from support import chat_models

from headrace.frontend.chat import render_chat
from headrace.frontend.reply import ReplyParser
from headrace.frontend.tool_formats import FORMATS, format_of
from headrace.frontend.tool_grammar import tool_grammar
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


def dump(value):
    return json.dumps(value, ensure_ascii=False)


def tagged(pattern, arguments):
    values = [(key, value if isinstance(value, str) else dump(value), value) for key, value in arguments.items()]
    return "".join(pattern.format(key, text, dump(isinstance(value, str))) for key, text, value in values)


def write(family, calls):
    """As the family's own chat template writes them."""
    deepseek, begin, separator, end = (f"<｜tool▁{each}｜>" for each in ("calls▁%s", "call▁begin", "sep", "call▁end"))
    written = []
    for name, arguments in calls:
        coder = tagged("<parameter={}>\n{}\n</parameter>\n", arguments)
        glm = tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n", arguments)
        dsml = tagged('<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n', arguments)
        forms = {
            "llama3_json": dump({"name": name, "parameters": arguments}),
            "hermes": f"<tool_call>\n{dump({'name': name, 'arguments': arguments})}\n</tool_call>",
            "qwen3_coder": f"<tool_call>\n<function={name}>\n{coder}</function>\n</tool_call>",
            "glm45": f"<tool_call>{name}\n{glm}</tool_call>",
            "deepseek_v3": f"{begin}function{separator}{name}\n```json\n{dump(arguments)}\n```{end}",
            "deepseek_v31": f"{begin}{name}{separator}{dump(arguments)}{end}",
            "deepseek_v32": f'<｜DSML｜invoke name="{name}">\n{dsml}</｜DSML｜invoke>',
        }
        written.append(forms[family])
    text = ("; " if family == "llama3_json" else "\n").join(written)
    if family == "deepseek_v32":
        return f"<｜DSML｜function_calls>\n{text}\n</｜DSML｜function_calls>"
    return deepseek % "begin" + text + deepseek % "end" if family.startswith("deepseek") else text


def parse(family, pieces, ending="stop", tools=TOOLS):
    parser = ReplyParser(Reasoning(0, 0, False), Tools(tools, FORMATS[family]))
    deltas = [*map(parser.push, pieces), parser.push("", ending)]
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
    return "".join(delta.reasoning for delta in deltas), "".join(delta.content for delta in deltas), calls


@pytest.fixture(params=FORMATS)
def family(request):
    return request.param


def test_a_reply_is_read_the_same_when_cut_at_any_place(family):
    content = "" if family == "llama3_json" else "On it <tool."
    text = f"\n<think>\nA </thin thought.</think>\n\n{content}\n{write(family, CALLS)}\n"
    for pieces in [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert parse(family, pieces) == ("A </thin thought.", content, CALLS)


def test_a_call_that_max_tokens_cuts_short_is_kept_as_text(family):
    text, wrapper = write(family, CALLS[:1]), FORMATS[family].wrapper
    for cut in range(text.index("find"), text.index("[{}")):
        assert parse(family, [text[:cut]], "length") == ("", text[len(wrapper[0]) if wrapper else 0 : cut], [])


def test_jumbled_markup_is_read_the_same_however_it_is_cut(family):
    rng, call = random.Random(0), write(family, CALLS[1:])
    parts = [call, *FORMATS[family].markup.split(), *'{}[]"\\ \n;a', "<think>", "</think>"]
    for _ in range(300):
        text = "".join(part[: rng.choice([None, None, 5, -2])] for part in rng.choices(parts, k=rng.randint(1, 9)))
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=6)), None]
        pieces = [text[start:end] for start, end in zip(cuts, cuts[1:])]  # noqa: RUF007
        assert parse(family, pieces) == parse(family, [text]) == parse(family, text), text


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


@pytest.mark.parametrize("added", [False, True], ids=["markers are text", "markers are tokens"])
@pytest.mark.parametrize("mode", ["required", "auto", "auto or JSON"])
def test_whatever_a_grammar_allows_is_read_as_valid_calls(family, added, mode):
    tokenizer = chat_models.make_tokenizer()
    spelled = write(family, CALLS[1:])
    markers = ["｜DSML｜", *FORMATS["deepseek_v3"].markup.replace("function", " ").replace("%s", " ").split()]
    tokenizer.add_tokens([marker for marker in markers if "｜" in marker])
    added_tokens = {text: token for text, token in tokenizer.get_added_vocab().items() if added}
    vocabulary = LLTokenizer(tokenizer.backend_tokenizer.to_str(), eos_token=chat_models.EOS)
    schema = {"properties": {"id": {"const": "</tool_call>"}}, "required": ["id"], "additionalProperties": False}
    tools = [{"function": {"name": "find", "parameters": schema}}, TOOLS[1]]
    answer = {"const": 42} if mode == "auto or JSON" else None
    grammar = tool_grammar(
        Tools(tools, FORMATS[family]),
        added_tokens,
        only=None,
        required=mode == "required",
        parallel=True,
        answer=answer,
    )
    # Left to choose, the model begins a call in its own way.
    start = ("Sure.\n" if FORMATS[family].opener else "") + spelled[: spelled.index("ping")] if mode == "auto" else ""
    start = tokenizer.encode(start, add_special_tokens=False) if added else vocabulary.greedy_tokenize(start)
    rng, seen = random.Random(0), []
    for _ in range(12):
        matcher, tokens = LLMatcher(vocabulary, grammar.definition), list(start)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        while chat_models.EOS not in tokens:
            tokens.append(rng.choice([token for token, score in enumerate(matcher.compute_logit_bias()) if score]))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        _, content, calls = parse(family, [tokenizer.decode(tokens[:-1])], tools=tools)
        assert (content, bool(calls)) in [("Sure." if mode == "auto" else "", True), ("", True), ("42", False)]
        seen += calls or [content]
    expected = [("find", {"id": "</tool_call>"}), ("ping", {}), *(["42"] if answer else [])]
    assert {str(each) for each in seen} == {str(each) for each in expected}


@pytest.mark.parametrize("expression", ["call.function.arguments | tojson", "'' + call['function']['arguments'] + ''"])
@pytest.mark.parametrize("arguments", ['{"count": 1}', {"count": 1}])
def test_a_template_gets_past_arguments_in_the_form_that_it_needs(expression, arguments):
    template = "{% for call in messages[0].tool_calls %}{{ " + expression + " }}{% endfor %}"
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": arguments}}]}
    assert render_chat(chat_models.make_tokenizer(), [message], chat_template=template) == '{"count": 1}'
