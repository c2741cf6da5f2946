"""Turns text, token ids or a conversation into a prompt's tokens, and truncates those."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from headrace.checkpoint import Checkpoint
from headrace.errors import PromptTooLongError, UserError
from headrace.frontend import harmony
from headrace.frontend.chat import count_calls, render_chat
from headrace.frontend.chat_escaping import Escapes
from headrace.frontend.chat_template import read_template, select_template
from headrace.frontend.markers import MarkerEscaper, outside_a_reply, turn_markers
from headrace.frontend.shipped_templates import template_for
from headrace.frontend.template_traits import Message, shows_tools, traits_of
from headrace.frontend.thinking import reasoning_after, with_default_kwargs
from headrace.inputs import PromptType
from headrace.messages import MISTRAL_THINK_TAGS, THINK_TAGS, Reasoning, ReasoningTags
from headrace.sampling_params import SamplingParams, Side
from headrace.tokenizer import Tokenizer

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


class _Escapers(NamedTuple):
    text: MarkerEscaper
    reply: MarkerEscaper  # for an assistant's content


class Renderer:
    def __init__(self, checkpoint: Checkpoint, max_model_len: int) -> None:
        self.max_model_len = max_model_len
        self.can_reason = False  # True for a model that writes <think> although its files do not show it
        self.added_tokens: dict[str, int] = {}
        self._checkpoint = checkpoint
        self._escapers = lru_cache(8)(self._new_escapers)
        if tokenizer := checkpoint.tokenizer:
            tokenizer.chat_template = template_for(tokenizer)
            for token, entry in tokenizer.added_tokens.items():
                if token < checkpoint.config.vocab_size:  # A fine-tune may have added tokens that the model lacks.
                    self.added_tokens[entry.content] = token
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

        Special tokens and turn markers stay text, except in the operator's messages. With `literal_markers` True
        every added token does, except in an assistant's content, and with False none does.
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
            escapers = self._escapers(template, every_token=bool(literal_markers), max_model_len=self.max_model_len)
            pieces = self._render_escaped(messages, options, escapers=escapers, any_length=truncates is not None)
        pieces = self._shortened(pieces, truncates)
        text = self._checked_text("".join(pieces))
        prompt = Prompt(
            token_ids=self.tokenizer.encode_pieces(pieces),
            text=text,
            begins_reply=not options.get("continue_final_message"),
            num_calls=count_calls(messages),
            shows_tools=has_tools and shows_tools(template),
            for_parser=for_parser,
        )
        if add_special_tokens:  # Otherwise the template writes BOS itself, where the model wants one.
            prompt.token_ids = self._with_special_tokens(prompt.token_ids)
            prompt.num_leading_tokens = self.tokenizer.num_leading_tokens
        if tags:
            prompt.markup = tags.start + tags.end
            prompt.reasoning = reasoning_after(
                text,
                continued=None if prompt.begins_reply else messages[-1],
                traits=traits_of(template),
                tags=tags,
                opener=self.added_tokens.get(tags.start),
            )
        return prompt

    def _render_escaped(
        self, messages: list[Message], options: dict[str, Any], *, escapers: _Escapers, any_length: bool
    ) -> list[str]:
        """The prompt's text, cut inside each marker that must not become a token."""
        escapes = Escapes(
            text=lambda field: escapers.text.escape(self._checked_text(field, any_length)),
            reply=lambda field: escapers.reply.escape(self._checked_text(field, any_length)),
        )
        rendered = render_chat(self.tokenizer, messages, escapes=escapes, **options)
        check_unicode("the prompt", rendered)
        return escapers.text.split(rendered)

    def _new_escapers(self, template: str, every_token: bool, max_model_len: int) -> _Escapers:
        markers = turn_markers(self.tokenizer, template)
        reply = MarkerEscaper(self.tokenizer, outside_a_reply(markers), max_model_len)
        if every_token:
            markers = list(self.tokenizer.added_tokens.values())
        return _Escapers(text=MarkerEscaper(self.tokenizer, markers, max_model_len), reply=reply)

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

    def _checked_text(self, text: str, any_length: bool = False) -> str:
        if len(text) > self._max_characters and not any_length:
            raise PromptTooLongError.because(f"a prompt of {len(text)} characters cannot fit", self.max_model_len)
        check_unicode("the prompt", text)
        return text

    def _check_ids(self, where: str, tokens: Collection[int]) -> None:
        vocab_size = self._checkpoint.config.vocab_size
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise UserError(f"token id {token} in {where} is outside the vocabulary of {vocab_size}")


def check_unicode(name: str, text: str) -> None:
    if not isinstance(text, str):
        raise UserError(f"{name} must be a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(f"{name} holds a lone surrogate at character {error.start}") from None
