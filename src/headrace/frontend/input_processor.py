"""Checks a prompt and its parameters, and makes the engine's requests. Nothing unchecked gets past here."""

import itertools
import random
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
import numpy as np

from headrace.checkpoint import Checkpoint
from headrace.errors import PromptTooLongError, UserError
from headrace.frontend import harmony
from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.harmony_grammar import in_final_channel
from headrace.frontend.output_processor import Choice
from headrace.frontend.renderer import Prompt, Renderer, check_unicode
from headrace.frontend.token_limits import TokenLimits, token_limits
from headrace.messages import Grammar, Request, Sampling
from headrace.sampling_params import NEUTRAL, SamplingParams, checked_priority
from headrace.structured_output.grammars import grammar_of

_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.


@dataclass(frozen=True)
class CheckedParams:
    """What all the prompts of a request share, worked out once."""

    params: SamplingParams
    sampling: Sampling
    stop_token_ids: frozenset[int]
    grammar: Grammar | None


class InputProcessor(Renderer):
    """Adds to a renderer's prompts the checked parameters, and the `Choice`s that will take in the output."""

    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        super().__init__(checkpoint, max_model_len)
        self.max_output_tokens: int | None = None  # for every request
        self._skipped_ids = cache(self._special_ids_outside)
        self._request_ids = itertools.count()
        self._seeds = random.Random(checkpoint.options.seed)
        self._eos_token_ids = checkpoint.eos_token_ids

        generation = checkpoint.generation
        self._defaults = {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
        try:
            self.default_params = SamplingParams(max_tokens=generation.get("max_new_tokens") or 16, **self._defaults)
        except UserError as error:
            raise UserError(f"generation_config.json or its overrides: {error}") from None

    def check_params(self, params: SamplingParams, grammar: Grammar | None = None) -> CheckedParams:
        """Check what does not depend on the prompt. `grammar` holds the output if `params` do not."""
        params = params.with_defaults(self._defaults)
        self._check_logprobs(params)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        self._check_ids("allowed_token_ids", params.allowed_token_ids or ())
        check_unicode("bad_words", "".join(params.bad_words or ()))
        if params.stop and self._checkpoint.tokenizer is None:
            raise UserError("stop strings need a tokenizer, and skip_tokenizer_init is set")
        if params.structured_outputs:
            grammar = grammar_of(params.structured_outputs)
        if grammar and params.min_tokens:
            raise UserError("min_tokens cannot be used with structured output, which decides where it ends")
        if grammar and (self._checkpoint.tokenizer is None or not self._eos_token_ids):
            raise UserError("structured output needs a tokenizer and an EOS token")
        stop_token_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_token_ids |= self._eos_token_ids
        limits = token_limits(params, self._checkpoint, stop_token_ids)
        sampling = self._sampling(params, limits, has_grammar=grammar is not None)
        return CheckedParams(params=params, sampling=sampling, stop_token_ids=stop_token_ids, grammar=grammar)

    def open(self, prompt: Prompt, checked: CheckedParams) -> list[Choice]:
        """One `Choice`, with its engine request, for each of the `n` outputs. Only the first scores the prompt."""
        params = checked.params
        self.truncate(prompt, params)
        tokens = self._checked_tokens(prompt.token_ids, needs_output=params.max_tokens != 0)
        check_unicode("cache_salt", prompt.cache_salt)
        priority = self._checked_priority(prompt.priority)
        room = self.max_model_len - len(tokens)
        if params.min_tokens > room:
            cause = f"min_tokens is {params.min_tokens}, where the context has room for {room}"
            raise PromptTooLongError.because(cause, self.max_model_len)
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        max_tokens = min(max_tokens, self.max_output_tokens or max_tokens)
        grammar = self._reply_grammar(prompt, checked)
        # As text, since `Random` drops an integer's sign.
        seeds = self._seeds if params.seed is None else random.Random(str(params.seed))
        packed = tokens.tobytes()
        # SentencePiece drops the space that begins a text, but a grammar has counted that space.
        text_before = () if prompt.begins_reply and not grammar else tokens
        choices = []
        for index in range(params.n):
            request = Request(
                id=next(self._request_ids),
                prompt=packed,
                max_tokens=max_tokens,
                sampling=msgspec.structs.replace(checked.sampling, seed=seeds.getrandbits(63)),
                stop_token_ids=checked.stop_token_ids,
                logprobs=params.logprobs,
                prompt_logprobs=params.prompt_logprobs if index == 0 else None,
                cache_salt=prompt.cache_salt,
                priority=priority,
                grammar=grammar,
            )
            detokenizer = self._detokenizer(text_before, params, prompt)
            choices.append(Choice(request, params, detokenizer, prompt.reasoning, for_parser=prompt.for_parser))
        return choices

    def _reply_grammar(self, prompt: Prompt, checked: CheckedParams) -> Grammar | None:
        """The request's grammar, made to leave the reasoning free."""
        if checked.grammar is None:
            return None
        if not harmony.is_harmony(prompt.reasoning):
            return msgspec.structs.replace(checked.grammar, reasoning=prompt.reasoning)
        if checked.params.structured_outputs:
            return in_final_channel(checked.grammar, prompt.reasoning, self.added_tokens)
        return checked.grammar  # One for tools has all the channels already.

    def _check_logprobs(self, params: SamplingParams) -> None:
        limit = self._checkpoint.max_logprobs
        asked = {"logprobs or top_logprobs": params.logprobs, "prompt_logprobs": params.prompt_logprobs}
        for name, count in asked.items():
            if count is not None and count > limit:
                raise UserError(f"{name} is {count}, and the option max_logprobs allows {limit}")

    def _sampling(self, params: SamplingParams, limits: TokenLimits, has_grammar: bool) -> Sampling:
        fields = {name: getattr(params, name) for name in Sampling.__struct_fields__ if hasattr(params, name)}
        if fields["temperature"] < _GREEDY_BELOW:
            fields |= {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        if not 0 < fields["top_k"] < self._checkpoint.num_real_tokens:
            fields["top_k"] = 0
        fields |= {"seed": 0, "logit_bias": params.logit_bias or {}}
        fields |= limits._asdict()
        return Sampling(**fields, masked=has_grammar or bool(limits.bad_words))

    def _detokenizer(self, text_before: Sequence[int], params: SamplingParams, prompt: Prompt) -> Detokenizer | None:
        if not params.detokenize or self._checkpoint.tokenizer is None:
            return None
        skipped = self._skipped_ids(prompt.markup) if params.skip_special_tokens else ()
        marked = {}
        if harmony.is_harmony(prompt.reasoning):
            marked = {self.added_tokens[token]: harmony.MARK + token for token in harmony.TOKENS}
        return Detokenizer(self.tokenizer.backend, text_before, skipped=skipped, marked=marked)

    def _special_ids_outside(self, markup: str) -> frozenset[int]:
        added = self.tokenizer.added_tokens
        return frozenset(token for token, entry in added.items() if entry.special and entry.content not in markup)

    def _checked_priority(self, priority: Any) -> int:
        """Urgent requests can starve the others, so whoever runs the engine must have allowed them."""
        checked = checked_priority(priority)
        if checked and self._checkpoint.options.scheduling_policy != "priority":
            raise UserError(
                f"priority is {checked}, and only 0 is allowed unless the engine is started with "
                '--scheduling-policy priority (scheduling_policy="priority" in Python)'
            )
        return checked

    def _checked_tokens(self, token_ids: list[int], needs_output: bool) -> array:
        try:
            if len(token_ids) + needs_output > self.max_model_len:
                cause = f"a prompt of {len(token_ids)} and its output pass the limit of {self.max_model_len}"
                raise PromptTooLongError.because(cause, self.max_model_len)
            tokens = array("i", list(token_ids))
        except (TypeError, OverflowError) as error:
            raise UserError(f"prompt_token_ids must be a list of token ids: {error}") from None
        if not tokens:
            raise UserError("the prompt is empty")
        ids = np.frombuffer(tokens, np.int32)
        self._check_ids("the prompt", (int(ids.min()), int(ids.max())))
        return tokens
