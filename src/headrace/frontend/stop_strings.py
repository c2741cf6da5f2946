"""Finds stop strings in streamed text, holding back only what could still become one."""

from bisect import bisect_left
from functools import lru_cache


@lru_cache(16)
def _index(stops: tuple[str, ...]) -> tuple[list[str], frozenset[str]]:
    """The strings in order, and their first characters. The choices of a request share them."""
    return sorted(stops), frozenset(stop[0] for stop in stops)


class StopChecker:
    def __init__(self, stops: tuple[str, ...], include_stop: bool) -> None:
        self._stops, self._first_characters = _index(stops)
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ended it, if one did.

        Without `may_stop`, a stop string that ends in this text is ignored, but one may still begin in it.
        """
        seen = len(self._held)
        text = self._held + text
        if self._first_characters.isdisjoint(text):
            return text, None
        if may_stop and (found := self._first_to_end(text, seen)):
            end, start, stop = found
            self._held = ""
            return text[: end if self._include_stop else start], stop
        safe = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held

    def _first_to_end(self, text: str, seen: int) -> tuple[int, int, str] | None:
        """The end and start of the first stop string to end after `seen`, wherever the tokens break."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(seen + 1 - len(stop), 0))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches, default=None)

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
