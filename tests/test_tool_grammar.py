"""Forced and strict calls: the grammar allows each family's own syntax, and only what the parser reads rightly."""

import datetime
import random
import re
from functools import cache
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer
from support import chat_models
from support.tool_calls import events_of, join, write

from headrace.errors import UserError
from headrace.frontend.tool_formats import FORMATS
from headrace.frontend.tool_grammar import tool_grammar
from headrace.frontend.tools import Tools
from headrace.messages import MISTRAL_THINK_TAGS, THINK_TAGS, Grammar, Reasoning
from headrace.structured_output.matcher import SequenceMatcher, Vocabulary, compile_grammar
from headrace.structured_output.protocol import VocabularySource

TAGGED = [name for name, each in FORMATS.items() if each.tags]
MARKERS = [
    "｜DSML｜",
    *(f"<｜tool▁{name}｜>" for name in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")),
    *(f"<|tool_call{name}|>" for name in ("", "_begin", "_end", "_argument_begin", "s_section_begin", "s_section_end")),
    *("<minimax:tool_call>", "</minimax:tool_call>"),
    *("[TOOL_CALLS]", "[ARGS]", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
]
PING = {"function": {"name": "ping", "strict": True}}


class Model:
    """A byte-level vocabulary, in which markup is either tokens or text."""

    def __init__(self, markers_are_tokens):
        self.tokenizer = chat_models.make_tokenizer()
        self.tokenizer.add_tokens(MARKERS)
        self.added = self.tokenizer.get_added_vocab() if markers_are_tokens else {}
        self.vocabulary = LLTokenizer(self.tokenizer.backend_tokenizer.to_str(), eos_token=chat_models.EOS)

    def grammar(self, family, tools, required=True, answer=None):
        tools = Tools(tools, FORMATS[family])
        return tool_grammar(tools, self.added, only=None, required=required, parallel=True, answer=answer)

    def encode(self, text):
        if self.added:
            return self.tokenizer.encode(text, add_special_tokens=False)
        return self.vocabulary.greedy_tokenize(text)

    def allows(self, grammar, text):
        matcher = LLMatcher(self.vocabulary, grammar.definition, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(self.encode(text)) and matcher.is_accepting()

    def ramble(self, grammar, rng, start=""):
        """Any text that the grammar allows."""
        matcher = LLMatcher(self.vocabulary, grammar.definition)
        tokens = self.encode(start)
        assert matcher.consume_tokens(tokens), matcher.get_error()
        while chat_models.EOS not in tokens:
            tokens.append(rng.choice([token for token, score in enumerate(matcher.compute_logit_bias()) if score]))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return self.tokenizer.decode(tokens[:-1])


model_with = cache(Model)


@pytest.fixture(scope="module", params=[False, True], ids=["markers are text", "markers are tokens"])
def model(request):
    return model_with(markers_are_tokens=request.param)


def tool(properties, strict=True, **schema):
    parameters = {"properties": properties, "required": list(properties)} | schema
    return {"function": {"name": "find", "strict": strict, "parameters": parameters}}


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("mode", ["required", "auto", "auto or JSON"])
def test_whatever_a_grammar_allows_is_read_as_valid_calls(model, family, mode):
    tools = [tool({"id": {"const": "</tool_call>"}}), PING]
    answer = {"const": 42} if mode == "auto or JSON" else None
    grammar = model.grammar(family, tools, required=mode == "required", answer=answer)
    start = ""
    if mode == "auto":  # Left to choose, the model begins a call in its own way.
        start = ("Sure.\n" if FORMATS[family].opener else "") + write(family, [("ping", {})]).partition("ping")[0]
    rng, seen = random.Random(0), []
    for _ in range(12):
        _, content, calls = join(events_of(family, tools, [model.ramble(grammar, rng, start)]))
        assert (content, bool(calls)) in [("Sure." if mode == "auto" else "", True), ("", True), ("42", False)]
        seen += calls or [content]
    expected = [("find", {"id": "</tool_call>"}), ("ping", {}), *(["42"] if answer else [])]
    assert {str(each) for each in seen} == {str(each) for each in expected}


OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
# A parameter's schema, values that fit it, and values that do not.
SCHEMAS = [
    ({"type": "string"}, ['a "b"\n<c> \\', "", "12"], []),
    ({"type": "int", "minimum": 3}, [3, 45], [2, "x", 3.5]),
    (OPTIONAL_TEXT, ["text", None], []),
    ({"enum": ["a", "ab", 1]}, ["a", "ab", 1], ["b", 2]),
    ({"type": "string", "maxLength": 3, "pattern": "^a"}, ["a", "abc"], ["abcd", "ba"]),
    ({"type": "string", "format": "date"}, ["2024-02-29"], ["2024-02-30", "soon"]),
    ({"type": "array", "items": {"$ref": "#/$defs/point"}}, [[], [{"x": 1}]], [[{}], [{"x": 1, "y": 2}]]),
    ({"anyOf": [{"$ref": "#/$defs/point"}, {"type": "string"}]}, [{"x": 1}, "here"], [{"y": 1}]),
    ({"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)\S+$"}, ["a@b.org"], ["a"]),
    ({"type": "string", "format": "path"}, ["/a"], []),
    ({"description": "Anything."}, ["a", [1], 2], []),
]


@pytest.mark.parametrize("family", FORMATS)
def test_a_forced_call_keeps_the_models_own_syntax(model, family):
    for schema, valid, invalid in SCHEMAS:
        tools = [tool({"a": schema, "b": {"type": "boolean"}}, required=["a"], **{"$defs": {"point": POINT}})]
        grammar = model.grammar(family, tools)
        for value in valid:
            calls = [("find", {"a": value, "b": True}), ("find", {"a": value})]
            assert model.allows(grammar, write(family, calls)), (schema, value)
            assert join(events_of(family, tools, [write(family, calls)]))[2] == calls
        assert model.allows(grammar, "\n\n" + write(family, [("find", {"a": valid[0]})]))
        for arguments in [{"b": True}, {"a": valid[0], "c": 1}, *({"a": value} for value in invalid)]:
            assert not model.allows(grammar, write(family, [("find", arguments)])), (schema, arguments)


@pytest.mark.parametrize("family", TAGGED)
def test_whatever_a_grammar_allows_in_tags_fits_the_schema(model, family):
    properties = {
        "text": {"type": ["string", "null"], "maxLength": 3},
        "day": {"type": "string", "format": "date", "pattern": "^2024"},
        "code": {"type": "string", "pattern": r"^\d{2}$"},
        "address": {"type": "string", "format": "ipv4"},
    }
    tools = [tool(properties)]
    rng = random.Random(0)
    for _ in range(3):
        _, content, calls = join(events_of(family, tools, [model.ramble(model.grammar(family, tools), rng)]))
        assert calls and not content
        for _, arguments in calls:
            assert len(arguments["text"] or "") <= 3 and re.fullmatch("[0-9]{2}", arguments["code"])
            assert datetime.date.fromisoformat(arguments["day"]).year == 2024 and arguments["address"].count(".") == 3


TEXT = {"type": "string"}
PETS = {
    "cat": {"properties": {"kind": {"const": "cat"}, "name": TEXT}, "required": ["kind", "name"]},
    "dog": {"properties": {"kind": {"const": "dog"}, "age": {"type": "integer"}}, "required": ["kind"]},
}
# A tool's schema, arguments that fit it, and arguments that do not.
COMBINED_SCHEMAS = [
    (
        {
            "oneOf": [{"$ref": f"#/$defs/{name}"} for name in PETS],
            "$defs": PETS,
            "discriminator": {"propertyName": "kind"},
        },
        [{"kind": "cat", "name": "12"}, {"kind": "dog", "age": 12}, {"kind": "dog"}],
        [{"kind": "cat"}, {"kind": "dog", "name": "a"}, {}],
    ),
    (
        {"properties": {"a": TEXT, "ab": TEXT}, "anyOf": [{"required": ["a"]}, {"required": ["ab"]}]},
        [{"a": "1"}, {"ab": "2"}, {"a": "1", "ab": "2"}],
        [{}, {"c": "3"}],
    ),
    (
        {"allOf": [{"properties": {"a": TEXT}}, {"properties": {"a": {"maxLength": 2}, "b": TEXT}, "required": ["b"]}]},
        [{"a": "xy", "b": "true"}, {"b": ""}],
        [{"a": "xyz", "b": ""}, {"a": "x"}],
    ),
    ({"anyOf": [{"properties": {}}, PETS["cat"]]}, [{}, {"kind": "cat", "name": "a"}], [{"name": "a"}]),
    ({"additionalProperties": TEXT | {"maxLength": 2}}, [{}, {"a": "12", "b": "x"}], [{"a": "xyz"}]),
    ({"properties": {"a": {"type": ["string", "integer"]}}}, [{"a": 12}, {"a": "3a"}], []),
]


@pytest.mark.parametrize("family", TAGGED)
def test_unions_intersections_and_records_are_written_in_tags(model, family):
    for schema, valid, invalid in COMBINED_SCHEMAS:
        tools = [{"function": {"name": "find", "parameters": schema}}]
        grammar = model.grammar(family, tools)
        for arguments in valid:
            text = write(family, [("find", arguments)])
            assert model.allows(grammar, text), (schema, arguments)
            assert join(events_of(family, tools, [text]))[2] == [("find", arguments)]
        for arguments in invalid:
            assert not model.allows(grammar, write(family, [("find", arguments)])), (schema, arguments)


@pytest.mark.parametrize("family", ["qwen3_coder", "glm47"])
def test_a_string_cannot_spell_a_number_that_the_schema_forbids(model, family):
    grammar = model.grammar(family, [tool({"a": {"anyOf": [TEXT, {"type": "integer", "minimum": 10}]}})])
    assert not model.allows(grammar, write(family, [("find", {"a": 3})]))
    for value, is_allowed in [("3", False), ("12", True), ('"3"', True)]:
        assert model.allows(grammar, FORMATS[family].write([("find", f'{{"a": {value}}}')])) == is_allowed


def test_unions_and_references_that_multiply_past_the_limit_are_refused():
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    references = {f"p{number}": {"$ref": "#/$defs/long"} for number in range(1000)}
    for each in (tool({}, allOf=[either] * 40), tool(references, **{"$defs": {"long": {"const": "a" * 100_000}}})):
        with pytest.raises(UserError, match="whole grammar"):
            model_with(markers_are_tokens=True).grammar("glm47", [each])


def test_a_long_quoted_value_of_no_declared_type_loses_its_quotes_as_a_short_one_does():
    for value in ("a", "a" * 100):
        text = write("glm47", [("find", {"a": f'"{value}"'})])
        assert join(events_of("glm47", [tool({"a": {"minLength": 1}})], [text]))[2] == [("find", {"a": value})]


@pytest.mark.parametrize("family", TAGGED)
def test_a_schema_that_tags_cannot_express_is_still_enforced(model, family):
    tools = [tool({}, enum=[{"a": 1}, {"b": 1}], additionalProperties=True)]
    rng = random.Random(0)
    calls = join(events_of(family, tools, [model.ramble(model.grammar(family, tools), rng)]))[2]
    assert calls and all(1 in (arguments.get("a"), arguments.get("b")) for _, arguments in calls)


@pytest.mark.parametrize("family", FORMATS)
def test_one_strict_tool_does_not_constrain_the_others(model, family):
    tools = [PING, tool({"a": {"type": "string", "pattern": "(unclosed"}}, strict=False)]
    grammar = model.grammar(family, tools, required=False)
    assert model.allows(grammar, "Plain <text> and {more}.")
    assert model.allows(grammar, write(family, [("find", {"other": [1], "a": "x"}), ("ping", {})]))
    assert not model.allows(grammar, write(family, [("ping", {"other": 1})]))


@pytest.mark.parametrize(
    "family, text",
    [
        ("qwen3_coder", "<function=ping>\n<parameter=a>\n1\n</parameter>\n</function>"),
        ("granite", '<tool_call>[{"name": "ping", "arguments": {"a": 1}}]'),
        ("granite", '[{"name": "ping", "arguments": {"a": 1}}]'),
        ("deepseek_v32", '<｜DSML｜invoke name="ping">{"a": 1}</｜DSML｜invoke>'),
    ],
)
def test_a_strict_tool_cannot_be_called_from_free_text(model, family, text):
    assert join(events_of(family, [PING], [text]))[2] == [("ping", {"a": 1})]
    assert not model.allows(model.grammar(family, [PING], required=False), text)


@pytest.mark.parametrize(
    "family, tags, reasoning",
    [
        *((name, THINK_TAGS, "Hm. ") for name, each in FORMATS.items() if each.opener),
        ("llama3_json", MISTRAL_THINK_TAGS, "Hm, </think>. [/THINK]"),
    ],
)
def test_the_grammar_binds_after_the_reasoning_or_at_a_call_in_it(family, tags, reasoning):
    model = model_with(markers_are_tokens=True)
    grammar = model.grammar(family, [PING])
    vocabulary = SimpleNamespace(
        tokenizer=model.vocabulary,
        token_bytes=lambda token: model.vocabulary.decode_bytes([token]),
        whitespace_ids=set(),
        mask_bytes=64,
    )
    matcher = SequenceMatcher(
        LLMatcher(model.vocabulary, grammar.definition),
        vocabulary,
        reasoning=Reasoning(opener=None, is_open=True, tags=tags),
        is_json=True,
        call_openers=grammar.call_openers,
    )
    for token in model.encode(reasoning + write(family, [("ping", {})]).partition("ing")[0]):
        matcher.advance(token)
    assert int.from_bytes(matcher.next_mask(), "little") == 1 << model.encode("i")[0]


@pytest.mark.parametrize("start, may_reason", [("", True), ("\n", True), ("\n\n", False), ("a", False)])
def test_reasoning_may_begin_after_a_line_break(chat_model, start, may_reason):
    tokenizer = chat_models.make_tokenizer()
    source = VocabularySource(str(chat_model[0]), size=chat_models.VOCAB, eos_token_ids=(chat_models.EOS,))
    vocabulary = Vocabulary(source)
    opener, first = tokenizer.encode("<think>a", add_special_tokens=False)
    grammar = compile_grammar(vocabulary, Grammar(r"start: /a.*|\n+b/"))
    matcher = SequenceMatcher(grammar, vocabulary, reasoning=Reasoning(opener, is_open=False), is_json=False)

    def is_allowed_after(text, token):
        for each in tokenizer.encode(text, add_special_tokens=False):
            matcher.advance(each)
        return bool(int.from_bytes(matcher.next_mask(), "little") >> token & 1)

    assert is_allowed_after(start, opener) == may_reason
    assert not may_reason or is_allowed_after("<think>Hm.</think>", first)
