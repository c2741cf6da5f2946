"""Checks a prompt and its parameters, and makes the engine's requests. Nothing unchecked gets past here."""

import itertools
import random
import uuid
from array import array
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np

from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.frontend.chat import Message, render_chat
from headrace.frontend.choice import Choice
from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.reply import END_THINK, THINK
from headrace.frontend.structured import checked_grammar, grammar_of
from headrace.messages import Grammar, Reasoning, Request, Sampling
from headrace.sampling_params import NEUTRAL, SamplingParams

_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
_BREAK = uuid.uuid4().hex  # Marks where text is tokenised in two pieces. Nobody can guess it, and it never leaves.
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


@dataclass
class Prompt:
    token_ids: list[int]
    text: str | None = None
    cache_salt: str = ""
    reasoning: Reasoning | None = None  # None where the answer cannot begin with any
    markup: str = ""  # Special tokens in this are kept in the output, for a parser to read.


class InputProcessor:
    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self._checkpoint = checkpoint
        self._ids, self._seeds = itertools.count(), random.Random(checkpoint.options.seed)
        generation = checkpoint.generation
        self._defaults = {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
        try:
            self.default_params = SamplingParams(max_tokens=generation.get("max_new_tokens") or 16, **self._defaults)
        except ValueError as error:
            raise UserError(f"generation_config.json: {error}") from None
        self._eos_ids = checkpoint.eos_token_ids
        self.added_tokens: dict[str, int] = {}
        if checkpoint.tokenizer is not None:
            self.tokenizer.backend_tokenizer.no_truncation()
            self.tokenizer.backend_tokenizer.no_padding()
            added = self.tokenizer.added_tokens_decoder
            self._special_tokens = {token: entry.content for token, entry in added.items() if entry.special}
            self._longest_token = max(map(len, self.tokenizer.get_vocab()))
            self.added_tokens = {entry.content: token for token, entry in added.items()}
            self._marker_ids = {token for text, token in self.added_tokens.items() if len(text.strip()) > 1}
            self._skipped = cache(self._special_ids_outside)
        self.can_reason = {THINK, END_THINK} <= self.added_tokens.keys()

    @property
    def tokenizer(self) -> Any:
        if self._checkpoint.tokenizer is None:
            raise UserError("text needs a tokenizer, and skip_tokenizer_init is set")
        return self._checkpoint.tokenizer

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch methods release the GIL.
        encode = self.tokenizer.backend_tokenizer.encode_batch_fast
        return encode([self._checked_text(text)], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: list[int]) -> str:
        self._check_ids("tokens", token_ids)
        return self.tokenizer.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0]

    def read_prompt(self, prompt: str | dict[str, Any]) -> Prompt:
        """From vLLM's forms: text, or a dict with `prompt` or `prompt_token_ids`, and perhaps `cache_salt`."""
        fields: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, dict):
            raise UserError(f'a prompt is text or {{"prompt_token_ids": [...]}}, not {type(prompt).__name__}')
        if unknown := fields.keys() - _PROMPT_KEYS:
            raise UserError(f"Headrace does not support the prompt field {', '.join(map(str, unknown))}")
        text, token_ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if token_ids is None:
            if not isinstance(text, str):
                raise UserError("a prompt needs text under `prompt`, or `prompt_token_ids`")
            token_ids = self.encode(text)
        return Prompt(token_ids, text, fields.get("cache_salt") or "")

    def chat_prompt(self, messages: list[Message], literal_markers: bool = False, **template_options: Any) -> Prompt:
        """With `literal_markers`, a marker such as <|im_start|> in a user's or a tool's message is plain text."""
        escape = self._break_markers if literal_markers else str
        pieces = render_chat(self.tokenizer, messages, escape=escape, **template_options).split(_BREAK)
        text = self._checked_text("".join(pieces))
        # The template writes BOS itself where the model wants one.
        prompt = Prompt([token for piece in pieces for token in self.encode(piece, add_special_tokens=False)], text)
        if self.can_reason and not (tail := text.rstrip()).endswith(END_THINK):
            prompt.reasoning = Reasoning(self.added_tokens[THINK], self.added_tokens[END_THINK], tail.endswith(THINK))
        return prompt

    def open(
        self, prompt: Prompt, params: SamplingParams, grammar: Grammar | None = None, score_each: bool = False
    ) -> list[Choice]:
        """One `Choice`, with its engine request, for each of the `n` outputs.

        Only the first gets the prompt's logprobs, unless `score_each`: streamed choices cannot wait for it.
        """
        params = params.with_defaults(self._defaults)
        tokens = self._checked_tokens(prompt.token_ids, params.max_tokens != 0)
        _check_unicode("cache_salt", prompt.cache_salt)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        if params.stop and self._checkpoint.tokenizer is None:
            raise UserError("stop strings need a tokenizer, and skip_tokenizer_init is set")
        room = self.max_model_len - len(tokens)
        if params.min_tokens > room:
            raise UserError(f"min_tokens is {params.min_tokens}, and the context has room for {room}")
        if params.structured_outputs:
            grammar = grammar_of(params.structured_outputs)
        if grammar:
            if params.min_tokens:
                raise UserError("min_tokens cannot be used with structured output, which decides where it ends")
            grammar = msgspec.structs.replace(checked_grammar(self._checkpoint, grammar), reasoning=prompt.reasoning)
        stop_ids = frozenset(params.stop_token_ids or ()) | (frozenset() if params.ignore_eos else self._eos_ids)
        sampling, packed = self._sampling(params, masked=grammar is not None), tokens.tobytes()
        # As text, since `Random` drops an integer's sign.
        seeds = self._seeds if params.seed is None else random.Random(str(params.seed))
        choices = []
        for index in range(params.n):
            request = Request(
                id=next(self._ids),
                prompt=packed,
                max_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
                sampling=msgspec.structs.replace(sampling, seed=seeds.getrandbits(63)),
                stop_token_ids=stop_ids,
                logprobs=params.logprobs,
                prompt_logprobs=params.prompt_logprobs if index == 0 or score_each else None,
                cache_salt=prompt.cache_salt,
                grammar=grammar,
            )
            choices.append(Choice(request, params, self._detokenizer(tokens, params, prompt.markup)))
        return choices

    def _sampling(self, params: SamplingParams, masked: bool) -> Sampling:
        fields = {name: getattr(params, name) for name in Sampling.__struct_fields__ if name != "masked"}
        if fields["temperature"] < _GREEDY_BELOW:
            fields |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        if not 0 < fields["top_k"] < self._checkpoint.num_real_tokens:
            fields["top_k"] = 0
        fields |= {"seed": 0, "logit_bias": params.logit_bias or {}}
        return Sampling(**fields, masked=masked)

    def _detokenizer(self, prompt: array, params: SamplingParams, markup: str) -> Detokenizer | None:
        if not params.detokenize or self._checkpoint.tokenizer is None:
            return None
        skipped = self._skipped(markup) if params.skip_special_tokens else ()
        return Detokenizer(self.tokenizer.backend_tokenizer, prompt, skipped)

    def _special_ids_outside(self, markup: str) -> frozenset[int]:
        return frozenset(token for token, text in self._special_tokens.items() if text not in markup)

    def _break_markers(self, text: str) -> str:
        encode = self.tokenizer.backend_tokenizer.encode_batch
        (encoding,) = encode([self._checked_text(text)], add_special_tokens=False)
        spans = (span for token, span in zip(encoding.ids, encoding.offsets) if token in self._marker_ids)
        # A marker's span can take in the spaces beside it, so the cut goes before its last character.
        cuts = [0, *(start + len(text[start:end].rstrip()) - 1 for start, end in spans), len(text)]
        return _BREAK.join(text[start:end] for start, end in itertools.pairwise(cuts))

    def _checked_text(self, text: str) -> str:
        if len(text) > self.max_model_len * self._longest_token:
            raise UserError(f"a prompt of {len(text)} characters cannot fit the limit of {self.max_model_len} tokens")
        _check_unicode("the prompt", text)
        return text

    def _checked_tokens(self, token_ids: list[int], needs_output: bool) -> array:
        try:
            if len(token_ids) + needs_output > self.max_model_len:
                raise UserError(
                    f"the prompt has {len(token_ids)} tokens, which leaves no room for output "
                    f"within the context limit of {self.max_model_len}"
                )
            tokens = array("i", list(token_ids))
        except (TypeError, OverflowError) as error:
            raise UserError(f"prompt_token_ids must be a list of token ids: {error}") from None
        if not tokens:
            raise UserError("the prompt is empty")
        ids = np.frombuffer(tokens, np.int32)
        self._check_ids("the prompt", (int(ids.min()), int(ids.max())))
        return tokens

    def _check_ids(self, where: str, tokens: Collection[int]) -> None:
        vocab_size = self._checkpoint.config.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise UserError(f"token id {token} in {where} is outside the vocabulary of {vocab_size}")


def _check_unicode(name: str, text: str) -> None:
    if not isinstance(text, str):
        raise UserError(f"{name} must be a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} holds a lone surrogate at character {error.start}") from None
