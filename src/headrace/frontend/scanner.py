"""Reads text that arrives in pieces. Each method is a generator that pauses until it has enough text."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]
Sink = Callable[[str], object]

_WHITESPACE = re.compile(r"[ \t\r\n]*")
_NOTHING = "(?!)"


class Malformed(Exception):
    """The text is not what the reader needs at this place."""


def discard(text: str) -> None:
    """The sink for text that nobody is to see."""


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Finds a marker; finds the start of one at the end of a text; and the longest one's length."""
    starts = {re.escape(marker[:length]) for marker in markers for length in range(1, len(marker))}
    whole = "|".join(map(re.escape, markers)) or _NOTHING
    partial = rf"(?:{'|'.join(starts) or _NOTHING})\Z"
    longest = max(map(len, markers), default=0)
    return re.compile(whole), re.compile(partial), longest


class Scanner:
    def __init__(self) -> None:
        self.is_cut_short = False  # The text has ended, and its writer had more to say.
        self._text = ""
        self._at = 0
        self._ended = False
        self._recording: list[str] | None = None
        self._recording_from = 0

    def add(self, text: str, ended: bool) -> None:
        if self._recording is not None:
            self._recording.append(self._text[self._recording_from : self._at])
            self._recording_from = 0
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = ended

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parsing[str]:
        """Pass text to `sink` up to the next marker, and return that, or "" at the end."""
        whole, partial, longest = _patterns(markers)
        while not (found := whole.search(self._text, self._at)):
            end = len(self._text)
            if not self._ended and (held := partial.search(self._text, max(self._at, end - longest))):
                end = held.start()
            if end > self._at:
                sink(self._text[self._at : end])
                self._at = end
            if self._ended:
                return ""
            yield
        if found.start() > self._at:
            sink(self._text[self._at : found.start()])
        self._at = found.end()
        return found[0]

    def run(self, characters: re.Pattern[str] = _WHITESPACE) -> Parsing[str]:
        """Move past a run of characters, and return it. The pattern is a class and a star."""
        parts = []
        while found := characters.match(self._text, self._at):
            parts.append(found[0])
            self._at = found.end()
            if self._at < len(self._text) or self._ended:
                break
            yield
        return "".join(parts)

    def sees(self, *markers: str) -> Parsing[str]:
        """The first of these markers that comes next, or "". Nothing is read."""
        for marker in filter(None, markers):
            while not self._text.startswith(marker, self._at):
                if self._ended or not marker.startswith(self._text[self._at : self._at + len(marker)]):
                    break
                yield
            else:
                return marker
        return ""

    def take(self, *markers: str) -> Parsing[str]:
        """Move past the first of these markers that comes next, and return it, or ""."""
        marker = yield from self.sees(*markers)
        self._at += len(marker)
        return marker

    def take_word(self, *markers: str) -> Parsing[str]:
        """Like `take`, after any whitespace."""
        yield from self.run()
        return (yield from self.take(*markers))

    def expect(self, *markers: str) -> Parsing[str]:
        """Like `take_word`, for markers of which one must come next."""
        if not (marker := (yield from self.take_word(*markers))):
            raise Malformed
        return marker

    def read(self, count: int) -> Parsing[str]:
        """Move past this many characters, or as many as there are, and return them."""
        text = yield from self.peek(count)
        self._at += len(text)
        return text

    def peek(self, count: int = 1) -> Parsing[str]:
        """The next characters, or "" at the end."""
        while len(self._text) - self._at < count and not self._ended:
            yield
        return self._text[self._at : self._at + count]

    def put_back(self, marker: str) -> None:
        """Undo the reading of the marker that `until` has just returned."""
        self._at -= len(marker)

    def start_recording(self) -> None:
        self._recording = []
        self._recording_from = self._at

    def stop_recording(self) -> str:
        """All that has been read since `start_recording`."""
        parts = [*(self._recording or ()), self._text[self._recording_from : self._at]]
        self._recording = None
        return "".join(parts)
