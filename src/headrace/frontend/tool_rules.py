"""Collects the Lark rules of a grammar for tool calls."""

import re
from collections.abc import Iterable

from headrace.frontend.tool_formats import ToolFormat
from headrace.structured_output.grammars import check_total_size, literal

ANY_ARGUMENTS = {"type": "object"}
ANY_TEXT = "/(?s:.*)/"
OPTIONAL_NEWLINE = r'"\n"?'
_TOKEN_PREFIX = "<["  # Lark names a token by its id, as <[7]>.


def is_token(terminal: str) -> bool:
    return terminal.startswith(_TOKEN_PREFIX)


def without(markers: Iterable[str]) -> str:
    """What follows a terminal to keep these markers out of it."""
    any_marker = " | ".join(literal(marker) for marker in markers if marker)
    if not any_marker:
        return ""
    return f"& ~( {ANY_TEXT} ( {any_marker} ) {ANY_TEXT} )"


class Rules:
    def __init__(self, tool_format: ToolFormat, added_tokens: dict[str, int]) -> None:
        self.lines: list[str] = []
        self._characters = 0
        self._names: dict[tuple[str, str], str] = {}
        markup = tool_format.markup
        self._token_ids = {text: token for text, token in added_tokens.items() if text.strip() and text in markup}
        longest_first = sorted(self._token_ids, key=len, reverse=True)
        any_token = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._split_at_tokens = re.compile(f"({any_token})").split

    def add(self, name: str, *body: str) -> str:
        """Add a rule, and return its name."""
        self.lines.append(f"{name}: {' '.join(body)}")
        self.charge(len(self.lines[-1]))
        return name

    def define(self, *body: str) -> str:
        """The name of a rule with this body, which is added if it is new."""
        return self._define("rule", " ".join(body))

    def define_terminal(self, *body: str) -> str:
        """Like `define`, for text that llguidance matches as one regex."""
        return self._define("TERMINAL", " ".join(body))

    def charge(self, characters: int) -> None:
        self._characters += characters
        check_total_size(self._characters)

    def terminals(self, text: str) -> list[str]:
        """Markup as Lark terminals. To llguidance, an added token is not the text that it stands for."""
        terminals = []
        for part in self._split_at_tokens(text):
            if part in self._token_ids:
                terminals.append(f"{_TOKEN_PREFIX}{self._token_ids[part]}]>")
            elif part:
                terminals.append(literal(part))
        return terminals

    def _define(self, prefix: str, body: str) -> str:
        if (prefix, body) in self._names:
            self.charge(len(body) // 8)  # The work of writing it again, which many references can multiply.
        else:
            self._names[prefix, body] = self.add(f"{prefix}_{len(self._names)}", body)
        return self._names[prefix, body]
