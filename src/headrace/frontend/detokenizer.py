"""Tokens to text, one at a time, at a cost that does not grow with the output."""

import codecs
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from headrace.tokenizer import piece_bytes

_UNFINISHED = "\ufffd"  # how the bytes of an unfinished character decode
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class _TokenBytes(dict[int, bytes]):
    """What each token adds to a text that has begun. It is filled as tokens are asked for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Some decoders strip the space that begins a text, so a letter stands in for what came before.
        self._letter = tokenizer.encode("a", add_special_tokens=False).ids

    def __missing__(self, token: int) -> bytes:
        self[token] = self.after(self._letter, token)
        return self[token]

    def after(self, context: list[int], token: int) -> bytes:
        text = self._decode([*context, token]).removeprefix(self._decode(context))
        if _UNFINISHED in text:
            return piece_bytes(self._tokenizer, token)
        return text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


_token_bytes_of = lru_cache(4)(_TokenBytes)


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skipped: Container[int],
        marked: Mapping[int, str] | None = None,
    ) -> None:
        """The output goes on from `prompt`, which is empty if the output is a text of its own.

        `marked` gives the text for tokens that a parser must be able to tell from their spelling.
        """
        self._marked = marked or {}
        self._token_bytes = _token_bytes_of(tokenizer)
        self._skipped = skipped
        self._has_begun = any(token not in skipped for token in prompt)
        self._utf8 = _Utf8Decoder(errors="replace")

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._marked:
            return self.flush() + self._marked[token]
        if token in self._skipped:
            return ""
        if self._has_begun:
            return self._utf8.decode(self._token_bytes[token])
        self._has_begun = True
        return self._utf8.decode(self._token_bytes.after([], token))

    def flush(self) -> str:
        """Give up on an unfinished character, and return the replacement character for it."""
        return self._utf8.decode(b"", final=True)
