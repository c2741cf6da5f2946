"""Switches a model's reasoning on or off in its prompt, and says whether a reply begins within reasoning."""

from typing import Any

from headrace.errors import UserError
from headrace.frontend import harmony
from headrace.frontend.chat_messages import plain_data, standard_message
from headrace.frontend.template_traits import Message, TemplateTraits
from headrace.messages import THINK_TAGS, Reasoning, ReasoningTags

THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and GLM's name, and DeepSeek's
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # It has three levels.


def with_default_kwargs(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """`render_chat`'s options with these template variables, except where the options decide for themselves."""
    given = plain_data(options.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    given = {name: value for name, value in given.items() if value is not None or name not in defaults}
    decided: set[str] = set()
    if options.get("reasoning_effort") is not None:
        decided = {"reasoning_effort", *THINKING_SWITCHES}
    kept = {name: value for name, value in defaults.items() if name not in decided}
    return options | {"chat_template_kwargs": kept | given}


def thinking_variables(effort: str | None, extra: dict[str, Any], traits: TemplateTraits) -> dict[str, Any]:
    """The template variables that stand for a `reasoning_effort`. `extra` are those that the request sets."""
    if effort is None:
        return {}
    variables: dict[str, Any] = {"reasoning_effort": effort}
    if traits.is_harmony:
        variables["reasoning_effort"] = _HARMONY_EFFORTS.get(effort, effort)
        if variables["reasoning_effort"] not in ("low", "medium", "high"):
            raise UserError(f"reasoning_effort is {effort[:80]!r}; gpt-oss knows none, low, medium and high")
    # GLM's template knows only "high" and "max", and takes any other word for "max".
    if effort in ("minimal", "low", "medium") and traits.mentions("max") and not traits.mentions("low"):
        variables["reasoning_effort"] = "high"
    if extra.keys().isdisjoint(THINKING_SWITCHES):
        variables |= dict.fromkeys(THINKING_SWITCHES, effort != "none")
    return variables


def with_reasoning_off(
    prompt: str, *, effort: str | None, extra: dict[str, Any], traits: TemplateTraits, tags: ReasoningTags
) -> str:
    """The prompt with an empty block of reasoning, if the request wants none and the template has no switch."""
    is_off_by_effort = effort == "none" and extra.keys().isdisjoint(THINKING_SWITCHES)
    is_off_by_switch = any(extra.get(name) is False for name in THINKING_SWITCHES)
    if traits.is_harmony and (is_off_by_effort or is_off_by_switch):
        return prompt + harmony.NO_REASONING
    if not is_off_by_effort or ends_with(prompt, tags.end):
        return prompt
    if ends_with(prompt, tags.start):
        return f"{prompt}\n{tags.end}\n\n"
    if tags == THINK_TAGS and traits.gives_answers_empty_reasoning:
        return prompt + tags.start + tags.end
    return prompt


def reasoning_after(
    prompt: str, *, continued: Message | None, traits: TemplateTraits, tags: ReasoningTags, opener: int | None
) -> Reasoning | None:
    """How the reply may reason, or None if it cannot. `continued` is the message that the reply continues."""
    has_just_opened = ends_with(prompt, tags.start)
    if continued is not None:
        continued = standard_message(continued, traits)
        if unclosed_reasoning(continued, tags) is not None:
            return Reasoning(opener, is_open=True, is_continued=not has_just_opened, tags=tags)
        if tags == harmony.TAGS:
            return Reasoning(opener, is_open=False, tags=tags, is_answering=True)
        if continued["content"]:
            return None
    if tags == harmony.TAGS:
        return harmony.AT_HEADER
    if ends_with(prompt, tags.end):
        return None
    return Reasoning(opener, is_open=has_just_opened, tags=tags)


def unclosed_reasoning(message: Message, tags: ReasoningTags) -> str | None:
    """The reasoning so far, if the message is the model's and has got no further."""
    if message["role"] != "assistant" or "tool_calls" in message:
        return None
    if "ends_in_reasoning" in message:  # The markup of a raw Harmony reply has shown it.
        return message.get("reasoning_content", "") if message["ends_in_reasoning"] else None
    content: str = message["content"].lstrip()
    if not content:
        return message.get("reasoning_content") or None
    if content.startswith(tags.start) and tags.end not in content:
        return content.removeprefix(tags.start)
    return None


def ends_with(text: str, tag: str) -> bool:
    return text.rstrip().endswith(tag)
