"""Narrows a sequence's masks to what its `allowed_token_ids` and `bad_words` permit."""

import math
from collections import defaultdict

from headrace.errors import UserError
from headrace.messages import Request


class TokenFilter:
    """A set of tokens is an integer with a bit for each."""

    def __init__(self, request: Request) -> None:
        sampling = request.sampling
        self._mask_bytes = 4 * math.ceil(len(sampling.allowed_tokens) / 4)  # in whole 32-bit words
        self._allowed = int.from_bytes(sampling.allowed_tokens, "little")
        self._min_tokens = sampling.min_tokens
        self._stop_token_ids = request.stop_token_ids
        self._words_by_last_but_one: dict[int, list[tuple[int, ...]]] = defaultdict(list)
        for word in sampling.bad_words:
            self._words_by_last_but_one[word[-2]].append(word)

    def next_mask(self, output: list[int], grammar_mask: bytes | None) -> bytes:
        """A bit for each token that may follow `output`. Raises UserError if there is none."""
        allowed = self._allowed
        if grammar_mask is not None:
            allowed &= int.from_bytes(grammar_mask, "little")
        for token in self._ends_of_bad_words(output):
            allowed &= ~(1 << token)
        if not self._has_choice(allowed, may_stop=len(output) >= self._min_tokens):
            among = "" if grammar_mask is None else " that the structured output permits"
            raise UserError(f"after {len(output)} tokens, allowed_token_ids and bad_words leave no token{among}")
        return allowed.to_bytes(self._mask_bytes, "little")

    def _ends_of_bad_words(self, output: list[int]) -> list[int]:
        """The tokens that would complete a bad word."""
        if not output:
            return []
        words = self._words_by_last_but_one.get(output[-1], [])
        return [word[-1] for word in words if tuple(output[1 - len(word) :]) == word[:-1]]

    def _has_choice(self, allowed: int, may_stop: bool) -> bool:
        if may_stop or allowed.bit_count() > len(self._stop_token_ids):
            return allowed != 0
        return allowed.bit_count() > sum(allowed >> token & 1 for token in self._stop_token_ids)
