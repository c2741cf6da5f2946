"""The grammar that holds a model to a request's tools, in the model's own markup."""

from typing import Any

import msgspec

from headrace.frontend.tool_formats import kimi_id
from headrace.frontend.tool_rules import ANY_ARGUMENTS, ANY_TEXT, OPTIONAL_NEWLINE, Rules, is_token, without
from headrace.frontend.tool_tag_rules import TaggedArguments
from headrace.frontend.tools import Tools
from headrace.messages import Grammar
from headrace.structured_output.grammars import json_rule, lark_grammar, literal

_BLANK_LINE = r"/\n{1,2}/"  # Models leave one after their reasoning.
_NOT_JSON = r"/\s*([^\s{\[](?s:.*))?/"


def tool_grammar(
    tools: Tools,
    added_tokens: dict[str, int],
    *,
    only: str | None,
    required: bool,
    parallel: bool,
    answer: Any = None,
) -> Grammar:
    """Calls of any tool, or of `only` that one. Those that are `required` or strict fit their schemas.

    Unless a call is `required`, the model may give text instead, or JSON that fits the schema `answer`.
    """
    writer = _CallRules(tools, added_tokens)
    names = [only] if only else list(tools.schemas)
    writer.add_call(names, held=set(names) if required else tools.strict)
    writer.add_calls(repeat=parallel and not only)
    rules = writer.rules
    starts = [" ".join([*opening, "calls"]) for opening in writer.openings]
    if required:
        starts = [f"{_BLANK_LINE}? {start}" for start in starts]
    elif answer is not None:
        starts.append(rules.add("answer", json_rule(answer)))
    else:
        starts = writer.text_then_calls()
    rules.add("start", " | ".join(starts))
    tool_format = tools.format
    call_openers = tool_format.wrapper[:1] or tool_format.openers
    return msgspec.structs.replace(lark_grammar(rules.lines, is_json=True), call_openers=call_openers)


class _CallRules:
    def __init__(self, tools: Tools, added_tokens: dict[str, int]) -> None:
        self._schemas = tools.schemas
        self._format = tool_format = tools.format
        self.rules = Rules(tool_format, added_tokens)

        # Each way to write what comes before the first call's name.
        self.openings = [self.rules.terminals(opener) for opener in tool_format.openers or [""]]
        if tool_format.wrapper:
            self.openings[0][:0] = [*self.rules.terminals(tool_format.wrapper[0]), OPTIONAL_NEWLINE]

    def add_call(self, names: list[str], held: set[str]) -> None:
        """The rule `call`: all of one call that follows its opener."""
        rules = self.rules
        tagged = TaggedArguments(rules, self._format) if self._format.tags else None
        tail = rules.terminals(self._format.tail + self._format.closer)
        calls = []
        for index, name in enumerate(names):
            schema = self._schemas[name] if name in held else ANY_ARGUMENTS
            arguments = tagged.terminals(schema) if tagged else None
            if arguments is None:
                arguments = [rules.define(json_rule(schema, close_empty=True))]
            calls.append(rules.add(f"call_{index}", *self._lead(name), *arguments, *tail))
        rules.add("call", " | ".join(calls))

    def add_calls(self, repeat: bool) -> None:
        """The rule `calls`: all that follows an opening."""
        tool_format = self._format
        terminals = self.rules.terminals
        body = ["call"]
        if repeat and (tool_format.is_list or not tool_format.opener):
            body += ["(", literal(tool_format.separator), "call )*"]
        elif repeat:
            body += ["(", OPTIONAL_NEWLINE, *terminals(tool_format.opener), "call )*"]
        if tool_format.is_list:
            body = ['" "? "["', *body, '"]"']
        if tool_format.wrapper:
            body += [OPTIONAL_NEWLINE, *terminals(tool_format.wrapper[1])]
        self.rules.add("calls", *body)

    def text_then_calls(self) -> list[str]:
        """The ways to write free text, and then calls if the model begins one of its own accord."""
        tool_format = self._format
        # The text must hold nothing that would be read as a call, since the grammar would not govern that.
        markers = [*tool_format.openers, tool_format.inner_opener, *tool_format.wrapper[:1]]
        text = self.rules.add("TEXT", _NOT_JSON if tool_format.may_be_bare else ANY_TEXT, without(markers))
        starts = [text]
        if tool_format.may_be_bare:
            starts.append("calls")
        for opening in filter(None, self.openings):
            if is_token(opening[0]):
                starts.append(" ".join([text, *opening, "calls"]))
            else:  # Text runs on greedily, so the text that ends it belongs to the same terminal.
                preamble = self.rules.define_terminal(text, opening[0])
                starts.append(" ".join([preamble, *opening[1:], "calls"]))
        return starts

    def _lead(self, name: str) -> list[str]:
        lead = self._format.lead
        if self._format.id_style == "kimi":
            return [literal(kimi_id(name, "")), "/[0-9]{1,6}/", *self.rules.terminals(lead % "")]
        return self.rules.terminals(lead % name)
