"""Finds stop strings in streamed text, holding back only what could still become one."""

from bisect import bisect_left


class StopStrings:
    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self._stops, self._include_stop = sorted(stops), include_stop
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None]:
        """The text that is safe to show, and the stop string that ended it, if one did."""
        text = self._held + text
        if self._first_characters.isdisjoint(text):
            return text, None
        # The first to be completed wins, so the answer does not depend on where tokens break.
        ends = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if ends:
            end, start, stop = min(ends)
            self._held = ""
            return text[: end if self._include_stop else start], stop
        safe = next((at for at in range(len(text)) if self._begins_a_stop(text[at:])), len(text))
        self._held = text[safe:]
        return text[:safe], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
