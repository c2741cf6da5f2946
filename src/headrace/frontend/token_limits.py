"""Turns `allowed_token_ids` and `bad_words` into the forms that the engine enforces.

What holds at every position becomes one set of allowed tokens, which the device adds to the logit bias. Only a bad
word of several tokens depends on the output so far, and needs a mask from the host for each token.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.sampling_params import SamplingParams
from headrace.tokenizer import Tokenizer


class TokenLimits(NamedTuple):
    """The fields of `Sampling` that have these names."""

    allowed_tokens: bytes = b""
    bad_words: tuple[tuple[int, ...], ...] = ()


def token_limits(params: SamplingParams, checkpoint: Checkpoint, stop_token_ids: Collection[int]) -> TokenLimits:
    """Raises UserError if the settings leave nothing to sample as the first token."""
    is_limited = bool(params.allowed_token_ids or params.bad_words)
    if not is_limited and not params.min_tokens:
        return TokenLimits()
    vocab_size = checkpoint.config.vocab_size
    words = _spellings(params.bad_words or [], checkpoint.tokenizer)
    words = [word for word in words if max(word) < vocab_size]  # The model cannot write the others.

    allowed = np.zeros(vocab_size, dtype=bool)
    allowed[params.allowed_token_ids or slice(None)] = True
    allowed[[word[0] for word in words if len(word) == 1]] = False
    allowed[checkpoint.num_real_tokens :] = False
    num_allowed = allowed.sum()
    if not num_allowed:
        raise UserError("allowed_token_ids and bad_words leave no token to sample")
    if params.min_tokens and allowed[list(stop_token_ids)].sum() == num_allowed:
        raise UserError(
            "min_tokens leaves no token to sample, because stop_token_ids and EOS cover the vocabulary, "
            "or all of it that allowed_token_ids and bad_words leave"
        )
    if not is_limited:
        return TokenLimits()
    return TokenLimits(
        allowed_tokens=np.packbits(allowed, bitorder="little").tobytes(),
        bad_words=tuple(word for word in words if len(word) > 1),
    )


def _spellings(bad_words: list[str], tokenizer: Tokenizer | None) -> list[tuple[int, ...]]:
    """The tokens of each word, both as it begins a text and as it follows a space."""
    if not bad_words:
        return []
    if tokenizer is None:
        raise UserError("bad_words need a tokenizer, and skip_tokenizer_init is set")
    spellings = []
    for word in bad_words:
        stem = word.lstrip() or word
        for text in (stem, " " + stem):
            spellings.append(tuple(tokenizer.encode(text, add_special_tokens=False)))
    return list(dict.fromkeys(filter(None, spellings)))
