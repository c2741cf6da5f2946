"""Splits a model's reply into reasoning, content and tool calls as it arrives.

The parser is a generator that reads top to bottom and pauses whenever it runs out of text, so the
result cannot depend on where the text was cut. A call is given out from its first value on. What goes wrong
before that is no call, and stays text.
"""

import re
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from headrace.frontend import harmony
from headrace.frontend.scanner import Malformed, Parsing, Scanner, Sink, discard
from headrace.frontend.tool_reader import CallReader
from headrace.frontend.tools import Tools
from headrace.messages import Reasoning

Kind = Literal["reasoning", "content", "call", "arguments"]

_BETWEEN_CALLS = re.compile(r"[\s;,]*")


class Event(Struct):
    """One addition to a reply. A `call` has the tool's name as its text, and its `arguments` follow in pieces."""

    kind: Kind
    text: str
    call_id: str = ""


class ReplyParser:
    """With `verbatim`, whitespace after the reasoning is kept, since a grammar asked for it."""

    def __init__(
        self,
        reasoning: Reasoning | None,
        tools: Tools | None,
        verbatim: bool = False,
        num_earlier_calls: int = 0,
    ) -> None:
        self.num_calls = 0
        self.end_tag = reasoning.tags.end if reasoning else ""  # of the reasoning
        self._num_earlier_calls = num_earlier_calls
        self._tools = tools
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._kind: Kind = "content"
        self._pieces: list[str] = []  # of the next event, which is of that kind
        self._held_space: list[str] = []  # Held back, because it is dropped next to a call.
        self._after_call = False
        if harmony.is_harmony(reasoning):
            self._parsing = harmony.read_messages(
                self._scanner,
                reasoning,
                on_reasoning=self._add_reasoning,
                on_content=self._add_content,
                read_call=self._read_addressed_call,
            )
        else:
            self._parsing = self._parse(reasoning, verbatim)

    def push(self, text: str, finish_reason: str | None = None) -> list[Event]:
        """What this text adds to the reply. The last text comes with the reason that the reply ended."""
        self._events = []
        self._scanner.is_cut_short = finish_reason != "stop"
        self._scanner.add(text, ended=finish_reason is not None)
        next(self._parsing, None)
        self._end_event()
        return self._events

    def _parse(self, reasoning: Reasoning | None, verbatim: bool) -> Parsing[None]:
        scanner = self._scanner
        dropped: tuple[str, ...] = ()
        if reasoning and (yield from self._opens_reasoning(reasoning)):
            yield from self._read_reasoning()
            if not verbatim:
                yield from scanner.run()
                dropped = (self.end_tag,)  # Some models close twice, or after a call.
        tools = self._tools
        if tools and tools.format.may_be_bare:
            yield from self._read_bare_calls(tools)
        if tools and tools.format.opener:
            yield from self._read_marked_calls(tools, dropped)
        if not self._after_call:
            self._add_content("".join(self._held_space))
        while (yield from scanner.until(dropped, self._add_content)):
            pass

    def _opens_reasoning(self, reasoning: Reasoning) -> Parsing[bool]:
        if reasoning.is_continued:
            return True
        scanner = self._scanner
        space = yield from scanner.run()
        has_start_tag = yield from scanner.take(reasoning.tags.start)
        if has_start_tag or reasoning.is_open or (yield from scanner.sees(self.end_tag)):
            yield from scanner.run()
            return True
        self._held_space.append(space)
        return False

    def _read_reasoning(self) -> Parsing[None]:
        """Read up to the closing tag, or to the end of a call that the model makes without it."""
        tools = self._tools
        markers = [self.end_tag]
        if tools:
            markers += [*tools.format.wrapper[:1], *tools.format.openers]
        while True:
            marker = yield from self._scanner.until(tuple(markers), self._add_reasoning)
            if not tools or marker in (self.end_tag, ""):
                return
            no_call = yield from self._read_calls(tools, marker, is_reasoning=True)
            if self.num_calls:
                self._add_words(no_call)
                return
            self._add_reasoning(no_call)

    def _read_marked_calls(self, tools: Tools, dropped: tuple[str, ...]) -> Parsing[None]:
        tool_format = tools.format
        openers = (*tool_format.openers, *filter(None, [tool_format.inner_opener]))
        markers = (*openers, *tool_format.wrapper, *dropped)
        while marker := (yield from self._scanner.until(markers, self._add_words)):
            if marker in openers:
                self._add_words((yield from self._read_calls(tools, marker)))

    def _read_bare_calls(self, tools: Tools) -> Parsing[None]:
        scanner = self._scanner
        self._held_space.append((yield from scanner.run()))
        while (yield from scanner.sees("{", "[")):
            self._add_words((yield from self._read_calls(tools, marker="")))
            if not self._after_call:
                return
            yield from scanner.run(_BETWEEN_CALLS)

    def _read_calls(self, tools: Tools, marker: str, is_reasoning: bool = False) -> Parsing[str]:
        """Read the call, or the list of calls, that this marker begins. Returns the text that proves to be none."""
        scanner = self._scanner
        tool_format = tools.format
        # Reasoning may well mention the markup, so there a call must name one of the tools.
        is_marked = marker in tool_format.openers and not is_reasoning and not tool_format.has_common_opener
        reader = CallReader(scanner, tools, self._begin_call, is_marked=is_marked)
        if marker == tool_format.inner_opener:
            scanner.put_back(marker)
            marker = ""
        scanner.start_recording()
        try:
            if marker in tool_format.wrapper:
                yield from scanner.expect(tool_format.opener)
            if (yield from scanner.take_word("[")):
                yield from reader.read_json()
                while (yield from scanner.take_word(",", "]")) == ",":
                    marker = ""
                    scanner.start_recording()
                    reader = CallReader(scanner, tools, self._begin_call, is_marked=is_marked)
                    yield from reader.read_json()
            elif tool_format.is_all_json or (yield from scanner.sees("{")):
                yield from reader.read_json()
            else:
                yield from reader.read_named()
        except Malformed:
            text = marker + scanner.stop_recording()
            return "" if reader.has_begun else text
        scanner.stop_recording()
        self._held_space.append((yield from scanner.run()))
        if (yield from scanner.take(tool_format.closer)):
            self._held_space.clear()
        return ""

    def _read_addressed_call(self, recipient: str) -> Parsing[str | None]:
        """Read the body of a Harmony message that has a recipient. Returns its text so far if it is no call."""
        if not self._tools:
            return ""
        scanner = self._scanner
        name = recipient.removeprefix(harmony.NAMESPACE)
        reader = CallReader(scanner, self._tools, self._begin_call, is_marked=name != recipient)
        scanner.start_recording()
        with suppress(Malformed):
            yield from reader.read_arguments(name, ends=(harmony.MARK, "<|call|>"))
        text = scanner.stop_recording()
        return None if reader.has_begun else text

    def _begin_call(self, name: str) -> Sink:
        """Announce a call, and return the sink for its arguments."""
        assert self._tools
        self._held_space.clear()
        self._after_call = True
        if self.num_calls and not self._tools.parallel:
            return discard
        self._end_event()
        call_id = self._tools.format.new_call_id(name, self._num_earlier_calls + self.num_calls)
        self._events.append(Event("call", name, call_id))
        self.num_calls += 1
        return self._add_arguments

    def _add_arguments(self, text: str) -> None:
        self._add("arguments", text.replace(harmony.MARK, ""))

    def _add_reasoning(self, text: str) -> None:
        self._add("reasoning", text)

    def _add_content(self, text: str) -> None:
        self._add("content", text)

    def _add_words(self, text: str) -> None:
        """Add content, but hold back the whitespace at its end, which a call may yet follow."""
        if words := text.rstrip():
            self._add("content", "".join(self._held_space) + words)
            self._held_space.clear()
            self._after_call = False
        if len(words) < len(text):
            self._held_space.append(text[len(words) :])

    def _add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != self._kind:
            self._end_event()
            self._kind = kind
        self._pieces.append(text)

    def _end_event(self) -> None:
        if self._pieces:
            self._events.append(Event(self._kind, "".join(self._pieces)))
            self._pieces.clear()
