"""Splits a model's reply into reasoning, content and tool calls as it arrives.

The parser is a generator that reads top to bottom and pauses whenever it runs out of text, so the
result cannot depend on where the text was cut. A call is given out whole, once it is known to be one.
"""

from dataclasses import dataclass, field

from headrace.frontend.scanner import Parsing, Scanner
from headrace.frontend.tools import ToolCall, Tools
from headrace.messages import Reasoning

THINK = "<think>"
END_THINK = "</think>"
_BRACKETS = ("{", "[", "}", "]")


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class ReplyParser:
    """With `verbatim`, whitespace after the reasoning is kept, since a grammar asked for it."""

    def __init__(self, reasoning: Reasoning | None, tools: Tools | None, verbatim: bool = False) -> None:
        self._scanner = Scanner()
        self._delta = Delta()
        self._space = ""  # Held back, because it is dropped next to a call.
        self._after_call = False
        self._cut_short = False
        self._parsing = self._parse(reasoning, tools, verbatim)

    def push(self, text: str, finish_reason: str | None = None) -> Delta:
        """What this text adds to the reply. The last text comes with the reason that the reply ended."""
        self._delta = Delta()
        self._cut_short = finish_reason != "stop"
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
            self._delta.content += self._space
            self._space = ""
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
            is_whole = marker or not self._cut_short
            calls = tools.parse_calls(text) if is_whole else []
            self._call(calls, markup.opener + text + marker)

    def _bare_calls(self, tools: Tools) -> Parsing[None]:
        self._space += yield from self._scanner.skip()
        while (bracket := (yield from self._scanner.peek())) in ("{", "["):
            body: list[str] = []
            yield from self._scanner.take(bracket)
            yield from self._json(body, bracket)
            text = "".join(body)
            self._call(tools.parse_calls(text), text)
            if not self._after_call:
                return
            yield from self._scanner.skip(" \t\r\n;,")

    def _json(self, body: list[str], bracket: str, *give_up_at: str) -> Parsing[None]:
        """Collect a JSON value whose first bracket has been read."""
        depth = 0
        while bracket in _BRACKETS:
            body.append(bracket)
            depth += 1 if bracket in "{[" else -1
            if depth == 0:
                return
            bracket = yield from self._outside_quotes((*_BRACKETS, *give_up_at), ('"', '"'), body)
        self._scanner.put_back(bracket)

    def _outside_quotes(self, markers: tuple[str, ...], quotes: tuple[str, str], body: list[str]) -> Parsing[str]:
        """Collect text up to the next marker that is not quoted, and return that."""
        scanner = self._scanner
        opener, closer = quotes
        inside = ('"', "\\\\", '\\"') if closer == '"' else (closer,)
        while (marker := (yield from scanner.until((*markers, opener), body.append))) == opener:
            body.append(marker)
            while (marker := (yield from scanner.until(inside, body.append))) not in (closer, ""):
                body.append(marker)
            body.append(marker)
        return marker

    def _call(self, calls: list[ToolCall], text: str) -> None:
        """Give out these calls or, if there are none, the text that looked like one."""
        if calls:
            self._delta.calls += calls
            self._space = ""
            self._after_call = True
        else:
            self._say(text)

    def _think(self, text: str) -> None:
        self._delta.reasoning += text

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._delta.content += self._space + words
            self._space = ""
            self._after_call = False
        self._space += text[len(words) :]

    def _say_at_once(self, text: str) -> None:
        self._delta.content += text
