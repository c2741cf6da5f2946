"""Learns what a chat template shows and needs by running it on small, fixed conversations."""

import re
from functools import cached_property, lru_cache
from typing import Any

from headrace.errors import UserError
from headrace.frontend.chat_template import render_template
from headrace.frontend.reply import ReplyParser
from headrace.frontend.tool_formats import (
    FORMAT_ALIASES,
    FORMATS,
    HARMONY,
    JSON_BLOCK,
    MISTRAL,
    MISTRAL_V11,
    PROMPT_PARSERS,
    ToolFormat,
    format_of,
    kimi_id,
)
from headrace.frontend.tools import Tools
from headrace.messages import THINK_TAGS

Message = dict[str, Any]

_JOINS_ARGUMENTS = re.compile(r"""arguments(['"]\])?\s*\+""")
_FOLLOWS_TOOL_PROMPTS = re.compile(r"<start_of_turn>|\[INST\]")  # Gemma's turns, and Mistral's
_NAME = "probe_tool"
_TEXT = "probe text"
_VALUE = "probe value"
_ID = "probeid00"
_OTHER_ID = "probeid01"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": ["a"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Probes.", "parameters": _PARAMETERS}}]
_SYSTEM = {"role": "system", "content": _TEXT}
_USER = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": "Hi"}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "Done"}


def try_template(template: str, messages: list[Message], **variables: Any) -> str:
    """The prompt, or "" if the template refuses the conversation."""
    defaults = {"bos_token": "<s>", "eos_token": "</s>", "tools": None, "documents": None}
    try:
        return render_template(template, defaults | variables | {"messages": messages, "add_generation_prompt": True})
    except UserError:
        return ""


