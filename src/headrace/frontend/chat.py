"""Renders a conversation as a prompt, and says whether the reply to it begins within reasoning."""

import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from headrace.errors import UserError
from headrace.frontend import harmony
from headrace.frontend.chat_history import fit_to_template
from headrace.frontend.chat_messages import plain_data, standard_message
from headrace.frontend.chat_template import HELPERS, render_template, select_template
from headrace.frontend.kimi_tools import declare_tools
from headrace.frontend.prompted_tools import with_tools_described
from headrace.frontend.template_traits import Message, TemplateTraits, traits_of
from headrace.frontend.tool_formats import KIMI
from headrace.messages import THINK_TAGS, Reasoning, ReasoningTags
from headrace.tokenizer import Tokenizer

Escape = Callable[[str], str]

_TRUSTED_ROLES = ("system", "developer")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's and GLM's name, and DeepSeek's
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # It has three levels.
_END_OF_MESSAGE = str(uuid.uuid4().int)
# The renderer's own variables, and options of transformers that would silently do nothing here.
_RESERVED_NAMES = {
    *HELPERS,
    *("messages", "tools", "add_generation_prompt", "continue_final_message"),
    *("chat_template", "conversation", "conversations", "tokenize", "truncation", "padding", "max_length"),
}


class Escapes(NamedTuple):
    """What keeps the markers in a field as text."""

    text: Escape
    reply: Escape  # for an assistant's content, whose tags for reasoning and calls stay tokens


def render_chat(
    tokenizer: Tokenizer,
    messages: list[Message],
    *,
    chat_template: str | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
    tools: list[Any] | None = None,
    documents: list[dict[str, Any]] | None = None,
    reasoning_effort: str | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    escapes: Escapes | None = None,
    tags: ReasoningTags = THINK_TAGS,
) -> str:
    """The prompt's text. `escapes` apply to documents, to tools, and to every message but the operator's."""
    if not isinstance(messages, list | tuple) or not messages:
        raise UserError("messages must be a list with at least one message")
    if continue_final_message and add_generation_prompt:
        raise UserError("continue_final_message and add_generation_prompt cannot both be set")
    template = select_template(tokenizer.chat_template, chat_template, has_tools=tools is not None)
    traits = traits_of(template)
    extra = plain_data(chat_template_kwargs or {}, "chat_template_kwargs")
    if reserved := extra.keys() & _RESERVED_NAMES.union(tokenizer.special_tokens_map):
        raise UserError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")

    conversation = _standard_messages(messages, traits)
    schemas = _tool_schemas(tools, traits)
    documents = _documents(documents, template)
    if escapes:
        conversation = [_escaped_message(message, escapes) for message in conversation]
        schemas = _escaped_tools(schemas, escapes.text)
        documents = _map_strings(documents, escapes.text)
    if schemas and traits.needs_tools_as_text:
        conversation = with_tools_described(conversation, schemas)
    variables = {
        **tokenizer.special_tokens_map,
        **_thinking_variables(reasoning_effort, extra, traits),
        "documents": documents,
        **extra,
        "tools": schemas,
        "add_generation_prompt": add_generation_prompt,
    }
    if schemas and "tools_ts_str" in template:
        variables.setdefault("tools_ts_str", declare_tools(schemas))
    if continue_final_message:
        return _render_continued(conversation, variables, traits=traits, tags=tags)
    text = render_template(template, variables | {"messages": fit_to_template(conversation, traits)})
    if traits.is_harmony and add_generation_prompt and any(variables.get(name) is False for name in _THINKING_SWITCHES):
        return text + harmony.NO_REASONING
    is_switched_off = reasoning_effort == "none" and extra.keys().isdisjoint(_THINKING_SWITCHES)
    if is_switched_off and add_generation_prompt:
        return _without_reasoning(text, traits, tags)
    return text


