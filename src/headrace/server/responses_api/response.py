"""A chat's reply as OpenAI's response object, whole or as a stream's events."""

import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from headrace.frontend.reply import Event
from headrace.server.apis import RESPONSES_PATH, error_events
from headrace.server.blocks import Block, BlockResponder
from headrace.server.chat import Chat, open_chat
from headrace.server.errors import ApiError
from headrace.server.generation import Progress
from headrace.server.model import ServedModel
from headrace.server.responses_api.request import ResponsesBody
from headrace.server.responses_api.tools import FlatTools, Origin, custom_input
from headrace.server.responses_api.truncation import fit_to_context
from headrace.server.sending import Json, named_event, named_event_in_pieces

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "content": "response.output_text",
    "call": "response.function_call_arguments",
}


def prepare_response(model: ServedModel, body: ResponsesBody, cancelled: threading.Event) -> "ResponseResponder":
    chat = body.as_chat()
    if body.truncation == "auto":
        fit_to_context(model, chat)
    return ResponseResponder(open_chat(model, chat, cancelled), body)


def count_input_tokens(model: ServedModel, body: ResponsesBody) -> Json:
    return {"object": "response.input_tokens", "input_tokens": model.count_tokens(body.as_chat())}


class ResponseResponder(BlockResponder):
    """Each block is an output item. Tuples stand for lists that may hold logprobs, which are sent in pieces."""

    def __init__(self, chat: Chat, body: ResponsesBody) -> None:
        super().__init__(chat)
        self._body = body
        self._tools = FlatTools(body.tools)
        self._id = f"resp_{body.request_id or uuid.uuid4().hex}"
        self._created_at = int(time.time())
        self._num_events = 0
        self._delta: Json | None = None  # The open block's next event. Making one for each token would be slow.
        self._has_logprobs = self._choice.request.logprobs is not None
        self._scored: dict[int, range] = {}  # the tokens of each content block, by its index
        self._num_scored = 0

    def failure(self, error: ApiError) -> bytes:
        """Some clients watch for the first of these events, and some for the second."""
        first = error_events(RESPONSES_PATH, error, self._next_number())
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        response = self._response("failed") | {"error": {"code": code, "message": str(error)}}
        return first + b"".join(self._event("response.failed", response=response))

    def _read(self, step: Progress) -> list[Event]:
        events = super()._read(step)
        if step.finish_reason == "stop" and not self._reply.has_answered:
            events.append(Event("content", ""))  # Without a message, an agent would take the turn for unfinished.
        return events

    def _finished_response(self) -> Json:
        response = self._response("completed")
        if self._choice.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        response["output"] = tuple(map(self._finished_item, self._blocks))
        response["usage"] = self._usage()
        return response

    def _stream_start(self) -> Iterator[bytes]:
        response = self._response("in_progress")
        yield from self._event("response.created", response=response)
        yield from self._event("response.in_progress", response=response)

    def _block_start(self, block: Block) -> Iterator[bytes]:
        self._delta = {"type": f"{_TEXT_EVENTS[block.kind]}.delta", **_place(block)}
        if block.kind == "content":
            self._delta["logprobs"] = []
        elif self._is_custom_call(block):
            self._delta = None  # Its input is known only once its arguments are whole.
        item = self._item(block, "in_progress", parts=())
        yield from self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield from self._event("response.content_part.added", **_place(block), part=_part(block, logprobs=[]))

    def _block_delta(self, block: Block, text: str) -> bytes:
        delta = self._delta
        if delta is None:
            return b""
        delta["delta"] = text
        delta["sequence_number"] = self._next_number()
        if self._has_logprobs and block.kind == "content":
            delta["logprobs"] = self._logprobs(self._take_tokens(block))
        return named_event(delta)

    def _block_end(self, block: Block) -> Iterator[bytes]:
        done = f"{_TEXT_EVENTS[block.kind]}.done"
        if self._is_custom_call(block):
            text = custom_input(block.text)
            yield from self._event("response.custom_tool_call_input.delta", **_place(block), delta=text)
            yield from self._event("response.custom_tool_call_input.done", **_place(block), input=text)
        elif block.kind == "call":
            name = self._tools.origin_of(block.name).name
            yield from self._event(done, **_place(block), name=name, arguments=block.text)
        else:
            fields: Json = {"text": block.text}
            if block.kind == "content":
                fields["logprobs"] = self._finished_part(block)["logprobs"]
            yield from self._event(done, **_place(block), **fields)
            yield from self._event("response.content_part.done", **_place(block), part=self._finished_part(block))
        yield from self._event("response.output_item.done", output_index=block.index, item=self._finished_item(block))

    def _stream_end(self) -> Iterator[bytes]:
        response = self._finished_response()
        return self._event(f"response.{response['status']}", response=response)

    def _event(self, kind: str, **fields: Any) -> Iterator[bytes]:
        return named_event_in_pieces({"type": kind, "sequence_number": self._next_number(), **fields})

    def _next_number(self) -> int:
        self._num_events += 1
        return self._num_events - 1

    def _is_custom_call(self, block: Block) -> bool:
        return block.kind == "call" and self._tools.origin_of(block.name).is_custom

    def _item(self, block: Block, status: str, parts: tuple[Json, ...]) -> Json:
        item: Json = {"id": _item_id(block), "status": status}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": parts}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": parts}
        return item | _call(block, self._tools.origin_of(block.name))

    def _finished_item(self, block: Block) -> Json:
        status = "incomplete" if block.is_cut_short or block.is_unfinished_call else "completed"
        return self._item(block, status, parts=(self._finished_part(block),))

    def _finished_part(self, block: Block) -> Json:
        if block.kind == "content" and self._has_logprobs and block.index not in self._scored:
            self._take_tokens(block)
        return _part(block, self._logprobs(self._scored.get(block.index, range(0))))

    def _take_tokens(self, block: Block) -> range:
        """Give a content block the tokens that have been read since the reasoning, or since it was last given any."""
        if not self._scored:
            self._num_scored = self._reply.count_tokens_before_content()
        end = self._num_tokens
        if self._choice.token_ids[end - 1] in self._choice.request.stop_token_ids:
            end -= 1
        new = range(self._num_scored, end)
        self._scored[block.index] = range(self._scored.get(block.index, new).start, end)
        self._num_scored = end
        return new

    def _logprobs(self, positions: range) -> Iterator[Json]:
        entries = map(self._choice.logprobs.__getitem__, positions)
        return map(self._chat.source.scored_position, entries)

    def _response(self, status: str) -> Json:
        body = self._body
        params = self._choice.params
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "model": self._chat.model_name,
            "output": (),
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata,
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {"effort": body.reasoning.effort, "summary": None},
            "temperature": params.temperature,
            "text": body.text,
            "tool_choice": body.tool_choice,
            "tools": body.tools,
            "top_logprobs": body.top_logprobs,
            "top_p": params.top_p,
            "truncation": body.truncation,
            "background": False,
            "previous_response_id": None,
            "service_tier": "default",
            "store": False,
        }
        if self._chat.kv_transfer_params:
            response["kv_transfer_params"] = self._chat.kv_transfer_params
        return response

    def _usage(self) -> Json:
        input_tokens = len(self._chat.source.prompt.token_ids)
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": self._choice.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._num_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reply.count_reasoning_tokens()},
            "total_tokens": input_tokens + self._num_tokens,
        }


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.unique}"


def _place(block: Block) -> Json:
    """The fields by which an event names its block."""
    place: Json = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    return place


def _call(block: Block, tool: Origin) -> Json:
    call = {"call_id": f"call_{block.unique}", "name": tool.name}
    if tool.namespace:
        call["namespace"] = tool.namespace
    if tool.is_custom:
        return call | {"type": "custom_tool_call", "input": custom_input(block.text)}
    return call | {"type": "function_call", "arguments": block.text}


def _part(block: Block, logprobs: Iterator[Json] | list[Json]) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
