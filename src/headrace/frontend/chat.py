"""Checks chat messages, puts them in the form that templates expect, and renders them as a prompt."""

import json
import re
import uuid
from collections.abc import Callable
from typing import Any

import msgspec

from headrace.errors import UserError
from headrace.frontend.chat_template import HELPERS, render_template, select_template
from headrace.tokenizer import Tokenizer

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_TRUSTED_ROLES = ("system", "developer", "assistant")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_JOINS_ARGUMENTS = re.compile(r"""arguments(['"]\])?\s*\+""")  # Such a template needs them as text.
_END_OF_MESSAGE = str(uuid.uuid4().int)
# The renderer's own variables, and options of transformers that would silently do nothing here.
_RESERVED_NAMES = {
    *HELPERS,
    *("messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "conversation", "conversations", "tokenize", "truncation", "padding", "max_length"),
}


def render_chat(
    tokenizer: Tokenizer,
    messages: list[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: list[Any] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    escape: Callable[[str], str] | None = None,
) -> str:
    """The prompt's text. `escape` is applied to all that users and tools have written."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages must be a list with at least one message")
    if continue_final_message and add_generation_prompt:
        raise UserError("continue_final_message and add_generation_prompt cannot both be set")
    template = select_template(tokenizer.chat_template, chat_template, has_tools=tools is not None)
    extra = chat_template_kwargs or {}
    if reserved := extra.keys() & _RESERVED_NAMES.union(tokenizer.special_tokens_map):
        raise UserError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")

    conversation = []
    for index, message in enumerate(messages):
        try:
            message = _for_template(message, template)
        except UserError as error:
            raise UserError(f"messages[{index}] {error}") from None
        if escape and message["role"] not in _TRUSTED_ROLES:
            message = _map_strings(message, escape)
        conversation.append(message)
    if continue_final_message:
        conversation[-1]["content"] += _END_OF_MESSAGE + " "

    variables = {
        **tokenizer.special_tokens_map,
        "documents": None,
        **_plain_data(extra, "chat_template_kwargs"),
        "messages": conversation,
        "tools": tools and [_tool_schema(tool) for tool in tools],
        "add_generation_prompt": add_generation_prompt,
    }
    text = render_template(template, variables)
    return _up_to_end_of_message(text) if continue_final_message else text


def _up_to_end_of_message(text: str) -> str:
    before, found, after = text.rpartition(_END_OF_MESSAGE)
    if not found:
        raise UserError("continue_final_message is set, and the chat template leaves that message out")
    # A template that has trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


def _for_template(message: Message, template: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UserError("must be an object with a role")
    # Templates ask whether a key is there, and clients send back the nulls of an earlier response.
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    plain["role"] = _known_role(message["role"], template)
    if plain["role"] == "assistant" and message.get("content") is None:
        plain["content"] = ""
    else:
        plain["content"] = _plain_text(message.get("content"))
    plain = _plain_data(plain, "has a field that")
    if reasoning := [plain[field] for field in _REASONING_FIELDS if field in plain]:
        plain["reasoning_content"] = reasoning[0]
        plain.setdefault("thinking", reasoning[0])
    if "tool_calls" in plain:
        try:
            plain["tool_calls"] = [_with_parsed_arguments(call, template) for call in plain["tool_calls"]]
        except (TypeError, KeyError, AttributeError, ValueError, RecursionError) as error:
            raise UserError(f"needs tool_calls that each have a function with JSON arguments: {error!r}") from None
    return plain


def _known_role(role: str, template: str) -> str:
    """Most templates skip a role that they do not know, and its message with it."""
    is_in_template = f'"{role}"' in template or f"'{role}'" in template
    if role in _ROLES or (is_in_template and role.isidentifier()):
        return role
    if role == "developer":
        return "system"
    raise UserError(f"has the role {role!r}; this model knows {', '.join(_ROLES)}")


def _plain_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UserError("needs content: a string or a list of text parts")
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise UserError(f"has a {kind!r} part without text; only text is supported")
    return "\n".join(part["text"] for part in content)


def _with_parsed_arguments(call: Message, template: str) -> Message:
    arguments = call["function"].get("arguments") or "{}"
    needs_text = _JOINS_ARGUMENTS.search(template)
    if isinstance(arguments, str) and not needs_text:
        arguments = json.loads(arguments)
    elif not isinstance(arguments, str) and needs_text:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _tool_schema(tool: Any) -> Any:
    if callable(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    return _plain_data(tool, "a tool")


def _plain_data(value: Any, subject: str) -> Any:
    """A copy in JSON's types. A template is a stranger's code, and could call the methods of anything else."""
    try:
        return msgspec.to_builtins(value, enc_hook=lambda model: model.model_dump())
    except (AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{subject} is not plain data: {error}") from None


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every string is changed, at any depth, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
