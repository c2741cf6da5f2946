"""The grammar that holds a model to a request's tools, in the model's own markup."""

import re
from typing import Any

from headrace.frontend.tools import Tools
from headrace.messages import Grammar
from headrace.structured_output.grammars import check_total_size, json_rule, lark_grammar, literal

_TOKEN_PREFIX = "<["  # Lark names a token by its id, as <[7]>.
_OPTIONAL_NEWLINE = r'"\n"?'


def tool_grammar(
    tools: Tools,
    added_tokens: dict[str, int],
    *,
    only: str | None,
    required: bool,
    parallel: bool,
    answer: Any = None,
) -> Grammar:
    """Calls of any tool, or of `only` that one.

    Unless a call is `required`, the model may give text instead, or JSON that fits the schema `answer`.
    """
    writer = _RuleWriter(tools, added_tokens)
    writer.add_calls([only] if only else list(tools.schemas), repeat=parallel and not only)
    if required:
        writer.add("start", *writer.opening, "calls")
    elif answer is not None:
        writer.add("start", *writer.opening, "calls", "| answer")
        writer.add("answer", json_rule(answer))
    else:
        writer.add_start_of_text_or_calls()
    return lark_grammar(writer.rules, is_json=True)


class _RuleWriter:
    def __init__(self, tools: Tools, added_tokens: dict[str, int]) -> None:
        self.rules: list[str] = []
        self._characters = 0
        self._schemas = tools.schemas
        self._format = tools.format
        markup = self._format.markup
        self._token_ids = {text: token for text, token in added_tokens.items() if text.strip() and text in markup}
        longest_first = sorted(self._token_ids, key=len, reverse=True)
        any_token = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._split_at_tokens = re.compile(f"({any_token})").split

        # What comes before the first call's name.
        self.opening = self._terminals(self._format.opener)
        if self._format.wrapper:
            self.opening = [*self._terminals(self._format.wrapper[0]), _OPTIONAL_NEWLINE, *self.opening]

    def add(self, name: str, *body: str) -> None:
        self.rules.append(f"{name}: {' '.join(body)}")
        self._characters += len(self.rules[-1])
        check_total_size(self._characters)

    def add_calls(self, names: list[str], repeat: bool) -> None:
        """The rule `calls`: all that follows `opening`."""
        markup = self._format
        for index, name in enumerate(names):
            lead = self._terminals(markup.lead % name)
            tail = self._terminals(markup.tail + markup.closer)
            self.add(f"call_{index}", *lead, f"arguments_{index}", *tail)
            self.add(f"arguments_{index}", json_rule(self._schemas[name], close_empty=True))
        self.add("call", " | ".join(f"call_{index}" for index in range(len(names))))

        gap = _OPTIONAL_NEWLINE if markup.opener else literal("; ")
        body = ["call"]
        if repeat:
            body += ["(", gap, *self._terminals(markup.opener), "call", ")*"]
        if markup.wrapper:
            body += [gap, *self._terminals(markup.wrapper[1])]
        self.add("calls", *body)

    def add_start_of_text_or_calls(self) -> None:
        """Free text, until the model begins a call of its own accord."""
        if not self.opening:  # A reply that begins with JSON is a call.
            self.add("start", r"calls | /\s*[^\s{\[](?s:.*)/")
            return
        self.add("TEXT", "/(?s:.*)/")
        for index, terminal in enumerate(self.opening):
            if terminal.startswith(_TOKEN_PREFIX):  # Text matches no added token, so it ends there.
                self.add("start", "TEXT (", *self.opening[index:], "calls )?")
                return
        self.add("start", "TEXT | preamble", *self.opening[1:], "calls")
        self.add("preamble[lazy]", "TEXT", self.opening[0])

    def _terminals(self, text: str) -> list[str]:
        """Markup as Lark terminals. To llguidance, an added token is not the text that it stands for."""
        terminals = []
        for part in self._split_at_tokens(text):
            if part in self._token_ids:
                terminals.append(f"{_TOKEN_PREFIX}{self._token_ids[part]}]>")
            elif part:
                terminals.append(literal(part))
        return terminals
