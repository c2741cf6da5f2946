"""Outputs in OpenAI's shapes. A whole response is built as one large chunk would be, so the two cannot differ."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import msgspec

from headrace.frontend.choice import Choice
from headrace.frontend.input_processor import Prompt
from headrace.frontend.outputs import by_token
from headrace.frontend.reply import Delta, ReplyParser
from headrace.messages import TokenLogprobs
from headrace.server.generation import Generation, Progress
from headrace.server.protocol import ChatBody, CompletionBody, GenerationBody

Json = dict[str, Any]
encode = msgspec.json.Encoder().encode
DONE = b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % encode(data)


class View(ABC):
    """How much of one choice has been shown."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # what a whole response is called, and what a chunk is

    def __init__(self, choice: Choice, prompt: Prompt, body: Any, spell: Callable[[int], bytes]) -> None:
        self.choice, self.prompt, self._body, self._spell = choice, prompt, body, spell
        self.tokens_shown, self._is_first = 0, True

    def show(self, index: int, text: str, tokens: int, finish_reason: str | None) -> Json:
        choice, body = self.choice, self._body
        shown: Json = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        self._add_text(shown, text)
        if choice.request.logprobs is not None:
            shown["logprobs"] = self._logprobs(choice.logprobs[self.tokens_shown : tokens])
        if finish_reason:
            shown["stop_reason"] = choice.stop_reason
        if body.return_token_ids:
            shown["token_ids"] = choice.token_ids[self.tokens_shown : tokens]
        if self._is_first:
            if body.return_token_ids:
                shown["prompt_token_ids"] = self.prompt.token_ids
            if body.prompt_logprobs is not None:
                shown["prompt_logprobs"] = [None, *(by_token(entry, self._name) for entry in choice.prompt_logprobs)]
        self.tokens_shown, self._is_first = tokens, False
        return shown

    def _name(self, token: int) -> str:
        return self._spell(token).decode(errors="backslashreplace")

    @abstractmethod
    def _add_text(self, shown: Json, text: str) -> None: ...

    @abstractmethod
    def _logprobs(self, entries: list[TokenLogprobs]) -> Json: ...


class CompletionView(View):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")
    _body: CompletionBody
    _offset = 0

    def _add_text(self, shown: Json, text: str) -> None:
        shown["text"] = f"{self.prompt.text}{text}" if self._is_first and self._body.echo else text

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        echoes = self._is_first and self._body.echo
        entries = self.choice.prompt_logprobs + entries if echoes else entries
        # Nothing predicts a prompt's first token.
        first, unscored = (self.prompt.token_ids[:1], [None]) if echoes else ([], [])
        tokens, offsets = [*first, *(entry.token for entry in entries)], []
        if first and not str(self.prompt.text).encode().startswith(self._spell(first[0])):
            self._offset = -len(self._name(first[0]))  # BOS is not in the text.
        for token in tokens:
            offsets.append(max(self._offset, 0))
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._spell(token))  # bytes that begin a character
        tops = [dict(self._ranked(entry)) for entry in entries]
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [*unscored, *(entry.logprob for entry in entries)],
            "top_logprobs": [*unscored, *tops],
            "text_offset": offsets,
        }

    def _ranked(self, entry: TokenLogprobs) -> list[tuple[str, float]]:
        pairs = [*zip(entry.top_tokens, entry.top_logprobs), (entry.token, entry.logprob)]
        return [(self._name(token), logprob) for token, logprob in pairs]


class ChatView(View):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    parser: ReplyParser | None = None
    _body: ChatBody
    _calls = 0

    def _add_text(self, shown: Json, text: str) -> None:
        message: Json = {"content": text}
        if self.parser:
            message = self._parsed(self.parser.push(text, shown["finish_reason"]))
            if self._calls and shown["finish_reason"] == "stop":
                shown["finish_reason"] = "tool_calls"
        if self._is_first:
            message["role"] = "assistant"
        shown["delta" if self._body.stream else "message"] = message

    def _parsed(self, delta: Delta) -> Json:
        body = self._body
        message: Json = {"content": delta.content or (None if delta.calls or delta.reasoning else "")}
        if delta.reasoning and body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = delta.reasoning  # vLLM's name, and DeepSeek's
        for call in delta.calls if body.parallel_tool_calls else delta.calls[: 1 - self._calls]:
            shown = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()}
            message.setdefault("tool_calls", []).append(shown | {"index": self._calls} if body.stream else shown)
            self._calls += 1
        return message

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        content = []
        for entry in entries:
            tops = list(map(self._scored, entry.top_tokens, entry.top_logprobs))
            content.append(self._scored(entry.token, entry.logprob) | {"top_logprobs": tops})
        return {"content": content}

    def _scored(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._spell(token))}


class Responder:
    def __init__(
        self, generation: Generation, views: Sequence[View], body: GenerationBody, model: str, held: Json | None
    ) -> None:
        self.generation, self.streamed, self._views = generation, body.stream, views
        self._options, self._prompts = body.stream_options, views[:: body.n]
        request = views[0].choice.request
        self.scores_prompt = request.prompt_logprobs is not None
        self.has_logprobs = self.scores_prompt or request.logprobs is not None
        self._is_chat = isinstance(body, ChatBody)
        self._head: Json = {
            "id": f"{views[0].id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": views[0].objects[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        if held:
            self._head["kv_transfer_params"] = held
        self._chunk_start = b'data: %b,"choices":[' % encode(self._head)[:-1]

    def whole(self) -> bytes:
        choices = [
            view.show(index, view.choice.text, len(view.choice.token_ids), view.choice.finish_reason)
            for index, view in enumerate(self._views)
        ]
        return encode(self._response(choices) | {"usage": self._usage(self._prompts, self._views)})

    def chunks(self, progress: list[Progress]) -> bytes:
        chunks = []
        for step in progress:
            view = self._views[step[0]]
            shown = view.show(*step)
            if self._options.continuous_usage_stats:
                chunks.append(event(self._response([shown]) | {"usage": self._usage([view], [view])}))
            elif "prompt_token_ids" in shown or "prompt_logprobs" in shown:
                chunks.append(event(self._response([shown])))
            else:  # Nearly every token comes this way, so the head is encoded only once.
                chunks.append(b"%b%b]}\n\n" % (self._chunk_start, encode(shown)))
        return b"".join(chunks)

    def ending(self) -> bytes:
        usage = self._response([]) | {"usage": self._usage(self._prompts, self._views)}
        return (event(usage) if self._options.include_usage else b"") + DONE

    def _response(self, choices: list[Json]) -> Json:
        response = self._head | {"choices": choices}
        # A chat has one prompt, so vLLM gives these once, beside the choices.
        for shown in choices if self._is_chat else ():
            response |= {key: shown.pop(key) for key in ("prompt_token_ids", "prompt_logprobs") if key in shown}
        return response

    @staticmethod
    def _usage(prompts: Sequence[View], outputs: Sequence[View]) -> Json:
        prompt_tokens = sum(len(view.prompt.token_ids) for view in prompts)
        completion_tokens = sum(view.tokens_shown for view in outputs)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(view.choice.num_cached_tokens for view in prompts)},
        }
