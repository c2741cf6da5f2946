"""Renders a conversation as a prompt, with the model's chat template."""

import uuid
from typing import Any

import msgspec

from headrace.errors import UserError
from headrace.frontend.chat_escaping import Escapes, escaped_message, escaped_tools, map_strings
from headrace.frontend.chat_history import fit_to_template
from headrace.frontend.chat_messages import plain_data, standard_message
from headrace.frontend.chat_template import HELPERS, render_template, select_template
from headrace.frontend.kimi_tools import declare_tools
from headrace.frontend.prompted_tools import with_tools_described
from headrace.frontend.template_traits import Message, TemplateTraits, traits_of
from headrace.frontend.thinking import (
    THINKING_SWITCHES,
    ends_with,
    thinking_variables,
    unclosed_reasoning,
    with_reasoning_off,
)
from headrace.frontend.tool_formats import KIMI
from headrace.messages import THINK_TAGS, ReasoningTags
from headrace.tokenizer import Tokenizer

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
        conversation = [escaped_message(message, escapes) for message in conversation]
        schemas = escaped_tools(schemas, escapes.text)
        documents = map_strings(documents, escapes.text)
    if schemas and traits.needs_tools_as_text:
        conversation = with_tools_described(conversation, schemas)
    variables = {
        **tokenizer.special_tokens_map,
        **thinking_variables(reasoning_effort, extra, traits),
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
    if add_generation_prompt:
        return with_reasoning_off(text, effort=reasoning_effort, extra=extra, traits=traits, tags=tags)
    return text


def count_calls(messages: list[Message]) -> int:
    """For messages that `render_chat` has accepted."""
    return sum(len(message.get("tool_calls") or ()) for message in messages)


def _standard_messages(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    conversation = []
    for index, message in enumerate(messages):
        try:
            conversation.append(standard_message(message, traits))
        except UserError as error:
            raise UserError(f"messages[{index}] {error}") from None
    return conversation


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
    reasoning = unclosed_reasoning(final, tags)
    if reasoning is not None and len(conversation) > 1:
        # A template would close this reasoning, or drop it. So it opens a new turn, and the reasoning follows.
        opening = dict.fromkeys((*THINKING_SWITCHES, "add_generation_prompt"), True)
        earlier = fit_to_template(conversation[:-1], traits)
        text = render_template(traits.template, variables | opening | {"messages": earlier})
        if not ends_with(text, tags.start):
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
