"""Chat messages to prompt text, by the model's template. transformers runs it in Jinja's sandbox."""

import inspect
from typing import Any

Message = dict[str, Any]


def render_chat(
    tokenizer: Any,
    messages: list[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: list[dict[str, Any]] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
) -> str:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list with at least one message")
    if not (chat_template or tokenizer.chat_template):
        raise ValueError("this model has no chat template; supply one, or send a plain prompt")
    extra = chat_template_kwargs or {}
    if extra and (
        reserved := extra.keys() & {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
    ):
        raise ValueError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
    conversation = [_with_plain_content(index, message) for index, message in enumerate(messages)]
    # transformers keeps the byte order mark of a template saved on Windows.
    template = tokenizer.get_chat_template(chat_template, tools).removeprefix("\ufeff")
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
        raise ValueError(f"the chat template failed: {error}") from error


def _with_plain_content(index: int, message: Message) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f"messages[{index}] must be an object with a role")
    content = message.get("content")
    if content is None and message["role"] == "assistant":  # as beside tool calls
        content = ""
    if isinstance(content, list):
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise ValueError(f"messages[{index}] has a {kind!r} part without text; only text is supported")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"messages[{index}] needs content: a string or a list of text parts")
    return {**message, "content": content}