class TemplateTraits:
    """Each trait is worked out when a request first needs it."""

    def __init__(self, template: str) -> None:
        self.template = template
        self.needs_arguments_as_text = bool(_JOINS_ARGUMENTS.search(template))
        self._is_role_shown: dict[str, bool] = {}

    def mentions(self, word: str) -> bool:
        """Whether the template has this word as a string."""
        return f'"{word}"' in self.template or f"'{word}'" in self.template

    @cached_property
    def is_harmony(self) -> bool:
        return format_of(self.template) == HARMONY

    @cached_property
    def needs_tools_as_text(self) -> bool:
        """Whether it has no syntax for tools, and is for a family that calls them when a prompt says how."""
        if not _FOLLOWS_TOOL_PROMPTS.search(self.template):
            return False
        return format_of(self.template) is None and not self.shows_tools

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format that the template's markup suggests, if a call that the template writes can be read in it."""
        if self.needs_tools_as_text:
            return JSON_BLOCK
        suggested = format_of(self.template)
        prompt = self._run(_USER, self._calling())
        if not suggested or not suggested.opener or _NAME not in prompt:
            return suggested
        events = ReplyParser(None, Tools(_TOOLS, suggested)).push(prompt, "stop")
        return suggested if any(event.kind == "arguments" for event in events) else None

    @cached_property
    def shows_tools(self) -> bool:
        prompts = [self._run(*chat, tools=_TOOLS) for chat in ([_USER], [_SYSTEM, _USER])]
        if not any(prompts):  # It needs some variable that only a request can give.
            return "tools" in self.template
        return any(_NAME in prompt for prompt in prompts)

    def shows_role(self, role: str) -> bool:
        if not self.mentions(role):
            role = "narrator"  # It treats all the roles that it does not name alike.
        if role not in self._is_role_shown:
            message = _RESULT | {"role": role, "content": _TEXT}
            self._is_role_shown[role] = _TEXT in self._run(_USER, _ANSWER, message)
        return self._is_role_shown[role]

    @cached_property
    def refuses_system_message(self) -> bool:
        return bool(self._run(_USER)) and not self._run(_SYSTEM, _USER)

    @cached_property
    def loses_lone_system_message(self) -> bool:
        prompt = self._run(_SYSTEM)
        return bool(prompt) and _TEXT not in prompt

    @cached_property
    def needs_alternating_roles(self) -> bool:
        return bool(self._run(_USER, _ANSWER, _USER)) and not self._run(_USER, _USER)

    @cached_property
    def needs_answer_after_results(self) -> bool:
        turn = (_USER, self._calling(), _RESULT)
        return bool(self._run(*turn)) and not self._run(*turn, _USER)

    @cached_property
    def gives_answers_empty_reasoning(self) -> bool:
        """Whether even an old answer follows an empty block, which the model then knows as the way not to reason."""
        return f"{THINK_TAGS.start}{THINK_TAGS.end}{_ANSWER['content']}" in self._run(_USER, _ANSWER, _USER)

    @cached_property
    def needs_tool_descriptions(self) -> bool:
        undescribed = [{"type": "function", "function": {"name": _NAME, "parameters": _PARAMETERS}}]
        return bool(self._run(_USER, tools=_TOOLS)) and not self._run(_USER, tools=undescribed)

    @cached_property
    def shows_later_system_messages(self) -> bool:
        return _TEXT in self._run(_USER, _ANSWER, _SYSTEM, _USER) or not self._run(_USER, _ANSWER, _USER)

    @cached_property
    def loses_system_message_after_a_call(self) -> bool:
        prompt = self._run(_SYSTEM, _USER, self._calling(), _RESULT)
        return bool(prompt) and _TEXT not in prompt and _TEXT in self._run(_SYSTEM, _USER)

    @cached_property
    def hides_calls(self) -> bool:
        """Whether a call beside empty content is left out."""
        prompt = self._run(_USER, self._calling())
        return bool(prompt) and _NAME not in prompt and _VALUE not in prompt

    @cached_property
    def shows_calls_only_without_content(self) -> bool:
        return self.hides_calls and _NAME in self._run(_USER, self._calling() | {"content": None})

    @cached_property
    def shows_id_of_result(self) -> bool:
        return _OTHER_ID in self._run(_USER, self._calling(), _RESULT | {"tool_call_id": _OTHER_ID})

    @cached_property
    def takes_one_call_a_turn(self) -> bool:
        """Whether it refuses a second call, or leaves it out."""
        one = self._run(_USER, self._calling())
        two = self._run(_USER, self._calling(count=2))
        return bool(one) and (not two or (_NAME in one and two == one))

    @cached_property
    def refuses_reasoning_with_preamble(self) -> bool:
        preamble = self._calling() | {"content": _TEXT}
        return bool(self._run(_USER, preamble)) and not self._run(_USER, preamble | {"thinking": _TEXT})

    @cached_property
    def numbers_calls_by_turn(self) -> bool:
        """Whether it writes Kimi's ids itself, and starts again from zero in each turn."""
        turn = (self._calling(), _RESULT)
        return self._run(_USER, *turn, *turn).count(kimi_id(_NAME, 0)) > 1

    def _calling(self, count: int = 1) -> Message:
        arguments = f'{{"a": "{_VALUE}"}}' if self.needs_arguments_as_text else {"a": _VALUE}
        call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call] * count}

    def _run(self, *messages: Message, **variables: Any) -> str:
        return try_template(self.template, list(messages), **variables)


traits_of = lru_cache(16)(TemplateTraits)


def shows_tools(template: str) -> bool:
    """Whether a request's tools reach the prompt, through the template or as text."""
    traits = traits_of(template)
    return traits.shows_tools or traits.needs_tools_as_text


def choose_tool_format(template: str, name: str | None = None) -> ToolFormat | None:
    """The format of this name, or else the template's own, or None if that is unknown."""
    own = traits_of(template).tool_format
    if own in PROMPT_PARSERS.values():
        return own
    if name in PROMPT_PARSERS:
        raise UserError(
            f"the tool call parser {name} does not fit this chat template; leave out --tool-call-parser, "
            "and any --chat-template that was written for it"
        )
    if not name or (name == MISTRAL.name and own == MISTRAL_V11):  # vLLM has one name for both.
        return own
    return FORMAT_ALIASES.get(name) or FORMATS[name]
