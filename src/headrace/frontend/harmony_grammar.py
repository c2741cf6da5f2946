"""Grammars for a reply in Harmony. The model may reason in one message, and must then call a tool or answer."""

from typing import Any

import msgspec

from headrace.frontend import harmony
from headrace.frontend.tool_formats import HARMONY
from headrace.frontend.tool_rules import ANY_ARGUMENTS, ANY_TEXT, Rules
from headrace.frontend.tools import Tools
from headrace.messages import Grammar, Reasoning
from headrace.structured_output.grammars import FRAMED, json_rule, lark_grammar, literal


def in_final_channel(grammar: Grammar, reasoning: Reasoning, added_tokens: dict[str, int]) -> Grammar:
    """The grammar for a whole reply, whose answer follows the given one."""
    if reasoning.is_answering:
        return grammar
    writer = _MessageRules(added_tokens)
    writer.rules.add("start", writer.up_to_header(reasoning), writer.final_header, f"@{FRAMED}")
    return msgspec.structs.replace(grammar, frame=lark_grammar(writer.rules.lines).definition)


def answer_grammar(reasoning: Reasoning, added_tokens: dict[str, int]) -> Grammar:
    """Any reply that ends with an answer, and not with a call."""
    return in_final_channel(lark_grammar([f"start: {ANY_TEXT}"]), reasoning, added_tokens)


def call_grammar(
    tools: Tools,
    added_tokens: dict[str, int],
    *,
    reasoning: Reasoning,
    only: str | None,
    required: bool,
    answer: Any = None,
) -> Grammar:
    """As `tool_grammar`. A reply has at most one call, since the call's end token stops it."""
    writer = _MessageRules(added_tokens)
    rules = writer.rules
    calls = []
    for name in [only] if only else tools.schemas:
        is_held = required or name in tools.strict
        calls.append(writer.call(name, tools.schemas[name] if is_held else ANY_ARGUMENTS))
    rules.add("call", " | ".join(calls))

    up_to_header = writer.up_to_header(reasoning)
    if required:
        rules.add("start", up_to_header, "call")
        return lark_grammar(rules.lines, is_json=True)
    rules.add("answer", ANY_TEXT if answer is None else json_rule(answer))
    if reasoning.is_answering:
        rules.add("start", "answer")
    else:
        preamble = writer.message("commentary")
        rules.add("start", up_to_header, f"( {preamble}? call | {writer.final_header} answer )")
    return lark_grammar(rules.lines, is_json=True)


class _MessageRules:
    def __init__(self, added_tokens: dict[str, int]) -> None:
        self.rules = Rules(HARMONY, added_tokens)
        self._rest_of_message = f"{ANY_TEXT} {self._markup(harmony.END + harmony.START + 'assistant')}"
        content_type = f'( " "? {self._markup(harmony.CONSTRAIN + "json")} | " json" )?'
        self._end_of_header = self.rules.define(content_type, self._markup(harmony.MESSAGE))
        self.final_header = f"{self._channel('final')} {self._end_of_header}"

    def up_to_header(self, reasoning: Reasoning) -> str:
        """What comes before the header of the call or the answer."""
        if reasoning.is_open or reasoning.is_answering:
            return self._rest_of_message
        return self.message("analysis") + "?"

    def message(self, channel: str) -> str:
        """Free text on this channel, up to the next header."""
        return self.rules.define(self._channel(channel), self._markup(harmony.MESSAGE), self._rest_of_message)

    def call(self, name: str, schema: Any) -> str:
        recipient = literal(f" to={harmony.NAMESPACE}{name}")
        channel = self._channel("commentary")
        arguments = self.rules.define(json_rule(schema, close_empty=True))
        return self.rules.define(f"( {recipient} {channel} | {channel} {recipient} )", self._end_of_header, arguments)

    def _channel(self, name: str) -> str:
        return self._markup(harmony.CHANNEL + name)

    def _markup(self, text: str) -> str:
        return " ".join(self.rules.terminals(text))
