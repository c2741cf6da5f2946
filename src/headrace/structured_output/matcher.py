"""Follows one sequence through its reasoning and then its grammar, and says which tokens may come next."""

import math
from collections.abc import Iterable
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from headrace.errors import UserError
from headrace.messages import Grammar, Reasoning
from headrace.structured_output.grammars import whole_definition
from headrace.structured_output.protocol import VocabularySource
from headrace.structured_output.unique_items import UniqueItems
from headrace.tokenizer import Tokenizer

MAX_WHITESPACE_RUN = 32  # JSON allows whitespace for ever, and a model can get stuck on it.
_MAX_ERROR_CHARACTERS = 1000
_UNLIMITED = 2**31 - 1


class Vocabulary:
    """The tokens as grammars see them. A set of tokens is an integer with a bit for each."""

    def __init__(self, source: VocabularySource) -> None:
        tokenizer = Tokenizer(Path(source.folder))
        size = max(source.size, tokenizer.max_token_id + 1)  # A fine-tune may have added tokens that the model lacks.
        try:
            self.tokenizer = LLTokenizer(tokenizer.backend.to_str(), size, list(source.eos_token_ids))
        except ValueError as error:
            raise UserError(f"structured output cannot use this model's tokenizer: {error}") from None
        self.mask_bytes = 4 * math.ceil(source.size / 32)  # in whole 32-bit words
        texts = [self.token_bytes(token) for token in range(source.size)]
        self.whitespace_ids = {token for token, text in enumerate(texts) if not text.strip(b" \t\r\n")}
        self.whitespace = self._set_of(self.whitespace_ids)
        self.letter = self._set_of(token for token, text in enumerate(texts) if text == b"z")
        everything = (1 << source.size) - 1
        self.all_but_eos = self.to_mask(everything & ~self._set_of(source.eos_token_ids))

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token])

    def to_mask(self, tokens: int) -> bytes:
        return tokens.to_bytes(self.mask_bytes, "little")

    def _set_of(self, token_ids: Iterable[int]) -> int:
        return sum(1 << token for token in token_ids)


def compile_grammar(vocabulary: Vocabulary, grammar: Grammar) -> LLMatcher:
    """A matcher at the grammar's start, for each sequence to copy."""
    # llguidance's own limits on a mask fail ordinary schemas half way. The worker's budget replaces them.
    limits = LLParserLimits(
        max_items_in_row=_UNLIMITED,
        step_lexer_fuel=_UNLIMITED,
        step_max_items=_UNLIMITED,
        max_lexer_states=_UNLIMITED,
        verbose_errors=False,
    )
    matcher = LLMatcher(vocabulary.tokenizer, whole_definition(grammar), log_level=0, limits=limits)
    matcher.compute_bitmask()  # A grammar that matches nothing fails only here.
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise UserError(f"the schema or grammar cannot be enforced: {problem[:_MAX_ERROR_CHARACTERS]}")
    return matcher


class SequenceMatcher:
    def __init__(
        self,
        start: LLMatcher,
        vocabulary: Vocabulary,
        *,
        reasoning: Reasoning | None,
        is_json: bool,
        call_openers: tuple[str, ...] = (),
        unique_items: UniqueItems | None = None,
    ) -> None:
        self.num_tokens = 0
        self._start = start
        self._matcher = start.deep_copy()
        self._vocabulary = vocabulary
        self._is_json = is_json
        self._whitespace_run = 0
        self._is_reasoning = bool(reasoning and reasoning.is_open)
        self._opener = None  # a token that may open reasoning, as long as the answer has not begun
        if reasoning and not reasoning.is_open:
            self._opener = reasoning.opener
        self._closer = reasoning.tags.end.encode() if reasoning else b""
        self._call_openers = [opener.encode() for opener in call_openers]
        self._longest_marker = max(map(len, [self._closer, *self._call_openers]))
        self._recent = b""
        self._unique_items = unique_items
        self._num_checked = 0  # of the matcher's captures

    def advance(self, token: int) -> None:
        self.num_tokens += 1
        if self._is_reasoning:
            self._reason(token)
        elif token == self._opener:
            self._is_reasoning = True
            if self.num_tokens > 1:  # The line break before it was not the answer's.
                self._matcher = self._start.deep_copy()
        else:
            self._matcher.consume_token(token)
            if self._is_json and token in self._vocabulary.whitespace_ids:
                self._whitespace_run += 1
            else:
                self._whitespace_run = 0
        if self.num_tokens > 1 or self._vocabulary.token_bytes(token) != b"\n":  # GLM-4.5 reasons after a line break.
            self._opener = None

    def next_mask(self) -> bytes:
        """A bit for each token that may come next. Raises UserError if the output can no longer be valid."""
        vocabulary = self._vocabulary
        if self._is_reasoning:
            return vocabulary.all_but_eos
        mask = self._matcher.compute_bitmask()[: vocabulary.mask_bytes]  # It can be longer than the model's.
        if self._matcher.is_error():  # llguidance would let the output end as if all were well.
            problem = self._matcher.get_error()[:_MAX_ERROR_CHARACTERS]
            raise UserError(f"the grammar could not be followed: {problem}")
        self._check_unique_items()
        if self._opener is not None:
            return vocabulary.to_mask(int.from_bytes(mask, "little") | 1 << self._opener)
        if self._whitespace_run >= MAX_WHITESPACE_RUN:
            allowed = int.from_bytes(mask, "little")
            is_in_text = allowed & vocabulary.letter
            if not is_in_text and (others := allowed & ~vocabulary.whitespace):
                return vocabulary.to_mask(others)
        return mask

    def _check_unique_items(self) -> None:
        if not self._unique_items or not self._unique_items.schemas:
            return
        captures = self._matcher.get_captures()
        for rule, text in captures[self._num_checked :]:
            self._unique_items.check(rule, text)
        self._num_checked = len(captures)

    def _reason(self, token: int) -> None:
        """Look for the end of reasoning by text, as the parser does: a model can spell a marker out."""
        self._recent = self._recent[-self._longest_marker :] + self._vocabulary.token_bytes(token)
        self._is_reasoning = self._closer not in self._recent
        for opener in self._call_openers:
            if self._is_reasoning and opener in self._recent:
                self._is_reasoning = False
                start_of_call = self._recent[self._recent.index(opener) :]
                self._matcher.try_consume_tokens(self._vocabulary.tokenizer.tokenize_bytes(start_of_call))
