"""Splits a model's reply into reasoning, content and tool calls as it arrives.

The parser is a generator that reads top to bottom and pauses whenever it runs out of text, so the
result cannot depend on where the text was cut. A call is given out whole, once it is known to be one.
"""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from functools import cache
from typing import TypeVar

from headrace.frontend.tools import ToolCall, Tools
from headrace.messages import Reasoning

THINK, END_THINK = "<think>", "</think>"

T = TypeVar("T")
Parsing = Generator[None, None, T]


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Finds a marker; finds the start of one at the end of a text; and the longest one's length."""
    starts = [re.escape(marker[:length]) for marker in markers for length in range(len(marker))]
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    return re.compile(whole), re.compile(rf"(?:{'|'.join(starts)})\Z"), max(map(len, markers), default=0)


class _Scanner:
    def __init__(self) -> None:
        self._text, self._at, self._ended = "", 0, False

    def add(self, text: str, ended: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, ended

    def until(self, markers: tuple[str, ...], sink: Callable[[str], object]) -> Parsing[str]:
        """Pass text to `sink` up to the next marker, and return that, or "" at the end."""
        whole, partial, longest = _patterns(markers)
        while not (found := whole.search(self._text, self._at)):
            held = None if self._ended else partial.search(self._text, max(self._at, len(self._text) - longest))
            end = held.start() if held else len(self._text)
            sink(self._text[self._at : end])
            self._at = end
            if self._ended:
                return ""
            yield
        sink(self._text[self._at : found.start()])
        self._at = found.end()
        return found[0]

    def skip(self, characters: str = " \t\r\n") -> Parsing[str]:
        skipped = []
        while (yield from self._have(1)) and self._text[self._at] in characters:
            skipped.append(self._text[self._at])
            self._at += 1
        return "".join(skipped)

    def take(self, marker: str) -> Parsing[bool]:
        """Move past `marker` if it comes next."""
        for length in range(1, len(marker) + 1):
            if not (yield from self._have(length)) or not self._text.startswith(marker[:length], self._at):
                return False
        self._at += len(marker)
        return True

    def put_back(self, marker: str) -> None:
        """Undo the reading of the marker that `until` has just returned."""
        self._at -= len(marker)

    def peek(self) -> Parsing[str]:
        yield from self._have(1)
        return self._text[self._at : self._at + 1]

    def _have(self, count: int) -> Parsing[bool]:
        while len(self._text) - self._at < count and not self._ended:
            yield
        return len(self._text) - self._at >= count


class ReplyParser:
    """With `verbatim`, whitespace after the reasoning is kept, since a grammar asked for it."""

    def __init__(self, reasoning: Reasoning | None, tools: Tools | None, verbatim: bool = False) -> None:
        self._scanner, self._delta = _Scanner(), Delta()
        self._space = ""  # Held back, because it is dropped next to a call.
        self._after_call = self._cut_short = False
        self._parsing = self._parse(reasoning, tools, verbatim)

    def push(self, text: str, finish_reason: str | None = None) -> Delta:
        self._delta, self._cut_short = Delta(), finish_reason != "stop"
        self._scanner.add(text, ended=finish_reason is not None)
        next(self._parsing, None)
        return self._delta

    def _parse(self, reasoning: Reasoning | None, tools: Tools | None, verbatim: bool) -> Parsing[None]:
        scanner = self._scanner
        if reasoning:
            self._space = yield from scanner.skip()
            if (yield from scanner.take(THINK)) or reasoning.is_open:
                self._space = ""
                yield from scanner.skip()
                yield from scanner.until((END_THINK,), self._think)
                if not verbatim:
                    yield from scanner.skip()
        if tools and tools.format.opener:
            yield from self._marked_calls(tools)
        elif tools:
            yield from self._bare_calls(tools)
        if not self._after_call:
            self._delta.content, self._space = self._delta.content + self._space, ""
        yield from scanner.until((), self._say_at_once)

    def _marked_calls(self, tools: Tools) -> Parsing[None]:
        markup = tools.format
        while marker := (yield from self._scanner.until((markup.opener, *markup.wrapper), self._say)):
            if marker != markup.opener:
                continue
            body: list[str] = []
            # Whatever the format, a grammar has the arguments written as JSON.
            while (marker := (yield from self._outside_quotes((markup.closer, "{"), markup.quotes, body))) == "{":
                yield from self._json(body, "{", markup.closer)
            text = "".join(body)
            self._call(tools.read(text) if marker or not self._cut_short else [], markup.opener + text + marker)

    def _bare_calls(self, tools: Tools) -> Parsing[None]:
        self._space += yield from self._scanner.skip()
        while (bracket := (yield from self._scanner.peek())) in ("{", "["):
            body: list[str] = []
            yield from self._scanner.take(bracket)
            yield from self._json(body, bracket)
            self._call(tools.read(text := "".join(body)), text)
            if not self._after_call:
                return
            yield from self._scanner.skip(" \t\r\n;,")

    def _json(self, body: list[str], bracket: str, *give_up_at: str) -> Parsing[None]:
        """Collect a JSON value whose first bracket has been read."""
        depth = 0
        while bracket in ("{", "[", "}", "]"):
            body.append(bracket)
            if not (depth := depth + (1 if bracket in "{[" else -1)):
                return
            bracket = yield from self._outside_quotes(("{", "[", "}", "]", *give_up_at), ('"', '"'), body)
        self._scanner.put_back(bracket)

    def _outside_quotes(self, markers: tuple[str, ...], quotes: tuple[str, str], body: list[str]) -> Parsing[str]:
        """Collect text up to the next marker that is not quoted, and return that."""
        scanner, (opener, closer) = self._scanner, quotes
        inside = ('"', "\\\\", '\\"') if closer == '"' else (closer,)
        while (marker := (yield from scanner.until((*markers, opener), body.append))) == opener:
            body.append(marker)
            while (marker := (yield from scanner.until(inside, body.append))) not in (closer, ""):
                body.append(marker)
            body.append(marker)
        return marker

    def _call(self, calls: list[ToolCall], text: str) -> None:
        if calls:
            self._delta.calls += calls
            self._space, self._after_call = "", True
        else:
            self._say(text)

    def _think(self, text: str) -> None:
        self._delta.reasoning += text

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._delta.content += self._space + words
            self._space, self._after_call = "", False
        self._space += text[len(words) :]

    def _say_at_once(self, text: str) -> None:
        self._delta.content += text
