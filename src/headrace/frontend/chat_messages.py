"""Checks one chat message, in any shape that clients send, and puts it in the shape that templates expect."""

import difflib
import json
import re
from typing import Any

import msgspec

from headrace.errors import UserError
from headrace.frontend import harmony
from headrace.frontend.reply import ReplyParser
from headrace.frontend.template_traits import Message, TemplateTraits
from headrace.frontend.tool_formats import HARMONY
from headrace.frontend.tools import Tools

_ROLES = ("system", "user", "assistant", "tool")
_OTHER_NAMES = {"developer": "system", "function": "tool", "human": "user", "ai": "assistant", "model": "assistant"}
_ROLE_NAME = re.compile(r"\w[\w -]{0,63}")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TEXT_FIELD_OF_PART = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}


def standard_message(message: Message, traits: TemplateTraits) -> Message:
    """A copy whose content is a string, and whose role the template knows."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise UserError("must be an object with a role")
    # Templates ask whether a key is there, and clients send back the nulls of an earlier response.
    plain = {key: value for key, value in message.items() if value not in (None, [])}
    plain = plain_data(plain, "has a field that")
    role = _known_role(message["role"], traits)
    if "content" not in message and role != "assistant":
        raise UserError("needs content: a string or a list of text parts")
    _join_parts(plain)
    if role == "assistant" and traits.is_harmony and harmony.is_raw_reply(plain["content"]):
        plain = _fields_of_raw_reply(plain.pop("content")) | plain
    if not plain["content"] and isinstance(plain.get("refusal"), str):
        plain["content"] = plain["refusal"]
    if role is None:
        plain["content"] = f"{message['role']}: {plain['content']}"
    plain["role"] = role or "user"
    if reasoning := [plain[field] for field in _REASONING_FIELDS if isinstance(plain.get(field), str)]:
        plain["reasoning_content"] = reasoning[0]
        plain.setdefault("thinking", reasoning[0])
    if "function_call" in plain:
        plain.setdefault("tool_calls", [{"function": plain.pop("function_call")}])
    if "tool_calls" in plain:
        plain["tool_calls"] = _standard_calls(plain["tool_calls"], as_text=traits.needs_arguments_as_text)
    return plain


def plain_data(value: Any, subject: str) -> Any:
    """A copy in JSON's types. A template is a stranger's code, and could call the methods of anything else."""
    try:
        return msgspec.to_builtins(value, enc_hook=lambda model: model.model_dump())
    except (AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{subject} is not plain data: {error}") from None


def _known_role(role: str, traits: TemplateTraits) -> str | None:
    """The role to show, or None for one that the template would skip, and its message with it."""
    if role in _ROLES:
        return role
    is_name = _ROLE_NAME.fullmatch(role)
    if is_name and role != "function" and traits.mentions(role) and traits.shows_role(role):
        return role
    if role in _OTHER_NAMES:
        return _OTHER_NAMES[role]
    if not is_name or difflib.get_close_matches(role.lower(), _ROLES, cutoff=0.85):
        raise UserError(f"has the role {role[:80]!r}; this model knows {', '.join(_ROLES)}")
    return role if traits.shows_role(role) else None


def _join_parts(message: Message) -> None:
    """Make the content a string. Parts that hold reasoning go to the field for that."""
    content = message.setdefault("content", "")
    if isinstance(content, str):
        return
    if not isinstance(content, list | tuple):
        raise UserError("needs content: a string or a list of text parts")
    texts = []
    for part in content:
        match part:
            case str(text):
                texts.append(text)
            case {"type": "thinking", "thinking": str(thinking)}:
                message.setdefault("reasoning", thinking)
            case {"type": str(kind)} if isinstance(part.get(_TEXT_FIELD_OF_PART.get(kind)), str):
                texts.append(part[_TEXT_FIELD_OF_PART[kind]])
            case _:
                other = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise UserError(f"has a {other!r} part without text; only text is supported")
    message["content"] = "\n".join(texts)


def _fields_of_raw_reply(text: str) -> Message:
    """Takes apart a Harmony reply that has been sent back as `LLM.chat` returned it."""
    fields: Message = {"reasoning": "", "content": "", "ends_in_reasoning": harmony.ends_in_reasoning(text)}
    parser = ReplyParser(harmony.AT_HEADER, Tools([], HARMONY))
    for event in parser.push(harmony.with_marks(text), "stop"):
        if event.kind == "call":
            fields.setdefault("tool_calls", []).append({"function": {"name": event.text}})
        elif event.kind == "arguments":
            fields["tool_calls"][-1]["function"]["arguments"] = event.text
        else:
            fields[event.kind] += event.text
    return fields


def _standard_calls(calls: Any, as_text: bool) -> list[Message]:
    standard = []
    for call in calls if isinstance(calls, list | tuple) else [{}]:
        match call:
            case {"function": {"name": str()} as function}:
                arguments = _arguments(function.get("arguments"), as_text)
                standard.append(call | {"type": "function", "function": function | {"arguments": arguments}})
            case _:
                raise UserError("needs tool_calls that each have a function with a name and JSON arguments")
    return standard


def _arguments(given: Any, as_text: bool) -> dict[str, Any] | str:
    """Arguments that a model broke, or that were cut short, are shown as none, so that the conversation can go on."""
    parsed = given
    if isinstance(given, str):
        try:
            parsed = json.loads(given, strict=False)
        except (ValueError, RecursionError):
            parsed = None
    if not isinstance(parsed, dict):
        return "{}" if as_text else {}
    if not as_text:
        return parsed
    return given if isinstance(given, str) else json.dumps(parsed, ensure_ascii=False)
