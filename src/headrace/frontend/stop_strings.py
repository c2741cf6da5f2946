"""Finds stop strings in streamed text, holding back only what could still become one."""

from bisect import bisect_left
from functools import lru_cache

from headrace.frontend import harmony
from headrace.frontend.scanner import Parsing, Scanner
from headrace.messages import Reasoning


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


class AnswerStopChecker:
    """Looks for stop strings only in the answer, since reasoning often quotes what the answer should stop at.

    A stop string that holds the closing tag is meant for the reasoning, so that one is looked for everywhere.
    """

    def __init__(self, stops: tuple[str, ...], include_stop: bool, reasoning: Reasoning) -> None:
        for_reasoning = tuple(stop for stop in stops if reasoning.tags.end in stop)
        self._in_reasoning = StopChecker(for_reasoning, include_stop)
        self._in_answer = StopChecker(stops, include_stop)
        self._scanner = Scanner()
        self._skipped: list[str] = []  # text that has proved not to be the answer
        self._undecided = ""  # It may be the start of a tag.
        self._skipping: Parsing[None] | None = self._skip_reasoning(reasoning)

    def push(self, text: str, may_stop: bool = True) -> tuple[str, str | None]:
        """As `StopChecker.push`."""
        if self._skipping is None:
            return self._in_answer.push(text, may_stop)
        self._scanner.add(text, ended=False)
        is_answering = next(self._skipping, True)  # A generator that pauses gives None.
        skipped = "".join(self._skipped)
        self._skipped.clear()
        self._undecided = (self._undecided + text)[len(skipped) :]
        shown, stop = self._in_reasoning.push(skipped, may_stop)
        if stop or not is_answering:
            return shown, stop
        self._skipping = None
        answer, stop = self._in_answer.push(self._take_undecided(), may_stop)
        return shown + answer, stop

    def flush(self) -> str:
        return self._take_undecided() + self._in_answer.flush()

    def _take_undecided(self) -> str:
        text = self._in_reasoning.flush() + self._undecided
        self._undecided = ""
        return text

    def _skip_reasoning(self, reasoning: Reasoning) -> Parsing[None]:
        scanner = self._scanner
        skip = self._skipped.append
        if harmony.is_harmony(reasoning):
            yield from harmony.skip_to_answer(scanner, reasoning, skip)
            return
        if not reasoning.is_open:
            space = yield from scanner.run()
            if not (yield from scanner.take(reasoning.tags.start)):
                return
            skip(space + reasoning.tags.start)
        skip((yield from scanner.until((reasoning.tags.end,), skip)))
        skip((yield from scanner.run()))
