"""One choice of a chat, read as reasoning, content and calls. Every chat API shows these same events."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate

from headrace.frontend import harmony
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
        for event in events:
            if event.kind == "reasoning":
                self._reasoning.append(event.text)
            else:
                self.has_answered = True
        if self._include_reasoning:
            return events
        return [event for event in events if event.kind != "reasoning"]

    def count_tokens_before_content(self) -> int:
        if harmony.is_harmony(self.choice.reasoning):
            return harmony.count_tokens(self._token_texts(), self.choice.reasoning).before_content
        return self.count_reasoning_tokens()

    def count_reasoning_tokens(self) -> int:
        """The tokens up to the end of the reasoning, with its tags. This reads the whole reply."""
        if not self._reasoning or not self._parser:
            return 0
        if harmony.is_harmony(self.choice.reasoning):
            return harmony.count_tokens(self._token_texts(), self.choice.reasoning).reasoning
        pieces = list(map(self._token_bytes, self.choice.token_ids))
        if not self.has_answered:
            return len(pieces)
        written = b"".join(pieces)
        last_words = self._parser.end_tag.encode()
        if last_words not in written:  # A call has ended it.
            last_words = "".join(self._reasoning).encode()
        end = written.find(last_words) + len(last_words)
        return bisect_left(list(accumulate(map(len, pieces))), end) + 1

    def _token_texts(self) -> list[str]:
        return [self._token_bytes(token).decode(errors="replace") for token in self.choice.token_ids]
