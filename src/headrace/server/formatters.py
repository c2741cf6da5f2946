"""One choice in OpenAI's shapes. A whole choice is built as one large chunk would be, so the two cannot differ.

Logprobs are iterators, which are read as the response is sent. They can be a thousand times the size of the request.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from headrace.frontend.input_processor import Prompt
from headrace.frontend.output_processor import Choice
from headrace.frontend.outputs import by_token
from headrace.frontend.reply import Event, ReplyParser
from headrace.messages import TokenLogprobs
from headrace.server.generation import Progress
from headrace.server.protocol import ChatBody, CompletionBody, GenerationBody

Json = dict[str, Any]


@dataclass
class ServedPrompt:
    """What the choices of one prompt share."""

    prompt: Prompt
    first_choice: Choice  # It alone has the prompt's logprobs, and its cache hits are the prompt's.
    token_bytes: Callable[[int], bytes]

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")

    def fields(self, body: GenerationBody) -> Json:
        """What the request asks to be told about the prompt."""
        fields: Json = {}
        if body.return_token_ids:
            fields["prompt_token_ids"] = self.prompt.token_ids
        if body.prompt_logprobs is not None:
            scores = (by_token(entry, self.token_text) for entry in self.first_choice.prompt_logprobs)
            fields["prompt_logprobs"] = chain([None], scores)
        return fields


class ChoiceFormatter(ABC):
    """Formats each part of one choice once."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, choice: Choice, source: ServedPrompt, body: GenerationBody) -> None:
        self.choice = choice
        self.source = source
        self.num_tokens_shown = 0
        self.is_first_chunk = True
        self._body = body

    def format(self, progress: Progress) -> Json:
        new_tokens = slice(self.num_tokens_shown, progress.num_tokens)
        shown: Json = {"index": progress.index, "logprobs": None, "finish_reason": progress.finish_reason}
        self._add_content(shown, progress.text)
        if self.choice.request.logprobs is not None:
            shown["logprobs"] = self._logprobs(self.choice.logprobs[new_tokens])
        if progress.finish_reason:
            shown["stop_reason"] = self.choice.stop_reason
        if self._body.return_token_ids:
            shown["token_ids"] = self.choice.token_ids[new_tokens]
        self.num_tokens_shown = progress.num_tokens
        self.is_first_chunk = False
        return shown

    @abstractmethod
    def _add_content(self, shown: Json, text: str) -> None: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprobs]) -> Json: ...


class CompletionFormatter(ChoiceFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: CompletionBody
    _text_offset = 0

    def _add_content(self, shown: Json, text: str) -> None:
        shown["text"] = text
        if self.is_first_chunk:
            shown |= self.source.fields(self._body)
            if self._body.echo:
                shown["text"] = f"{self.source.prompt.text}{text}"

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        unscored: list[int] = []
        if self.is_first_chunk and self._body.echo:
            entries = self.source.first_choice.prompt_logprobs + entries
            unscored = self.source.prompt.token_ids[:1]  # Nothing predicts a prompt's first token.
            self._discount_bos(unscored[0])
        tokens = unscored + [entry.token for entry in entries]
        no_scores = [None] * len(unscored)
        return {
            "tokens": map(self.source.token_text, tokens),
            "token_logprobs": chain(no_scores, (entry.logprob for entry in entries)),
            "top_logprobs": chain(no_scores, map(self._top_logprobs, entries)),
            "text_offset": self._text_offsets(tokens),
        }

    def _discount_bos(self, first_token: int) -> None:
        """A BOS that the tokenizer has added is not in the text."""
        if not str(self.source.prompt.text).encode().startswith(self.source.token_bytes(first_token)):
            self._text_offset = -len(self.source.token_text(first_token))

    def _text_offsets(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            yield max(self._text_offset, 0)
            self._text_offset += sum(map(_begins_character, self.source.token_bytes(token)))

    def _top_logprobs(self, entry: TokenLogprobs) -> dict[str, float]:
        pairs = [*zip(entry.top_tokens, entry.top_logprobs), (entry.token, entry.logprob)]
        return {self.source.token_text(token): logprob for token, logprob in pairs}


def _begins_character(utf8_byte: int) -> bool:
    return utf8_byte & 0xC0 != 0x80


class ChatFormatter(ChoiceFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    parser: ReplyParser | None = None  # for a reply that may have reasoning or tool calls
    _body: ChatBody
    _num_calls = 0

    def _add_content(self, shown: Json, text: str) -> None:
        message: Json = {"content": text}
        if self.parser:
            message = self._message_of(self.parser.push(text, shown["finish_reason"]))
            if self._num_calls and shown["finish_reason"] == "stop":
                shown["finish_reason"] = "tool_calls"
        if self.is_first_chunk:
            message["role"] = "assistant"
        shown["delta" if self._body.stream else "message"] = message

    def _message_of(self, events: list[Event]) -> Json:
        message: Json = {"content": None if events else ""}
        for event in events:
            if event.kind == "content":
                message["content"] = (message["content"] or "") + event.text
            elif event.kind != "reasoning":
                self._add_to_calls(message.setdefault("tool_calls", []), event)
            elif self._body.include_reasoning:
                message["reasoning"] = event.text  # vLLM's name
                message["reasoning_content"] = event.text  # DeepSeek's
        return message

    def _add_to_calls(self, calls: list[Json], event: Event) -> None:
        if event.kind == "call":
            self._num_calls += 1
            calls.append({"id": event.call_id, "type": "function", "function": {"name": event.text, "arguments": ""}})
        elif calls:
            calls[-1]["function"]["arguments"] += event.text
        else:
            calls.append({"function": {"arguments": event.text}})
        if self._body.stream:
            calls[-1]["index"] = self._num_calls - 1

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        return {"content": map(self._position, entries)}

    def _position(self, entry: TokenLogprobs) -> Json:
        top_logprobs = list(map(self._scored, entry.top_tokens, entry.top_logprobs))
        return self._scored(entry.token, entry.logprob) | {"top_logprobs": top_logprobs}

    def _scored(self, token: int, logprob: float) -> Json:
        text = self.source.token_text(token)
        return {"token": text, "logprob": logprob, "bytes": list(self.source.token_bytes(token))}
