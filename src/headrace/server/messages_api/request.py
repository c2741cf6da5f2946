"""The body for /v1/messages, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from headrace.errors import UserError
from headrace.server.fields import Fields
from headrace.server.history import History, function_tool, kind_of
from headrace.server.protocol import ChatBody, FunctionName, GenerationBody, JsonSchema, ResponseFormat, ToolChoice
from headrace.server.sending import Json

# Claude Code begins its system prompt with such a block. It differs in each request, so no prefix would ever be cached.
_BILLING_BLOCK = "x-anthropic-billing-header"


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Literal["none", "auto", "required"] | ToolChoice:
        if self.type == "any":
            return "required"
        if self.type != "tool":
            return self.type
        if self.name is None:
            raise UserError('tool_choice of the type "tool" needs a name')
        return ToolChoice(function=FunctionName(self.name))


class CountTokensBody(GenerationBody, kw_only=True):
    hints: ClassVar[frozenset[str]] = frozenset({"speed", "max_tokens"})

    messages: list[Message]
    system: str | list[Json] = ""
    stop_sequences: list[str] = []
    tools: list[Json] = []
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None  # where the format went in the API's beta
    chat_template_kwargs: Json = {}

    def as_chat(self) -> ChatBody:
        history = self._history()
        chat = ChatBody(
            **self.shared_fields(),
            messages=history.messages,
            continue_final_message=history.ends_in_assistant_text,
            tools=[_tool(index, tool) for index, tool in enumerate(self.tools)],
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._reasoning_effort(),
            include_reasoning=not (self.thinking and self.thinking.display == "omitted"),
            chat_template_kwargs=self.chat_template_kwargs,
        )
        chat.stop = self.stop_strings + self.stop_sequences
        if wanted := self.output_config.format or self.output_format:
            chat.response_format = ResponseFormat(type="json_schema", json_schema=JsonSchema(schema=wanted.schema))
        return chat

    def _reasoning_effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or "high"  # Anthropic's default

    def _history(self) -> History:
        if not self.messages:
            raise UserError("messages: at least one message is required")
        history = History()
        where = "system"
        try:
            for text in map(_text_of_block, _blocks(self.system)):
                if text and not text.startswith(_BILLING_BLOCK):
                    history.add_text("system", text)
            for index, message in enumerate(self.messages):
                where = f"messages[{index}]"
                for block in _blocks(message.content):
                    _add_block(history, message.role, block)
        except UserError as error:
            raise UserError(f"{where} {error}") from None
        return history


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]  # With 0, the prompt is only put in the cache.


def _add_block(history: History, role: str, block: Json) -> None:
    match role, block:
        case "assistant", {"type": "thinking", "thinking": str(text)}:
            history.add_reasoning(text)
        case "assistant", {"type": "redacted_thinking"}:
            pass  # Only Anthropic can read it.
        case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
            history.add_call(call_id, name, arguments)
        case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
            text = _text_of(block.get("content") or "")
            if block.get("is_error"):  # A chat has no field for it.
                text = f"Error: {text}"
            history.add_result(call_id, text)
        case _, {"type": "thinking" | "tool_use" | "tool_result" as kind}:
            raise UserError(f"has a {kind} block that lacks a field, or does not belong to the role {role}")
        case _:
            history.add_text(role, _text_of_block(block))


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}]


def _text_of(content: Any) -> str:
    return "\n".join(map(_text_of_block, _blocks(content)))


def _text_of_block(block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)} | {"type": "tool_reference", "tool_name": str(text)}:
            return text
        case {
            "type": "document",
            "source": {"type": "text", "data": content} | {"type": "content", "content": content},
        }:
            return _with_headings(content, block.get("title"), block.get("context"))
        case {"type": "search_result", "content": content}:
            return _with_headings(content, block.get("title"), block.get("source"))
    raise UserError(f"has a {kind_of(block)} block without text; only text is supported")


def _with_headings(content: Any, *headings: Any) -> str:
    return "\n".join(_text_of(part) for part in (*headings, content) if part)


def _tool(index: int, tool: Json) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise UserError(f"tools[{index}] is Anthropic's own {kind_of(tool)} tool; define one with an input_schema")
    return function_tool(tool, schema_field="input_schema")
