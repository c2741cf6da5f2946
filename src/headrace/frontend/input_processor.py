"""Checks a prompt and its parameters, and makes the engine's requests. Nothing unchecked gets past here."""

import itertools
import random
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import msgspec
import numpy as np

from headrace.checkpoint import Checkpoint
from headrace.errors import PromptTooLongError, UserError
from headrace.frontend import harmony
from headrace.frontend.chat import count_calls, reasoning_after, render_chat, with_default_kwargs
from headrace.frontend.chat_template import read_template, select_template
from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.harmony_grammar import in_final_channel
from headrace.frontend.markers import MarkerEscaper, turn_markers
from headrace.frontend.output_processor import Choice
from headrace.frontend.shipped_templates import template_for
from headrace.frontend.template_traits import Message, shows_tools, traits_of
from headrace.frontend.token_limits import TokenLimits, token_limits
from headrace.inputs import PromptType
from headrace.messages import MISTRAL_THINK_TAGS, THINK_TAGS, Grammar, Reasoning, ReasoningTags, Request, Sampling
from headrace.sampling_params import NEUTRAL, SamplingParams, Side, checked_priority
from headrace.structured_output.grammars import grammar_of
from headrace.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
_PROBE = "Does the template show this?"
_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


@dataclass
class Prompt:
    token_ids: list[int]
    text: str | None = None
    cache_salt: str = ""
    priority: int = 0
    num_leading_tokens: int = 0  # that the tokenizer has put before the text, and that truncation keeps
    reasoning: Reasoning | None = None  # None where the answer cannot begin with any
    markup: str = ""  # Special tokens in this are kept in the output, for a parser to read.
    begins_reply: bool = False  # The output is a text of its own, and does not go on from the prompt's.
    num_calls: int = 0  # the tool calls in the conversation so far
    shows_tools: bool = False  # The request has tools, and its chat template shows them.
    for_parser: bool = False  # A `ReplyParser` will read the output.


@dataclass(frozen=True)
class CheckedParams:
    """What all the prompts of a request share, worked out once."""

    params: SamplingParams
    sampling: Sampling
    stop_token_ids: frozenset[int]
    grammar: Grammar | None