def with_default_kwargs(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """`render_chat`'s options with these template variables, except where the options decide for themselves."""
    given = plain_data(options.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    given = {name: value for name, value in given.items() if value is not None or name not in defaults}
    decided: set[str] = set()
    if options.get("reasoning_effort") is not None:
        decided = {"reasoning_effort", *_THINKING_SWITCHES}
    kept = {name: value for name, value in defaults.items() if name not in decided}
    return options | {"chat_template_kwargs": kept | given}


def reasoning_after(
    prompt: str, *, continued: Message | None, traits: TemplateTraits, tags: ReasoningTags, opener: int | None
) -> Reasoning | None:
    """How the reply may reason, or None if it cannot. `continued` is the message that the reply continues."""
    has_just_opened = _ends_with(prompt, tags.start)
    if continued is not None:
        continued = standard_message(continued, traits)
        if _unclosed_reasoning(continued, tags) is not None:
            return Reasoning(opener, is_open=True, is_continued=not has_just_opened, tags=tags)
        if tags == harmony.TAGS:
            return Reasoning(opener, is_open=False, tags=tags, is_answering=True)
        if continued["content"]:
            return None
    if tags == harmony.TAGS:
        return harmony.AT_HEADER
    if _ends_with(prompt, tags.end):
        return None
    return Reasoning(opener, is_open=has_just_opened, tags=tags)


def count_calls(messages: list[Message]) -> int:
    """For messages that `render_chat` has accepted."""
    return sum(len(message.get("tool_calls") or ()) for message in messages)


def _without_reasoning(prompt: str, traits: TemplateTraits, tags: ReasoningTags) -> str:
    """The prompt with an empty block of reasoning, if its template has no switch that has written one."""
    if _ends_with(prompt, tags.start):
        return f"{prompt}\n{tags.end}\n\n"
    if tags == THINK_TAGS and traits.gives_answers_empty_reasoning and not _ends_with(prompt, tags.end):
        return prompt + tags.start + tags.end
    return prompt


def _standard_messages(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    conversation = []
    for index, message in enumerate(messages):
        try:
            conversation.append(standard_message(message, traits))
        except UserError as error:
            raise UserError(f"messages[{index}] {error}") from None
    return conversation


def _escaped_message(message: Message, escapes: Escapes) -> Message:
    if message["role"] in _TRUSTED_ROLES:
        return message
    if message["role"] != "assistant":
        return _map_strings(message, escapes.text)
    # The model may have quoted a user's markers, in ordinary tokens.
    others = _map_strings(message | {"content": ""}, escapes.text)
    return others | {"content": escapes.reply(message["content"])}


def _escaped_tools(schemas: list[Any] | None, escape: Escape) -> list[Any] | None:
    """Descriptions often come from strangers. Tools have very many strings, so those are first searched as one."""
    strings: list[str] = []
    _map_strings(schemas, strings.append)
    joined = "\n".join(strings)
    if escape(joined) == joined:
        return schemas
    return _map_strings(schemas, escape)


def _thinking_variables(effort: str | None, extra: dict[str, Any], traits: TemplateTraits) -> dict[str, Any]:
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
    if extra.keys().isdisjoint(_THINKING_SWITCHES):
        variables |= dict.fromkeys(_THINKING_SWITCHES, effort != "none")
    return variables


def _documents(documents: Any, template: str) -> Any:
    if not documents:
        return None
    if "documents" not in template:
        raise UserError("this model's chat template leaves documents out of the prompt; put them in a message")
    return plain_data(documents, "documents")


def _render_continued(
    conversation: list[Message], variables: dict[str, Any], *, traits: TemplateTraits, tags: ReasoningTags
) -> str:
    final = conversation[-1]
    reasoning = _unclosed_reasoning(final, tags)
    if reasoning is not None and len(conversation) > 1:
        # A template would close this reasoning, or drop it. So it opens a new turn, and the reasoning follows.
        opening = dict.fromkeys((*_THINKING_SWITCHES, "add_generation_prompt"), True)
        earlier = fit_to_template(conversation[:-1], traits)
        text = render_template(traits.template, variables | opening | {"messages": earlier})
        if not _ends_with(text, tags.start):
            return text + tags.start + reasoning
        space_after_tag = text[len(text.rstrip()) :]
        return text + reasoning.removeprefix(space_after_tag)

    final["content"] += _END_OF_MESSAGE + " "
    text = render_template(traits.template, variables | {"messages": fit_to_template(conversation, traits)})
    before, found, after = text.rpartition(_END_OF_MESSAGE)
    if not found:
        raise UserError("continue_final_message is set, and the chat template leaves that message out")
    # A template that has trimmed the space after the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


def _unclosed_reasoning(message: Message, tags: ReasoningTags) -> str | None:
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


def _ends_with(text: str, tag: str) -> bool:
    return text.rstrip().endswith(tag)


def _tool_schemas(tools: list[Any] | None, traits: TemplateTraits) -> list[Any] | None:
    if not tools:
        return None
    schemas = [_tool_schema(tool, traits) for tool in tools]
    if traits.tool_format == KIMI:  # Kimi's own tokenizer sorts the keys before its template runs.
        schemas = msgspec.to_builtins(schemas, order="deterministic")
    return schemas


def _tool_schema(tool: Any, traits: TemplateTraits) -> Any:
    if callable(tool):
        from transformers.utils import get_json_schema

        return get_json_schema(tool)
    tool = plain_data(tool, "a tool")
    match tool:
        case {"function": dict(function)}:  # A template would print a null description as "None".
            function = {key: value for key, value in function.items() if value is not None}
            if "description" not in function and traits.needs_tool_descriptions:
                function["description"] = ""
            return tool | {"function": function}
    return tool


def _map_strings(value: Any, change: Callable[[str], Any]) -> Any:
    """A copy in which every string is changed, at any depth, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
