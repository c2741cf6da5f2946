"""An output that repeats an item of a set is either ruled out or refused."""

import itertools
import json
from typing import Annotated, Literal

import pydantic
import pytest
from llguidance import LLMatcher
from support.grammars import VOCABULARY

from headrace import StructuredOutputsParams
from headrace.errors import UserError
from headrace.frontend import harmony, harmony_grammar
from headrace.frontend.tool_formats import FORMATS
from headrace.frontend.tool_grammar import tool_grammar
from headrace.frontend.tools import Tools
from headrace.structured_output.grammars import grammar_of
from headrace.structured_output.matcher import SequenceMatcher, Vocabulary, compile_grammar
from headrace.structured_output.protocol import VocabularySource
from headrace.structured_output.unique_items import UniqueItems
from headrace.tokenizer import Tokenizer

SET = {"type": "array", "uniqueItems": True}


class Tagged(pydantic.BaseModel):
    kind: Literal["set"]
    values: set[int]
    children: list["Tagged"] = []


class Listed(pydantic.BaseModel):
    kind: Literal["list"]
    values: list[int]


UNION = pydantic.TypeAdapter(Annotated[Tagged | Listed, pydantic.Field(discriminator="kind")]).json_schema()


@pytest.fixture(scope="module")
def tokenizer(harmony_model):
    return Tokenizer(harmony_model)


@pytest.fixture(scope="module")
def may_end(harmony_model, tokenizer):
    """Whether a text, which the masks must allow, may end as a success."""
    eos = tokenizer.eos_token_id
    vocabulary = Vocabulary(VocabularySource(str(harmony_model), tokenizer.max_token_id + 1, eos_token_ids=(eos,)))

    def may_end(grammar, text):
        unique_items = UniqueItems(grammar)
        start = compile_grammar(vocabulary, unique_items.grammar)
        matcher = SequenceMatcher(start, vocabulary, reasoning=None, is_json=True, unique_items=unique_items)
        try:
            for token in [*tokenizer.encode(text, add_special_tokens=False), eos]:
                assert int.from_bytes(matcher.next_mask(), "little") >> token & 1, text
                matcher.advance(token)
        except UserError as error:
            assert "repeated an item" in str(error)
            return False
        return True

    return may_end


def grammar(schema):
    return grammar_of(StructuredOutputsParams(json=schema))


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize("low, high", [(0, 9), (2, 2)])
def test_a_few_listed_values_may_come_in_any_order_and_only_once(low, high, draft):
    schema = SET | draft | {"items": {"$ref": "#/$defs/a"}, "minItems": low, "maxItems": high}
    schema["$defs"] = {"a": {"enum": ["a", "ab", 1]}}
    start = LLMatcher(VOCABULARY, UniqueItems(grammar(schema)).grammar.definition, log_level=0)
    for length in range(4):
        for values in itertools.product(["a", "ab", 1], repeat=length):
            is_allowed = start.deep_copy().consume_tokens(VOCABULARY.greedy_tokenize(json.dumps(values)))
            assert is_allowed == (len(set(values)) == length and low <= length <= high), values


@pytest.mark.parametrize(
    "schema, valid, repeating",
    [
        (SET, '[1, true, "1", [1]]', "[1, 2, 1.0]"),
        (SET, '[{"a": 1}, {"a": 2}, [[1, 1]]]', '[{"a": 1, "b": 2}, {"b": 2, "a": 1}]'),
        (SET | {"items": {"enum": list(range(20))}, "minItems": 2}, "[19, 1]", "[19, 19]"),
        ({"additionalProperties": SET, "properties": {"a": {}}}, '{"a": [1, 1], "b": [1]}', '{"b": [1, 1]}'),
        ({"patternProperties": {"^a": SET}}, '{"a": [1]}', '{"a": [1, 1]}'),
        ({"prefixItems": [{}], "items": SET}, "[[1, 1], [1]]", "[[1], [1, 1]]"),
        ({"items": [SET, {}]}, "[[1], [1, 1]]", "[[1, 1]]"),
        ({"anyOf": [SET, {"type": "null"}]}, "null", "[null, null]"),
        (
            UNION,
            '{"kind": "list", "values": [1, 1]}',
            '{"kind": "set", "values": [], "children": [{"kind": "set", "values": [1, 1]}]}',
        ),
    ],
)
def test_any_other_repeat_is_refused_before_the_output_ends(may_end, schema, valid, repeating):
    assert may_end(grammar(schema), valid)
    assert not may_end(grammar(schema), repeating)


@pytest.mark.parametrize(
    "name, call",
    [
        ("hermes", '<tool_call>\n{"name": "f", "arguments": {"a": %s}}\n</tool_call>'),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=a>\n%s\n</parameter>\n</function>\n</tool_call>"),
    ],
)
def test_each_call_of_a_strict_tool_is_checked(may_end, tokenizer, name, call):
    tools = Tools([{"function": {"name": "f", "parameters": {"properties": {"a": SET}}}}], FORMATS[name])
    added = {entry.content: token for token, entry in tokenizer.added_tokens.items()}
    calls = tool_grammar(tools, added, only=None, required=True, parallel=True)
    assert may_end(calls, call % "[1]" + call % "[1, 2]")
    assert not may_end(calls, call % "[1]" + call % "[2, 2]")


def test_an_answer_in_the_final_channel_is_checked(may_end, tokenizer):
    added = {entry.content: token for token, entry in tokenizer.added_tokens.items()}
    framed = harmony_grammar.in_final_channel(grammar(SET), harmony.AT_HEADER, added)
    assert may_end(framed, "<|channel|>final<|message|>[1, 2]")
    assert not may_end(framed, "<|channel|>final<|message|>[1, 1]")


def test_a_set_that_the_check_could_not_find_is_refused_by_name(may_end):
    schema = {"items": {"$ref": "#set"}, "$defs": {"a": SET | {"$anchor": "set"}}}
    with pytest.raises(UserError, match=r"cannot be enforced.*uniqueItems"):
        may_end(grammar(schema), json.dumps([]))
