"""The body for /v1/responses, and the chat that it stands for."""

from typing import Any, Literal

import msgspec

from headrace.errors import UserError
from headrace.server.fields import Fields
from headrace.server.history import History, kind_of
from headrace.server.protocol import (
    AllowedTools,
    ChatBody,
    FunctionName,
    GenerationBody,
    JsonSchema,
    ResponseFormat,
    ToolChoice,
    TopCount,
)
from headrace.server.responses_api.tools import FlatTools, flat_name
from headrace.server.sending import Json

_LOGPROBS = "message.output_text.logprobs"
_UNFINISHED = ("in_progress", "incomplete")


class Reasoning(Fields):
    effort: str | None = None


class TextFormat(Fields, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None  # It always is.

    def for_chat(self) -> ResponseFormat:
        if self.type != "json_schema":
            return ResponseFormat(type=self.type)
        if self.schema is None:
            raise UserError('text.format of the type "json_schema" needs a schema')
        return ResponseFormat(type=self.type, json_schema=JsonSchema(schema=self.schema))


class Text(Fields):
    format: TextFormat = msgspec.field(default_factory=lambda: TextFormat(type="text"))


class ResponsesToolChoice(Fields, omit_defaults=True):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Json] | None = None

    def for_chat(self) -> ToolChoice:
        if self.type == "allowed_tools":
            tools = [{"function": {"name": _name_in(tool)}} for tool in self.tools or []]
            return ToolChoice(type=self.type, allowed_tools=AllowedTools(mode=self.mode or "auto", tools=tools))
        if self.name is None:
            raise UserError(f'tool_choice of the type "{self.type}" needs a name')
        return ToolChoice(function=FunctionName(flat_name(self.name, self.namespace)))


class ResponsesBody(GenerationBody, kw_only=True):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = msgspec.field(default_factory=Reasoning)
    include_reasoning: bool = True
    text: Text = msgspec.field(default_factory=Text)
    include: list[str] = []  # All but the logprobs are parts of items that are never made here.
    top_logprobs: TopCount = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json = {}
    chat_template_kwargs: Json = {}

    def as_chat(self) -> ChatBody:
        history = self._history()
        tool_choice = self.tool_choice
        return ChatBody(
            **self.shared_fields(),
            messages=history.messages,
            continue_final_message=history.ends_in_assistant_text and self._last_item_is_unfinished,
            max_tokens=self.max_output_tokens,
            tools=FlatTools(self.tools).functions,
            tool_choice=tool_choice if isinstance(tool_choice, str) else tool_choice.for_chat(),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            include_reasoning=self.include_reasoning,
            response_format=self.text.format.for_chat(),
            logprobs=_LOGPROBS in self.include or self.top_logprobs > 0,
            top_logprobs=self.top_logprobs,
            chat_template_kwargs=self.chat_template_kwargs,
        )

    @property
    def _last_item_is_unfinished(self) -> bool:
        return isinstance(self.input, list) and self.input[-1].get("status") in _UNFINISHED

    def _history(self) -> History:
        if self.input == []:
            raise UserError("input must be text, or a list with at least one item")
        history = History()
        if self.instructions:
            history.add_text("system", self.instructions)
        if isinstance(self.input, str):
            history.add_text("user", self.input)
            return history
        for index, item in enumerate(self.input):
            try:
                _add_item(history, item)
            except UserError as error:
                raise UserError(f"input[{index}] {error}") from None
        return history


def _add_item(history: History, item: Json) -> None:
    kind = item.get("type") or "message"
    match kind, item:
        case "message", {"role": str(role), "content": content}:
            if role == "user":
                history.begin_turn(role)
            history.add_text("system" if role == "developer" else role, _text_of(content or ""))
        case "reasoning", _:
            history.add_reasoning(_text_of(item.get("content") or item.get("summary") or ""))
        case "function_call", {"call_id": str(call_id), "name": str()}:
            history.add_call(call_id, _name_in(item), item.get("arguments"))
        case "custom_tool_call", {"call_id": str(call_id), "name": str()}:
            history.add_call(call_id, _name_in(item), {"input": item.get("input")})
        case "function_call_output" | "custom_tool_call_output", {"call_id": str(call_id), "output": output}:
            history.add_result(call_id, _text_of(output or ""))
        case "item_reference" | "message", {"id": str()}:
            raise UserError("refers to an earlier item; nothing is stored, so send the item itself")
        case "message", _:
            raise UserError("needs a role and content")
        case "function_call" | "function_call_output" | "custom_tool_call" | "custom_tool_call_output", _:
            raise UserError("needs a call_id, and a call's name or its output")
        case _:
            raise UserError(f"has the type {kind!r}; only messages, reasoning and tool calls are supported")


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UserError("needs a string or a list of text parts")
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Any) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
    raise UserError(f"has a {kind_of(part)} part without text; only text is supported")


def _name_in(reference: Json) -> str:
    return flat_name(reference.get("name"), reference.get("namespace"))
