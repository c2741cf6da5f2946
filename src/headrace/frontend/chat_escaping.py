"""Chooses the fields of a conversation in which markers must stay text. `markers.py` says how they do."""

from collections.abc import Callable
from typing import Any, NamedTuple

from headrace.frontend.template_traits import Message

Escape = Callable[[str], str]

_TRUSTED_ROLES = ("system", "developer")


class Escapes(NamedTuple):
    """What keeps the markers in a field as text."""

    text: Escape
    reply: Escape  # for an assistant's content, whose tags for reasoning and calls stay tokens


def escaped_message(message: Message, escapes: Escapes) -> Message:
    if message["role"] in _TRUSTED_ROLES:
        return message
    if message["role"] != "assistant":
        return map_strings(message, escapes.text)
    # The model may have quoted a user's markers, in ordinary tokens.
    others = map_strings(message | {"content": ""}, escapes.text)
    return others | {"content": escapes.reply(message["content"])}


def escaped_tools(schemas: list[Any] | None, escape: Escape) -> list[Any] | None:
    """Descriptions often come from strangers. Tools have very many strings, so those are first searched as one."""
    strings: list[str] = []
    map_strings(schemas, strings.append)
    joined = "\n".join(strings)
    if escape(joined) == joined:
        return schemas
    return map_strings(schemas, escape)


def map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy in which every string is changed, at any depth, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value
