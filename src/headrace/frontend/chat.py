"""Chat messages to prompt text, by the model's template. transformers runs it in Jinja's sandbox."""

import inspect
import json
import re
from collections.abc import Callable
from typing import Any

from headrace.errors import UserError

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_RENDERERS_NAMES = {"messages", "conversations", "raise_exception", "strftime_now"}
_JOINS_ARGUMENTS = re.compile(r"""arguments(['"]\])?\s*\+""")  # Such a template needs them as text.


def render_chat(
    tokenizer: Any,
    messages: list[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: list[dict[str, Any]] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    escape: Callable[[str], str] = str,
) -> str:
    """`escape` is applied to what users and tools have written."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages must be a list with at least one message")
    if not (chat_template or tokenizer.chat_template):
        raise UserError("this model has no chat template; supply one, or send a plain prompt")
    extra = chat_template_kwargs or {}
    if extra:
        own = *inspect.signature(tokenizer.apply_chat_template).parameters, *tokenizer.special_tokens_map
        if reserved := extra.keys() & _RENDERERS_NAMES.union(own):
            raise UserError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
    # transformers keeps the byte order mark of a template saved on Windows.
    template = tokenizer.get_chat_template(chat_template, tools).removeprefix("\ufeff")
    conversation = []
    for index, message in enumerate(messages):
        try:
            conversation.append(_for_template(message, template, escape))
        except ValueError as error:
            raise UserError(f"messages[{index}] {error}") from None
    try:
        return tokenizer.apply_chat_template(
            conversation,
            tools=tools,
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tokenize=False,
            **extra,
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise UserError(f"the chat template failed: {error}") from error


def _for_template(message: Message, template: str, escape: Callable[[str], str]) -> Message:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise UserError("must be an object with a role")
    # Most templates skip a role that they do not know, and its message with it.
    if role not in _ROLES and f'"{role}"' not in template and f"'{role}'" not in template:
        if role != "developer":
            raise UserError(f"has the role {role!r}; this model knows {', '.join(_ROLES)}")
        role = "system"
    content = _plain_text("" if role == "assistant" and message.get("content") is None else message.get("content"))
    # Templates ask whether a key is there, and clients send back the nulls of an earlier response.
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    plain |= {"role": role, "content": escape(content) if role in ("user", "tool") else content}
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if "tool_calls" in plain:
        try:
            plain["tool_calls"] = [_with_parsed_arguments(call, template) for call in plain["tool_calls"]]
        except (TypeError, KeyError, AttributeError, ValueError, RecursionError) as error:
            raise UserError(f"needs tool_calls that each have a function with JSON arguments: {error!r}") from None
    return plain


def _plain_text(content: Any) -> str:
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise UserError(f"has a {kind!r} part without text; only text is supported")
        return "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError("needs content: a string or a list of text parts")
    return content


def _with_parsed_arguments(call: Message, template: str) -> Message:
    arguments = call["function"].get("arguments") or "{}"
    if isinstance(arguments, str) and not _JOINS_ARGUMENTS.search(template):
        arguments = json.loads(arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}
