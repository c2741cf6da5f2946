"""A request's response, whole or as a stream's chunks, in pieces of JSON that are made as they are sent."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from headrace.server.apis import CHAT_PATH, error_events
from headrace.server.errors import ApiError
from headrace.server.formatters import ChoiceFormatter
from headrace.server.generation import Generation, Progress
from headrace.server.protocol import ChatBody, ChoicesBody
from headrace.server.sending import DONE, Json, encode, encode_in_pieces, event


class Responder(ABC):
    """Shows a generation in one API's shapes."""

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def whole(self) -> Iterator[bytes]:
        """The response, once the generation has finished."""

    @abstractmethod
    def chunks(self, progress: Iterable[Progress]) -> Iterator[bytes]:
        """A stream's events for these steps."""

    @abstractmethod
    def ending(self) -> Iterator[bytes]:
        """What follows a stream's last step."""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """What ends a stream that has failed."""


class ChoicesResponder(Responder):
    """Puts a request's choices between the fields that they share: its id, the model and the usage."""

    def __init__(
        self,
        generation: Generation,
        formatters: Sequence[ChoiceFormatter],
        body: ChoicesBody,
        *,
        model_name: str,
        kv_transfer_params: Json | None,
    ) -> None:
        super().__init__(generation)
        self._formatters = formatters
        self._stream_options = body.stream_options
        self._one_for_each_prompt = formatters[:: body.n]
        first = formatters[0]
        self._head: Json = {
            "id": f"{first.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": first.chunk_object if body.stream else first.whole_object,
            "created": int(time.time()),
            "model": model_name,
        }
        if not body.stream:
            self._head |= {"service_tier": None, "system_fingerprint": None}
        if kv_transfer_params or not body.stream:
            self._head["kv_transfer_params"] = kv_transfer_params
        self._opening = encode(self._head)[:-1] + b',"choices":['
        self._chunk_closing = b'],"usage":null}' if body.stream_options.include_usage else b"]}"
        # A chat has one prompt, so its ids and logprobs go beside the choices, once.
        self._chat_body = body if isinstance(body, ChatBody) else None

    def whole(self) -> Iterator[bytes]:
        yield self._opening
        for index, formatter in enumerate(self._formatters):
            if index:
                yield b","
            yield from encode_in_pieces(formatter.format(Progress.whole(index, formatter.choice)))
        yield from _closing(self._take_chat_prompt_fields() | {"usage": self._total_usage()})

    def chunks(self, progress: Iterable[Progress]) -> Iterator[bytes]:
        """One event for each step of each choice."""
        with_usage = self._stream_options.continuous_usage_stats
        for step in progress:
            formatter = self._formatters[step.index]
            if not formatter.is_first_chunk and not with_usage:  # Nearly every token comes this way.
                yield b"data: %b%b%b\n\n" % (self._opening, encode(formatter.format(step)), self._chunk_closing)
                continue
            yield b"data: " + self._opening
            yield from encode_in_pieces(formatter.format(step))
            fields = self._take_chat_prompt_fields()
            if with_usage:
                fields["usage"] = _usage([formatter], [formatter])
            elif self._stream_options.include_usage:
                fields["usage"] = None
            yield from _closing(fields)
            yield b"\n\n"

    def ending(self) -> Iterator[bytes]:
        if self._stream_options.include_usage:
            yield event(self._head | {"choices": [], "usage": self._total_usage()})
        yield DONE

    def failure(self, error: ApiError) -> bytes:
        return error_events(CHAT_PATH, error)

    def _take_chat_prompt_fields(self) -> Json:
        if self._chat_body is None:
            return {}
        fields = self._formatters[0].source.fields(self._chat_body)
        self._chat_body = None
        return fields

    def _total_usage(self) -> Json:
        details = {"reasoning_tokens": sum(each.count_reasoning_tokens() for each in self._formatters)}
        return _usage(self._one_for_each_prompt, self._formatters) | {"completion_tokens_details": details}


def _closing(fields: Json) -> Iterator[bytes]:
    """End the list of choices, and then the response, with these fields between."""
    yield b"]"
    for name, value in fields.items():
        yield b",%b:" % encode(name)
        yield from encode_in_pieces(value)
    yield b"}"


def _usage(prompts: Sequence[ChoiceFormatter], outputs: Sequence[ChoiceFormatter]) -> Json:
    prompt_tokens = sum(len(each.source.prompt.token_ids) for each in prompts)
    cached_tokens = sum(each.choice.num_cached_tokens for each in prompts)
    completion_tokens = sum(each.num_tokens_shown for each in outputs)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
