"""A chat's reply as Anthropic's message, whole or as a stream's events."""

import threading
import uuid
from collections.abc import Iterator

import msgspec

from headrace.frontend.reply import Event
from headrace.server.apis import MESSAGES_PATH, error_events
from headrace.server.blocks import Block, BlockResponder
from headrace.server.chat import Chat, open_chat
from headrace.server.errors import ApiError
from headrace.server.generation import Progress
from headrace.server.messages_api.request import CountTokensBody, MessagesBody
from headrace.server.model import ServedModel
from headrace.server.sending import Json, named_event

# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def prepare_message(model: ServedModel, body: MessagesBody, cancelled: threading.Event) -> "MessageResponder":
    """As at Anthropic, a `max_tokens` that the context has no room for is no error. The reply ends where it is full."""
    chat = body.as_chat()
    chat.max_tokens = max(body.max_tokens, 1)  # The engine computes a prompt only on the way to a token.
    return MessageResponder(open_chat(model, chat, cancelled, output_must_fit=False), body)


def count_tokens(model: ServedModel, body: CountTokensBody) -> Json:
    return {"input_tokens": model.count_tokens(body.as_chat())}


class MessageResponder(BlockResponder):
    def __init__(self, chat: Chat, body: MessagesBody) -> None:
        super().__init__(chat)
        self._max_tokens = body.max_tokens
        self._id = f"msg_{body.request_id or uuid.uuid4().hex}"

    def failure(self, error: ApiError) -> bytes:
        return error_events(MESSAGES_PATH, error)

    def _read(self, step: Progress) -> list[Event]:
        return super()._read(step) if self._max_tokens else []

    def _finished_response(self) -> Json:
        return self._message() | self._how_it_stopped() | {"content": list(map(_content_block, self._blocks))}

    def _stream_start(self) -> Iterator[bytes]:
        yield named_event({"type": "message_start", "message": self._message()})

    def _block_start(self, block: Block) -> Iterator[bytes]:
        yield named_event({"type": "content_block_start", "index": block.index, "content_block": _content_block(block)})

    def _block_delta(self, block: Block, text: str) -> bytes:
        kind, field = _DELTAS[block.kind]
        return _delta_event(block, {"type": kind, field: text})

    def _block_end(self, block: Block) -> Iterator[bytes]:
        if block.kind == "reasoning":
            yield _delta_event(block, {"type": "signature_delta", "signature": block.unique})
        yield named_event({"type": "content_block_stop", "index": block.index})

    def _stream_end(self) -> Iterator[bytes]:
        yield named_event({"type": "message_delta", "delta": self._how_it_stopped(), "usage": self._usage()})
        yield named_event({"type": "message_stop"})

    def _message(self) -> Json:
        message: Json = {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._chat.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        if self._chat.kv_transfer_params:
            message["kv_transfer_params"] = self._chat.kv_transfer_params
        return message

    def _how_it_stopped(self) -> Json:
        choice = self._choice
        sequence = None
        if choice.finish_reason == "length" and self._num_tokens < self._max_tokens:
            reason = "model_context_window_exceeded"
        elif choice.finish_reason == "length" or not self._max_tokens:
            reason = "max_tokens"
        elif any(block.is_unfinished_call for block in self._blocks):
            reason = "schema_enforcement_failed"  # This tells the client not to run the calls.
        elif self._reply.num_calls:
            reason = "tool_use"
        elif isinstance(choice.stop_reason, str):
            reason = "stop_sequence"
            sequence = choice.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Anthropic's input tokens are those that did not come from the cache."""
        num_cached = self._choice.num_cached_tokens
        return {
            "input_tokens": len(self._chat.source.prompt.token_ids) - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_tokens,
            "output_tokens_details": {"thinking_tokens": self._reply.count_reasoning_tokens()},
        }


def _delta_event(block: Block, delta: Json) -> bytes:
    return named_event({"type": "content_block_delta", "index": block.index, "delta": delta})


def _content_block(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        # Clients send back only thinking that has a signature. Nothing checks it here.
        return {"type": "thinking", "thinking": block.text, "signature": block.unique if block.pieces else ""}
    arguments = "{}" if block.is_unfinished_call else block.text  # The input must be an object.
    return {"type": "tool_use", "id": f"toolu_{block.unique}", "name": block.name, "input": msgspec.Raw(arguments)}
