"""Tokens to text, one at a time, at a cost that does not grow with the output."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_MAX_HELD = 256  # A longer run of tokens that completes no character is not text.
_UNFINISHED = "\ufffd"  # how the bytes of an unfinished character decode


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Container[int]) -> None:
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._held: list[int] = []
        self._shown = 0  # characters of the held tokens' text that have been given out
        # Some decoders strip the space that begins a text, so output that follows a prompt must follow
        # something. A letter stands in for the prompt's own end, which may be half a character.
        self._letter = tokenizer.encode("a", add_special_tokens=False).ids
        follows_text = any(token not in skipped for token in prompt)
        self._context = self._letter if follows_text else []
        self._stream = DecodeStream(self._context, skip_special_tokens=False)

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # "Invalid prefix": a stray byte changed how earlier tokens decode.
            return self.flush()
        if text is not None:
            return self._release(text)
        if len(self._held) == _MAX_HELD:
            return self.flush()
        # One token can hold whole characters and the start of another, and a stop string may end in those.
        whole = self._held_text().rstrip(_UNFINISHED)
        new = whole[self._shown :]
        self._shown += len(new)
        return new

    def flush(self) -> str:
        """Give up on an unfinished character, and return what was held back with it."""
        if not self._held:
            return ""
        text = self._release(self._held_text())
        self._stream = DecodeStream(self._context, skip_special_tokens=False)
        return text

    def _release(self, held_text: str) -> str:
        new = held_text[self._shown :]
        self._held.clear()
        self._shown = 0
        self._context = self._letter
        return new

    def _held_text(self) -> str:
        return self._decode(self._context + self._held).removeprefix(self._decode(self._context))

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
