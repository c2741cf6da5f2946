"""Rearranges a conversation where a template would refuse it, or would leave part of it out."""

import itertools
import json
import math
from collections import OrderedDict, deque
from collections.abc import Iterator

from headrace.frontend.prompted_tools import result_as_text
from headrace.frontend.template_traits import Message, TemplateTraits
from headrace.frontend.tool_formats import LLAMA, MISTRAL_V11, kimi_id, mistral_id

_WITHOUT_REASONING = {"reasoning": "", "reasoning_content": "", "thinking": ""}


def fit_to_template(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    """The messages are those of `standard_message`, and may be changed."""
    if any(message["role"] == "system" for message in messages[1:]) and not traits.shows_later_system_messages:
        messages = _with_one_system_message(messages)
    if any("tool_calls" in message for message in messages):
        messages = _fit_calls(messages, traits)
    if traits.needs_tools_as_text:
        messages = [result_as_text(message) for message in messages]
    if messages[0]["role"] == "system" and _cannot_show_system_message(messages, traits):
        messages = [messages[0] | {"role": "user"}, *messages[1:]]
        return _with_alternating_roles(messages)
    if traits.needs_alternating_roles:
        return _with_alternating_roles(messages)
    return messages


def _cannot_show_system_message(messages: list[Message], traits: TemplateTraits) -> bool:
    """Some templates have no such role, and some show it only as the start of a user's message."""
    return traits.refuses_system_message or (len(messages) == 1 and traits.loses_lone_system_message)


def _fit_calls(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    if not traits.shows_id_of_result or traits.tool_format == MISTRAL_V11:  # Mistral's encoder sorts them too.
        messages = list(_results_in_order_of_calls(messages))
    if traits.tool_format and traits.tool_format.id_style != "openai":
        _rename_calls(messages, traits)
    if traits.takes_one_call_a_turn:
        messages = list(_one_call_a_turn(messages))
    if traits.refuses_reasoning_with_preamble:
        messages = [_without_preamble(message) for message in messages]
    if traits.shows_calls_only_without_content:
        messages = list(_calls_apart_from_content(messages))
    elif traits.hides_calls:
        _write_calls_as_content(messages, traits)
    if messages[0]["role"] == "system" and traits.loses_system_message_after_a_call:
        messages = _with_system_in_last_user_message(messages)
    if traits.needs_answer_after_results:
        messages = list(_answers_after_results(messages))
    return messages


def _with_alternating_roles(messages: list[Message]) -> list[Message]:
    """Joins plain messages of one role that follow each other, and lets the user begin."""
    turns: list[Message] = []
    for (role, has_calls), group in itertools.groupby(messages, key=lambda each: (each["role"], "tool_calls" in each)):
        run = list(group)
        if role == "assistant" and all(turn["role"] == "system" for turn in turns):
            turns.append({"role": "user", "content": ""})
        if role in ("user", "assistant") and not has_calls:
            run = [run[0] | {"content": "\n\n".join(message["content"] for message in run)}]
        turns += run
    return turns


def _without_preamble(message: Message) -> Message:
    """The model needs its reasoning more than what it told the user."""
    if "tool_calls" in message and message.get("thinking"):
        return message | {"content": ""}
    return message


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    texts = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _with_system_in_last_user_message(messages: list[Message]) -> list[Message]:
    """This is where Mistral's own encoder puts it."""
    system, *others = messages
    for message in reversed(others):
        if message["role"] == "user":
            message["content"] = f"{system['content']}\n\n{message['content']}"
            return others
    return messages


def _answers_after_results(messages: list[Message]) -> Iterator[Message]:
    """A blank answer wherever the user speaks straight after a tool. Some templates refuse an empty one."""
    yield messages[0]
    for before, message in itertools.pairwise(messages):
        if before["role"] == "tool" and message["role"] == "user":
            yield {"role": "assistant", "content": " "}
        yield message


def _results_in_order_of_calls(messages: list[Message]) -> Iterator[Message]:
    """Without ids, only its place tells the model which call a result answers."""
    places: dict[str, int] = {}
    for are_results, group in itertools.groupby(messages, key=lambda message: message["role"] == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: places.get(str(result.get("tool_call_id")), math.inf))
        else:
            calls = [call for message in run for call in message.get("tool_calls", ())]
            places = {str(call.get("id")): place for place, call in enumerate(calls)}
        yield from run


def _rename_calls(messages: list[Message], traits: TemplateTraits) -> None:
    """Give calls the ids that the model was trained on, and each result the id of its call."""
    assert traits.tool_format
    is_kimi = traits.tool_format.id_style == "kimi"
    new_ids: dict[str, deque[str]] = {}  # of the calls that await a result; a client may use one id for several
    number = 0
    for message in messages:
        if "tool_calls" in message:
            new_ids = {}
            if is_kimi and traits.numbers_calls_by_turn:
                number = 0
        for call in message.get("tool_calls", ()):
            function = call["function"]
            old_id = str(call.get("id"))
            call["id"] = kimi_id(function["name"], number) if is_kimi else mistral_id(old_id)
            # Mistral's template prints this as it is, and some clients put the arguments first.
            call["function"] = {"name": function["name"], "arguments": function["arguments"]}
            new_ids.setdefault(old_id, deque()).append(call["id"])
            number += 1
        if message["role"] == "tool":
            old_id = str(message.get("tool_call_id"))
            if waiting := new_ids.get(old_id):
                message["tool_call_id"] = waiting.popleft()
            elif not is_kimi:
                message["tool_call_id"] = mistral_id(old_id)


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, just before its result. A result with an unknown id takes the oldest call."""
    waiting: OrderedDict[str, deque[Message]] = OrderedDict()  # by id; a client may use one for several calls
    previous: Message = {}
    for message in messages:
        if message["role"] == "tool" and waiting:
            call_id = str(message.get("tool_call_id"))
            if call_id not in waiting:
                call_id = next(iter(waiting))
            yield waiting[call_id].popleft()
            if not waiting[call_id]:
                del waiting[call_id]
        elif "tool_calls" not in message or "tool_calls" not in previous:  # Some clients send each call apart.
            yield from itertools.chain(*waiting.values())
            waiting.clear()
        if "tool_calls" in message:
            for call_id, single in _single_calls(message):
                waiting.setdefault(call_id, deque()).append(single)
        else:
            yield message
        previous = message
    yield from itertools.chain(*waiting.values())


def _single_calls(message: Message) -> Iterator[tuple[str, Message]]:
    """Each call's id, and a message with only that call. The first keeps the content and the reasoning."""
    for call in message["tool_calls"]:
        yield str(call.get("id")), message | {"tool_calls": [call]}
        message = message | {"content": "", **_WITHOUT_REASONING}


def _calls_apart_from_content(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        if "tool_calls" not in message:
            yield message
            continue
        if message["content"]:
            yield {"role": message["role"], "content": message["content"]}
        yield message | {"content": None}


def _write_calls_as_content(messages: list[Message], traits: TemplateTraits) -> None:
    for message in messages:
        if functions := [call["function"] for call in message.pop("tool_calls", ())]:
            calls = [(function["name"], _as_json(function["arguments"])) for function in functions]
            if message["content"] and traits.needs_tools_as_text:
                message["content"] += "\n"  # A fenced block begins a line.
            message["content"] += (traits.tool_format or LLAMA).write(calls)


def _as_json(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
