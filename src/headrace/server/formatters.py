"""One choice in OpenAI's shapes. A whole choice is built as one large chunk would be, so the two cannot differ.

Logprobs are iterators, which are read as the response is sent. They can be a thousand times the size of the request.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

from headrace.frontend.output_processor import Choice
from headrace.frontend.outputs import by_token
from headrace.frontend.renderer import Prompt
from headrace.frontend.reply import Event
from headrace.messages import TokenLogprobs
from headrace.server.chat_reply import ChatReply
from headrace.server.generation import Progress
from headrace.server.protocol import ChatBody, ChoicesBody, CompletionBody
from headrace.server.sending import Json


@dataclass
class ServedPrompt:
    """What the choices of one prompt share."""

    prompt: Prompt
    first_choice: Choice  # It alone has the prompt's logprobs, and its cache hits are the prompt's.
    token_bytes: Callable[[int], bytes]
    names_by_id: bool = False  # whether logprobs name a token by its id, in place of its text

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="backslashreplace")

    def token_name(self, token: int) -> str:
        return f"token_id:{token}" if self.names_by_id else self.token_text(token)

    def scored_position(self, entry: TokenLogprobs) -> Json:
        """One position's logprobs, as a chat gives them."""
        top_logprobs = list(map(self._scored, entry.top_tokens, entry.top_logprobs))
        return self._scored(entry.token, entry.logprob) | {"top_logprobs": top_logprobs}

    def fields(self, body: ChoicesBody) -> Json:
        """What the request asks to be told about the prompt."""
        fields: Json = {}
        if not body.stream:  # With OpenAI's client, reading a field that is absent raises an error.
            fields = {"prompt_token_ids": None, "prompt_logprobs": None}
        if body.return_token_ids:
            fields["prompt_token_ids"] = self.prompt.token_ids
        if body.prompt_logprobs is not None:
            scores = (by_token(entry, self.token_text) for entry in self.first_choice.prompt_logprobs)
            fields["prompt_logprobs"] = chain([None], scores)
        if isinstance(body, ChatBody) and (body.return_prompt_text or not body.stream):
            fields["prompt_text"] = self.prompt.text if body.return_prompt_text else None
        return fields

    def _scored(self, token: int, logprob: float) -> Json:
        return {"token": self.token_name(token), "logprob": logprob, "bytes": list(self.token_bytes(token))}


class ChoiceFormatter(ABC):
    """Formats each part of one choice once."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, choice: Choice, source: ServedPrompt, body: ChoicesBody) -> None:
        self.choice = choice
        self.source = source
        self.num_tokens_shown = 0
        self.is_first_chunk = True
        self._body = body

    def format(self, progress: Progress) -> Json:
        new_tokens = slice(self.num_tokens_shown, progress.num_tokens)
        shown: Json = {"index": progress.index, "logprobs": None, "finish_reason": progress.finish_reason}
        self._add_content(shown, progress)
        if self.choice.request.logprobs is not None:
            shown["logprobs"] = self._logprobs(self.choice.logprobs[new_tokens])
        if progress.finish_reason:
            shown["stop_reason"] = self.choice.stop_reason
        if self._body.return_token_ids:
            shown["token_ids"] = self.choice.token_ids[new_tokens]
        elif not self._body.stream:
            shown["token_ids"] = None
        self.num_tokens_shown = progress.num_tokens
        self.is_first_chunk = False
        return shown

    def count_reasoning_tokens(self) -> int:
        return 0

    @abstractmethod
    def _add_content(self, shown: Json, progress: Progress) -> None: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprobs]) -> Json: ...


class CompletionFormatter(ChoiceFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: CompletionBody
    _text_offset = 0

    def _add_content(self, shown: Json, progress: Progress) -> None:
        shown["text"] = progress.text
        if self.is_first_chunk:
            shown |= self.source.fields(self._body)
            if self._body.echo:
                shown["text"] = f"{self.source.prompt.text}{progress.text}"

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        unscored: list[int] = []
        if self.is_first_chunk and self._body.echo:
            entries = self.source.first_choice.prompt_logprobs + entries
            unscored = self.source.prompt.token_ids[:1]  # Nothing predicts a prompt's first token.
            self._discount_bos(unscored[0])
        tokens = unscored + [entry.token for entry in entries]
        no_scores = [None] * len(unscored)
        return {
            "tokens": map(self.source.token_name, tokens),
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
        return {self.source.token_name(token): logprob for token, logprob in pairs}


def _begins_character(utf8_byte: int) -> bool:
    return utf8_byte & 0xC0 != 0x80


class ChatFormatter(ChoiceFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def __init__(self, reply: ChatReply, source: ServedPrompt, body: ChatBody) -> None:
        super().__init__(reply.choice, source, body)
        self._reply = reply
        self._num_calls_shown = 0

    def count_reasoning_tokens(self) -> int:
        return self._reply.count_reasoning_tokens()

    def _add_content(self, shown: Json, progress: Progress) -> None:
        message = self._message_of(self._reply.read(progress))
        if progress.finish_reason == "stop" and self._num_calls_shown:
            shown["finish_reason"] = "tool_calls"
        if self.is_first_chunk:
            message["role"] = "assistant"
            if self._body.echo and (begun := _begun_answer(self._body.messages[-1])):
                message["content"] = begun + (message["content"] or "")
        if self._body.stream:
            shown["delta"] = message
        else:
            shown["message"] = {"refusal": None, "reasoning": None, "reasoning_content": None} | message

    def _message_of(self, events: list[Event]) -> Json:
        message: Json = {"content": None if events else ""}
        for event in events:
            if event.kind == "content":
                message["content"] = (message["content"] or "") + event.text
            elif event.kind == "reasoning":
                message["reasoning"] = message.get("reasoning", "") + event.text  # vLLM's name
                message["reasoning_content"] = message["reasoning"]  # DeepSeek's
            else:
                self._add_to_calls(message.setdefault("tool_calls", []), event)
        return message

    def _add_to_calls(self, calls: list[Json], event: Event) -> None:
        if event.kind == "call":
            calls.append({"id": event.call_id, "type": "function", "function": {"name": event.text, "arguments": ""}})
            self._num_calls_shown += 1
        elif calls:
            calls[-1]["function"]["arguments"] += event.text
        else:  # The call began in an earlier chunk.
            calls.append({"function": {"arguments": event.text}})
        if self._body.stream:
            calls[-1]["index"] = self._num_calls_shown - 1

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        return {"content": map(self.source.scored_position, entries), "refusal": None}


def _begun_answer(last_message: Json) -> str:
    """What `echo` repeats in a chat."""
    content = last_message.get("content")
    if last_message["role"] != "assistant" or not content:
        return ""
    if isinstance(content, list):
        return "\n".join(str(part["text"]) for part in content if isinstance(part, dict) and "text" in part)
    return str(content)
