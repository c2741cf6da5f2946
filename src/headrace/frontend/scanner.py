"""Reads text that arrives in pieces. Each method is a generator that pauses until it has enough text."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], int]:
    """Finds a marker; finds the start of one at the end of a text; and the longest one's length."""
    starts = [re.escape(marker[:length]) for marker in markers for length in range(len(marker))]
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    partial = rf"(?:{'|'.join(starts)})\Z"
    longest = max(map(len, markers), default=0)
    return re.compile(whole), re.compile(partial), longest


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False

    def add(self, text: str, ended: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self._ended = ended

    def until(self, markers: tuple[str, ...], sink: Callable[[str], object]) -> Parsing[str]:
        """Pass text to `sink` up to the next marker, and return that, or "" at the end."""
        whole, partial, longest = _patterns(markers)
        while not (found := whole.search(self._text, self._at)):
            end = len(self._text)
            if not self._ended and (held := partial.search(self._text, max(self._at, end - longest))):
                end = held.start()
            sink(self._text[self._at : end])
            self._at = end
            if self._ended:
                return ""
            yield
        sink(self._text[self._at : found.start()])
        self._at = found.end()
        return found[0]

    def skip(self, characters: str = " \t\r\n") -> Parsing[str]:
        """Move past a run of these characters, and return it."""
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
        """The next character, or "" at the end."""
        yield from self._have(1)
        return self._text[self._at : self._at + 1]

    def _have(self, count: int) -> Parsing[bool]:
        while len(self._text) - self._at < count and not self._ended:
            yield
        return len(self._text) - self._at >= count
