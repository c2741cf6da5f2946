"""Follows each constrained sequence through its grammar, and says which tokens may come next.

A matcher sees only confirmed tokens and belongs to a request, not to a row, so preemption does not touch it.
"""

import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.messages import Grammar, Masks, Request, Update

MAX_FILLER_RUN = 32  # JSON allows whitespace and digits for ever, and a model can get stuck on them.
_FILLER = b" \t\r\n0123456789"
_COMPILER_STACK_BYTES = 2**29  # address space; only what is used takes memory
_stack_size_lock = threading.Lock()  # The size of new threads' stacks is one setting for the process.


class Vocabulary:
    """The bytes of each token, as grammars see them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.tokenizer is None or not checkpoint.eos_token_ids:
            raise UserError("structured output needs a tokenizer and an EOS token")
        self.size, self.eos_ids = checkpoint.config.vocab_size, sorted(checkpoint.eos_token_ids)
        self.tokenizer = LLTokenizer(checkpoint.tokenizer.backend_tokenizer.to_str(), self.size, self.eos_ids)
        self.words = -(-self.size // 32)
        self.letter = self.tokenizer.tokenize_str("z")
        self.filler = {token for token in range(self.size) if not self.spell(token).strip(_FILLER)}
        self.all_but_filler, self.all_but_eos = ~self.mask_of(list(self.filler)), ~self.mask_of(self.eos_ids)

    def spell(self, token: int) -> bytes:
        return self.tokenizer.decode_bytes([token])

    def mask_of(self, tokens: list[int]) -> np.ndarray:
        flags = np.zeros(32 * self.words, bool)
        flags[tokens] = True
        return np.packbits(flags, bitorder="little").view(np.int32)


vocabulary_of = lru_cache(1)(Vocabulary)


def new_matcher(checkpoint: Checkpoint, definition: str) -> LLMatcher:
    """On a thread with a deep stack: the compiler recurses along references, and an overflow ends the process."""
    tokenizer, limits = vocabulary_of(checkpoint).tokenizer, LLParserLimits(verbose_errors=False)
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                matcher = thread.submit(LLMatcher, tokenizer, definition, log_level=0, limits=limits)
            finally:
                threading.stack_size(usual)
        return matcher.result()


class _Progress:
    """One sequence's place in its reasoning, and then in its grammar."""

    def __init__(self, grammar: Grammar, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self.matcher, self._vocabulary, self._is_json = matcher, vocabulary, grammar.is_json
        reasoning = grammar.reasoning
        self.is_reasoning = bool(reasoning and reasoning.is_open)
        self._opener = reasoning.opener if reasoning and not reasoning.is_open else None
        self._closer = vocabulary.spell(reasoning.closer) if reasoning else b""
        self._recent, self._filler_run = b"", 0

    def advance(self, token: int) -> None:
        if self.is_reasoning:  # By text, as the parser reads it: a model can spell the closer out.
            self._recent = self._recent[-len(self._closer) :] + self._vocabulary.spell(token)
            self.is_reasoning = self._closer not in self._recent
        elif token == self._opener:
            self.is_reasoning = True
        else:
            self.matcher.consume_token(token)
            self._filler_run = self._filler_run + 1 if self._is_json and token in self._vocabulary.filler else 0
        self._opener = None

    def amend(self, mask: np.ndarray) -> None:
        vocabulary = self._vocabulary
        if self.matcher.is_error():
            mask[:] = 0  # The sampler then fails the row. llguidance would let it end as if all were well.
        elif self.is_reasoning:
            mask[:] = vocabulary.all_but_eos
        elif self._opener is not None:
            mask |= vocabulary.mask_of([self._opener])
        elif self._filler_run >= MAX_FILLER_RUN and (mask & vocabulary.all_but_filler).any():
            in_string = self.matcher.validate_tokens(vocabulary.letter)
            if not in_string:
                mask &= vocabulary.all_but_filler


class Grammars:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.compiling: dict[int, tuple[Request, Grammar, Future[LLMatcher]]] = {}
        self._progress: dict[int, _Progress] = {}
        pool = ThreadPoolExecutor(8, "grammar")
        self._compiled = lru_cache(32)(lambda definition: pool.submit(new_matcher, checkpoint, definition))

    def compile(self, request: Request, grammar: Grammar) -> None:
        self.compiling[request.id] = request, grammar, self._compiled(grammar.definition)

    def take_compiled(self, timeout: float) -> list[Request]:
        done, _ = wait({future for *_, future in self.compiling.values()}, timeout, FIRST_COMPLETED)
        ready = [entry for entry in self.compiling.values() if entry[-1] in done]
        for request, grammar, future in ready:
            del self.compiling[request.id]
            matcher = future.result().deep_copy()
            self._progress[request.id] = _Progress(grammar, matcher, vocabulary_of(self._checkpoint))
        return [request for request, *_ in ready]

    def forget(self, request_id: int) -> None:
        self.compiling.pop(request_id, None)
        self._progress.pop(request_id, None)

    def follow(self, updates: list[Update]) -> None:
        for update in updates if self._progress else ():
            if progress := self._progress.get(update.id):
                if update.error and progress.matcher.is_error():
                    update.error = f"the grammar could not be followed: {progress.matcher.get_error()}"
                if update.finish_reason:
                    self.forget(update.id)
                else:
                    for token in update.tokens:
                        progress.advance(token)

    def masks(self, requests: dict[int, int]) -> Masks | None:
        """For a plan's masked rows, less those that have ended since it was made."""
        live = {row: self._progress[request] for row, request in requests.items() if request in self._progress}
        if not live:
            return None
        bits = bytearray(4 * len(live) * vocabulary_of(self._checkpoint).words)
        masks = np.frombuffer(bits, np.int32).reshape(len(live), -1)
        if bound := [(each.matcher, index) for index, each in enumerate(live.values()) if not each.is_reasoning]:
            fill_next_token_bitmask_par(self._executor, bound, masks)
        for progress, mask in zip(live.values(), masks):
            progress.amend(mask)
        return Masks(list(live), bits)

    @cached_property
    def _executor(self) -> LLExecutor:
        return LLExecutor()
