"""A chat's history, kept within the model's context, and the printing of its answers."""

import re
import sys
import time
from bisect import bisect_left
from collections.abc import Generator
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from headrace.errors import PromptTooLongError

Messages = list[dict[str, Any]]

_ROOM_FOR_ANSWER = 4096  # tokens, or a quarter of a short context
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey them.


class Piece(NamedTuple):
    """The next part of an answer."""

    text: str
    num_tokens: int  # in all, so far
    finish_reason: str | None = None
    reasoning: str = ""  # It is shown, and not remembered.


class ChatModel(Protocol):
    max_model_len: int

    def count_tokens(self, messages: Messages) -> int:
        """The prompt's length. It may raise `PromptTooLongError` for one that is far too long to count."""

    def stream(self, messages: Messages, max_tokens: int) -> Generator[Piece, None, None]:
        """Closing the generator stops the work."""


class Conversation:
    def __init__(self, model: ChatModel, *, system_prompt: str | None, max_tokens: int | None) -> None:
        self._model = model
        self._max_tokens = max_tokens
        self._system: Messages = []
        if system_prompt:
            self._system.append({"role": "system", "content": system_prompt})
        self._turns: list[Messages] = []  # each a question and its answer

    def clear(self) -> None:
        self._turns.clear()
        _note("the conversation is cleared")

    def answer(self, text: str) -> None:
        """Print the answer as it comes. A turn that is interrupted or refused changes nothing."""
        question = {"role": "user", "content": text}
        num_dropped = self._count_turns_to_drop(question)
        messages = self._messages(question, num_dropped)
        room = self._room_after(messages)
        if room <= 0:
            raise PromptTooLongError.because("this message alone leaves no room", self._model.max_model_len)
        if num_dropped:
            _note(f"the context is full; oldest turns dropped: {num_dropped}")
        with closing(self._model.stream(messages, min(self._max_tokens or room, room))) as pieces:
            answer = _show(pieces)
        self._turns = [*self._turns[num_dropped:], [question, {"role": "assistant", "content": answer}]]

    def _count_turns_to_drop(self, question: dict[str, Any]) -> int:
        """The fewest that leave room for an answer, or else all."""
        limit = self._model.max_model_len
        wanted = min(_ROOM_FOR_ANSWER, limit // 4)
        if self._max_tokens:
            wanted = min(self._max_tokens, limit // 2)

        def fits(num_dropped: int) -> bool:
            return self._room_after(self._messages(question, num_dropped)) >= wanted

        if not self._turns or fits(0):
            return 0
        return bisect_left(range(len(self._turns)), True, lo=1, key=fits)

    def _messages(self, question: dict[str, Any], num_dropped: int) -> Messages:
        history = [message for turn in self._turns[num_dropped:] for message in turn]
        return [*self._system, *history, question]

    def _room_after(self, messages: Messages) -> int:
        try:
            return self._model.max_model_len - self._model.count_tokens(messages)
        except PromptTooLongError:
            return 0


def _show(pieces: Generator[Piece, None, None]) -> str:
    """Print an answer and then its speed, and return its text. The speed leaves out the wait for the prompt."""
    answer = ""
    first = last = Piece("", num_tokens=0)
    first_at = 0.0
    was_reasoning = False
    for last in pieces:
        if not first.num_tokens:
            first = last
            first_at = time.monotonic()
        _print(last.reasoning)
        was_reasoning |= bool(last.reasoning)
        if was_reasoning and last.text and not answer:
            print()
        _print(last.text)
        answer += last.text
    print(flush=True)

    notes = [f"{last.num_tokens} tokens"]
    if last.num_tokens > first.num_tokens:
        notes.append(f"{(last.num_tokens - first.num_tokens) / (time.monotonic() - first_at):.1f} tokens/s")
    if last.finish_reason == "length":
        notes.append("cut short")
    _note(", ".join(notes))
    return answer


def _print(text: str) -> None:
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub("", text)
    print(text, end="", flush=True)


def _note(text: str) -> None:
    """On stderr, so that the output holds only the answers."""
    print(f"[{text}]", file=sys.stderr)
