"""Reads gpt-oss's Harmony format, in which a reply is a row of messages, each on a channel.

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary<|message|>a preamble for the user<|end|>
    <|start|>assistant<|channel|>commentary to=functions.find <|constrain|>json<|message|>arguments<|call|>

An answer is on the channel `final`. The detokenizer puts `MARK` before each of the format's tokens, so the same
characters stay text when the model only quotes them.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

from headrace.frontend.scanner import Parsing, Scanner, Sink, discard
from headrace.frontend.tools import NAME_CHARACTER
from headrace.messages import Reasoning, ReasoningTags

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
MARK = "\ud800"  # Half of a surrogate pair, which no bytes decode to.
NAMESPACE = "functions."  # of a request's tools

TAGS = ReasoningTags(f"{CHANNEL}analysis{MESSAGE}", END)
AT_HEADER = Reasoning(opener=None, is_open=False, tags=TAGS)
NO_REASONING = f"{TAGS.start}{END}{START}assistant"

_ENDS_OF_BODY = (MARK + END, MARK + START, MARK + CHANNEL)  # A model may leave out the first, or the first two.
_ANY_TOKEN = re.compile("|".join(map(re.escape, TOKENS)))
_CHANNEL_NAME = re.compile(re.escape(CHANNEL) + r"\s*(analysis|commentary|final)?")
_RECIPIENT = re.compile(rf"\bto=({NAME_CHARACTER}+)")


@dataclass(frozen=True)
class Header:
    channel: str = "final"
    recipient: str = ""
    rest: str = ""  # the message's text, if the model has left out <|message|>

    @classmethod
    def of(cls, text: str, lacks_body: bool = False) -> "Header":
        """The recipient may stand before or after the channel."""
        channel = _CHANNEL_NAME.search(text)
        recipient = _RECIPIENT.search(text)
        rest = ""
        if lacks_body and channel and not recipient:
            rest = text[channel.end() :].lstrip()
        return cls(
            channel=(channel and channel[1]) or "final",
            recipient=recipient[1] if recipient else "",
            rest=rest,
        )

    @property
    def is_reasoning(self) -> bool:
        return self.channel == "analysis" and not self.recipient

    @property
    def is_answer(self) -> bool:
        return self.channel == "final" and not self.recipient


class TokenCounts(NamedTuple):
    reasoning: int  # with the headers and ends of its messages
    before_content: int


def is_harmony(reasoning: Reasoning | None) -> TypeGuard[Reasoning]:
    return reasoning is not None and reasoning.tags == TAGS


def is_raw_reply(text: str) -> bool:
    return text.startswith((CHANNEL, " to=")) and MESSAGE in text


def ends_in_reasoning(raw_reply: str) -> bool:
    """Whether its last message is an analysis that has not ended."""
    _, start, rest = raw_reply.rpartition(TAGS.start)
    return bool(start) and not any(token in rest for token in (END, START, CHANNEL))


def with_marks(text: str) -> str:
    """For text whose tokens are no longer known."""
    return _ANY_TOKEN.sub(lambda token: MARK + token[0], text)


def read_messages(
    scanner: Scanner,
    reasoning: Reasoning,
    *,
    on_reasoning: Sink,
    on_content: Sink,
    read_call: Callable[[str], Parsing[str | None]],
) -> Parsing[None]:
    """Read a whole reply.

    `read_call` is given a recipient, and reads the arguments. If they are no call, it returns the text it has read.
    """
    analysis = _Paragraphs(on_reasoning)
    content = _Paragraphs(on_content)
    open_header = _open_header(reasoning)
    while (yield from scanner.peek()):
        header = open_header or (yield from _read_header(scanner))
        open_header = None
        text: str | None = header.rest
        if header.recipient:
            text = yield from read_call(header.recipient)
        if text is None:
            yield from _read_body(scanner, discard)  # What follows a call's arguments is dropped.
            continue
        paragraphs = analysis if header.channel == "analysis" else content
        paragraphs.begin()
        paragraphs.add(text)
        yield from _read_body(scanner, paragraphs.add)


def skip_to_answer(scanner: Scanner, reasoning: Reasoning, sink: Sink) -> Parsing[None]:
    """Pass on all that comes before the text of the final channel, in a reply that has not ended."""
    header = _open_header(reasoning)
    while not (header and header.is_answer):
        if header:
            yield from _read_body(scanner, sink)
        scanner.start_recording()
        header = yield from _read_header(scanner)
        sink(scanner.stop_recording())


def count_tokens(tokens: Iterable[str], reasoning: Reasoning) -> TokenCounts:
    """Count from the text of each token of a reply."""
    header = _open_header(reasoning)
    in_header: list[str] = []
    num_reasoning = 0
    content_starts = [0] if reasoning.is_answering else []
    for index, token in enumerate(tokens):
        if token in (START, CHANNEL):
            header = None
        if header:
            num_reasoning += header.is_reasoning
            if token == END:
                header = None
            continue
        in_header.append(token)
        if token == MESSAGE:
            header = Header.of("".join(in_header))
            if header.is_reasoning:
                num_reasoning += len(in_header)
            elif not header.recipient:
                content_starts.append(index + 1)
            in_header.clear()
    return TokenCounts(num_reasoning, before_content=min(content_starts, default=num_reasoning))


class _Paragraphs:
    """Joins the messages of one kind, with a line break between each two that have text."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._has_text = False
        self._separator = ""

    def begin(self) -> None:
        if self._has_text:
            self._separator = "\n"

    def add(self, text: str) -> None:
        if text := text.replace(MARK, ""):
            self._sink(self._separator + text)
            self._separator = ""
            self._has_text = True


def _open_header(reasoning: Reasoning) -> Header | None:
    """That of the message which the prompt leaves unfinished."""
    if reasoning.is_answering:
        return Header("final")
    if reasoning.is_open:
        return Header("analysis")
    return None


def _read_header(scanner: Scanner) -> Parsing[Header]:
    """Text that comes without a header is an answer."""
    yield from scanner.take(MARK + END)
    yield from scanner.run()
    if not (yield from scanner.sees(MARK, "to=")):
        return Header()
    parts: list[str] = []
    ending = yield from scanner.until((MARK + MESSAGE, MARK + END), parts.append)
    if not ending and scanner.is_cut_short:
        return Header()
    return Header.of("".join(parts), lacks_body=ending != MARK + MESSAGE)


def _read_body(scanner: Scanner, sink: Sink) -> Parsing[None]:
    scanner.put_back((yield from scanner.until(_ENDS_OF_BODY, sink)))
