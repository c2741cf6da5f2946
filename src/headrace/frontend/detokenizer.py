"""Tokens to text, one at a time, at a cost that does not grow with the output."""

from collections.abc import Container, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_MAX_HELD = 256  # A longer run of tokens that completes no character is not text.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: Container[int]) -> None:
        self._tokenizer, self._skipped = tokenizer, skipped
        self._held: list[int] = []
        # Some decoders strip the space that begins a text, so output that follows a prompt must follow
        # something. A letter stands in for the prompt's own end, which may be half a character.
        follows_text = any(token not in skipped for token in prompt)
        self._anchor = tokenizer.encode("a", add_special_tokens=False).ids if follows_text else []
        self._stream = DecodeStream(self._anchor, skip_special_tokens=False)

    def push(self, token: int) -> str:
        """The text that this token completes; nothing while a character is unfinished."""
        if token in self._skipped:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # "Invalid prefix": a stray byte changed how earlier tokens decode.
            return self.flush()
        if text is None:
            return self.flush() if len(self._held) == _MAX_HELD else ""
        self._held.clear()
        return text

    def flush(self) -> str:
        """Give up on an unfinished character, and return what was held back with it."""
        held, self._held = self._held, []
        self._stream = DecodeStream(self._anchor, skip_special_tokens=False)
        return self._decode(self._anchor + held).removeprefix(self._decode(self._anchor)) if held else ""

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)
