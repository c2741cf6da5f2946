"""One choice of a chat, read as reasoning, content and calls. Every chat API shows these same events."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

from headrace.frontend.output_processor import Choice
from headrace.frontend.reply import Event, ReplyParser
from headrace.server.generation import Progress


class ChatReply:
    """Without a parser, all of the reply is content."""

    def __init__(
        self,
        choice: Choice,
        parser: ReplyParser | None,
        *,
        include_reasoning: bool,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self.choice = choice
        self.has_answered = False  # with content or a call
        self._parser = parser
        self._include_reasoning = include_reasoning
        self._token_bytes = token_bytes
        self._reasoning: list[str] = []

    @property
    def num_calls(self) -> int:
        return self._parser.num_calls if self._parser else 0

    def read(self, step: Progress) -> list[Event]:
        if self._parser:
            events = self._parser.push(step.text, step.finish_reason)
        else:
            events = [Event("content", step.text)] if step.text else []
        if self.has_answered or not events:
            return events
        self.has_answered = events[-1].kind != "reasoning"
        if events[0].kind == "reasoning":
            self._reasoning.append(events[0].text)
            if not self._include_reasoning:
                return events[1:]
        return events

    def count_reasoning_tokens(self) -> int:
        """The tokens up to the end of the reasoning, with its tags. This reads the whole reply."""
        if not self._reasoning or not self._parser:
            return 0
        pieces = list(map(self._token_bytes, self.choice.token_ids))
        if not self.has_answered:
            return len(pieces)
        written = b"".join(pieces)
        last_words = self._parser.end_tag.encode()
        if last_words not in written:  # A call has ended it.
            last_words = "".join(self._reasoning).encode()
        end = written.find(last_words) + len(last_words)
        return bisect_left(list(accumulate(map(len, pieces))), end) + 1