class InputProcessor:
    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self.max_output_tokens: int | None = None  # for every request
        self._checkpoint = checkpoint
        self._request_ids = itertools.count()
        self._seeds = random.Random(checkpoint.options.seed)
        self._eos_token_ids = checkpoint.eos_token_ids

        generation = checkpoint.generation
        self._defaults = {name: generation[name] for name in NEUTRAL if generation.get(name) is not None}
        try:
            self.default_params = SamplingParams(max_tokens=generation.get("max_new_tokens") or 16, **self._defaults)
        except UserError as error:
            raise UserError(f"generation_config.json or its overrides: {error}") from None

        added = checkpoint.tokenizer.added_tokens if checkpoint.tokenizer else {}
        vocab_size = checkpoint.config.vocab_size  # A fine-tune may have added tokens that the model lacks.
        self.added_tokens = {entry.content: token for token, entry in added.items() if token < vocab_size}
        self.can_reason = False  # True for a model that writes <think> although its files do not show it
        if tokenizer := checkpoint.tokenizer:
            tokenizer.chat_template = template_for(tokenizer)
        self._skipped_ids = cache(self._special_ids_outside)
        self._escaper = lru_cache(8)(self._new_escaper)
        if checkpoint.options.chat_template is not None:
            self._use_template(checkpoint.options.chat_template)
        elif checkpoint.options.default_chat_template_kwargs:
            self._check_default_kwargs()

    @property
    def tokenizer(self) -> Tokenizer:
        if self._checkpoint.tokenizer is None:
            raise UserError("text needs a tokenizer, and skip_tokenizer_init is set")
        return self._checkpoint.tokenizer

    def reasoning_tags(self, template: str) -> ReasoningTags | None:
        """The tags in which the model reasons under this chat template, or None if it does not."""
        if traits_of(template).is_harmony:
            if missing := [token for token in harmony.TOKENS if token not in self.added_tokens]:
                raise UserError(f"the chat template is for gpt-oss, and the tokenizer has no token {missing[0]}")
            return harmony.TAGS
        for tags in (THINK_TAGS, MISTRAL_THINK_TAGS):
            if {tags.start, tags.end} <= self.added_tokens.keys() or tags.end in template:
                return tags
        return THINK_TAGS if self.can_reason else None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(self._checked_text(text), add_special_tokens)

    def decode(self, token_ids: list[int]) -> str:
        self._check_ids("tokens", token_ids)
        return self.tokenizer.decode(token_ids)

    def text_prompt(self, text: str, add_special_tokens: bool = True, truncates: Side | None = None) -> Prompt:
        """Tokenise a raw prompt. With `truncates`, no text is too long, and `truncate` must follow."""
        (text,) = self._shortened([text], truncates)
        prompt = Prompt(self.encode(text, add_special_tokens), text)
        if add_special_tokens:
            prompt.num_leading_tokens = self.tokenizer.num_leading_tokens
        return prompt

    def truncate(self, prompt: Prompt, params: SamplingParams) -> None:
        """Cut a prompt down to `truncate_prompt_tokens`, if that is set."""
        limit = params.truncate_prompt_tokens
        if limit is None:
            return
        if limit > self.max_model_len:
            raise UserError(f"truncate_prompt_tokens is {limit}, above the context limit of {self.max_model_len}")
        if limit == -1:
            limit = self.max_model_len - 1
            if params.max_tokens is not None and params.max_tokens < self.max_model_len:
                limit = self.max_model_len - params.max_tokens
        tokens = prompt.token_ids
        if len(tokens) <= limit:
            return
        num_leading = min(prompt.num_leading_tokens, limit - 1)
        if params.truncates == "left":
            prompt.token_ids = [*tokens[:num_leading], *tokens[len(tokens) - limit + num_leading :]]
        else:
            prompt.token_ids = tokens[:limit]
            # How the reply begins was read from the end that has gone.
            prompt.reasoning = harmony.AT_HEADER if harmony.is_harmony(prompt.reasoning) else None
        if prompt.text is not None and self._checkpoint.tokenizer:
            prompt.text = self.decode(prompt.token_ids[num_leading:])

    def read_prompt(self, prompt: PromptType, truncates: Side | None = None) -> Prompt:
        """From vLLM's forms: text, or a dict with `prompt` or `prompt_token_ids`, and perhaps `cache_salt`."""
        fields: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if not isinstance(fields, dict):
            raise UserError(f'a prompt is text or {{"prompt_token_ids": [...]}}, not {type(prompt).__name__}')
        if unknown := fields.keys() - _PROMPT_KEYS:
            raise UserError(f"Headrace does not support the prompt field {', '.join(map(str, unknown))}")
        text = fields.get("prompt")
        token_ids = fields.get("prompt_token_ids")
        if token_ids is not None:
            if not hasattr(token_ids, "__len__"):
                raise UserError("prompt_token_ids must be a list of token ids")
            result = Prompt(token_ids, text)
        elif isinstance(text, str):
            result = self.text_prompt(text, truncates=truncates)
        else:
            raise UserError("a prompt needs text under `prompt`, or `prompt_token_ids`")
        result.cache_salt = fields.get("cache_salt") or ""
        return result

    def chat_prompt(
        self,
        messages: list[Message],
        literal_markers: bool | None = None,
        *,
        truncates: Side | None = None,
        add_special_tokens: bool = False,
        for_parser: bool = False,
        **options: Any,
    ) -> Prompt:
        """Render and tokenise a conversation. `render_chat` lists the options.

        Special tokens and turn markers in a user's or a tool's message stay text. With `literal_markers`
        True every added token does, and with False none does.
        """
        if defaults := self._checkpoint.options.default_chat_template_kwargs:
            options = with_default_kwargs(options, defaults)
        has_tools = options.get("tools") is not None
        template = select_template(self.tokenizer.chat_template, options.get("chat_template"), has_tools)
        tags = self.reasoning_tags(template)
        options["tags"] = tags or THINK_TAGS
        if literal_markers is False:
            pieces = [render_chat(self.tokenizer, messages, **options)]
        else:
            escaper = self._escaper(template, every_token=bool(literal_markers), max_model_len=self.max_model_len)

            def escape(field: str) -> str:
                return escaper.escape(self._checked_text(field, any_length=truncates is not None))

            rendered = render_chat(self.tokenizer, messages, escape=escape, **options)
            _check_unicode("the prompt", rendered)
            pieces = escaper.split(rendered)
        pieces = self._shortened(pieces, truncates)
        text = self._checked_text("".join(pieces))
        # The template writes BOS itself where the model wants one.
        prompt = Prompt(self.tokenizer.encode_pieces(pieces), text, num_calls=count_calls(messages))
        prompt.for_parser = for_parser
        prompt.begins_reply = not options.get("continue_final_message")
        if add_special_tokens:
            prompt.token_ids = self._with_special_tokens(prompt.token_ids)
            prompt.num_leading_tokens = self.tokenizer.num_leading_tokens
        prompt.shows_tools = has_tools and shows_tools(template)
        if tags:
            continued = None if prompt.begins_reply else messages[-1]
            opener = self.added_tokens.get(tags.start)
            prompt.reasoning = reasoning_after(
                text, continued=continued, traits=traits_of(template), tags=tags, opener=opener
            )
            prompt.markup = tags.start + tags.end
        return prompt

    def check_params(self, params: SamplingParams, grammar: Grammar | None = None) -> CheckedParams:
        """Check what does not depend on the prompt. `grammar` holds the output if `params` do not."""
        params = params.with_defaults(self._defaults)
        self._check_logprobs(params)
        self._check_ids("logit_bias", params.logit_bias or ())
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        self._check_ids("allowed_token_ids", params.allowed_token_ids or ())
        _check_unicode("bad_words", "".join(params.bad_words or ()))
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
        _check_unicode("cache_salt", prompt.cache_salt)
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

    def _use_template(self, option: str) -> None:
        try:
            template = read_template(option)
            self.tokenizer.chat_template = template
            if not template or _PROBE not in self._probe():
                raise UserError("it leaves the user's message out of the prompt")
        except (OSError, UnicodeDecodeError, UserError) as error:
            raise UserError(f"cannot use {option[:200]} as a chat template in UTF-8: {error}") from None

    def _check_default_kwargs(self) -> None:
        try:
            self._probe()
        except UserError as error:
            raise UserError(f"cannot use default_chat_template_kwargs: {error}") from None

    def _probe(self) -> str:
        """Render one message, so that a fault shows at start and not in every request."""
        return str(self.chat_prompt([{"role": "user", "content": _PROBE}]).text)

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

    def _new_escaper(self, template: str, every_token: bool, max_model_len: int) -> MarkerEscaper:
        markers = list(self.tokenizer.added_tokens.values())
        if not every_token:
            markers = turn_markers(self.tokenizer, template)
        return MarkerEscaper(self.tokenizer, markers, max_model_len)

    def _with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """These tokens, between those that the tokenizer puts around any text."""
        added = self.tokenizer.encode("")
        num_leading = self.tokenizer.num_leading_tokens
        return added[:num_leading] + token_ids + added[num_leading:]

    @property
    def _max_characters(self) -> int:
        """A longer text has more tokens than the context holds."""
        return self.max_model_len * self.tokenizer.max_token_length

    def _shortened(self, pieces: list[str], truncates: Side | None) -> list[str]:
        """A text's pieces without the characters that truncation is sure to drop, which then need no tokenising."""
        if truncates is None:
            return pieces
        start = 0
        if truncates == "left":
            start = sum(map(len, pieces)) - self._max_characters
        kept = []
        for piece in pieces:
            kept.append(piece[max(start, 0) : max(start + self._max_characters, 0)])
            start -= len(piece)
        return kept

    def _checked_priority(self, priority: Any) -> int:
        """Urgent requests can starve the others, so whoever runs the engine must have allowed them."""
        checked = checked_priority(priority)
        if checked and self._checkpoint.options.scheduling_policy != "priority":
            raise UserError(
                f"priority is {checked}, and only 0 is allowed unless the engine is started with "
                '--scheduling-policy priority (scheduling_policy="priority" in Python)'
            )
        return checked

    def _checked_text(self, text: str, any_length: bool = False) -> str:
        if len(text) > self._max_characters and not any_length:
            raise PromptTooLongError.because(f"a prompt of {len(text)} characters cannot fit", self.max_model_len)
        _check_unicode("the prompt", text)
        return text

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
