"""Asks a grammar whether it allows a text."""

import json

from llguidance import LLMatcher, LLTokenizer

from headrace import StructuredOutputsParams
from headrace.structured_output.grammars import grammar_of
from headrace.structured_output.unique_items import UniqueItems
from support import chat_models

VOCABULARY = LLTokenizer(chat_models.make_tokenizer().backend_tokenizer.to_str(), eos_token=chat_models.EOS)


def allows(schema, value):
    return matches(grammar_of(StructuredOutputsParams(json=schema)), json.dumps(value))


def matches(grammar, text):
    matcher = LLMatcher(VOCABULARY, UniqueItems(grammar).grammar.definition, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(VOCABULARY.greedy_tokenize(text)) and matcher.is_accepting()
