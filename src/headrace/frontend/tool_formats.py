"""How each family writes a tool call, and how to read one back."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any


class Untyped(str):
    """An argument written without quotes: only the tool's schema says whether 007 is text."""


RawCall = tuple[str, dict[str, Any]]
load_json = partial(json.loads, strict=False)  # Models put real line breaks inside strings.


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    name: str
    opener: str  # Empty where a reply that begins with JSON is a call.
    closer: str
    parse: Callable[[str], list[RawCall]]  # the text between the two; raises ValueError
    # What stands before and after JSON arguments when a grammar dictates the call. %s is the tool's name.
    lead: str
    tail: str = ""
    quotes: tuple[str, str] = ('"', '"')  # Between these, the closer is only text.
    wrapper: tuple[str, ...] = ()  # opens and closes a group of calls

    @property
    def markup(self) -> str:
        return " ".join([self.opener, self.closer, self.lead, *self.quotes, *self.wrapper])


def _arguments(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = load_json(value.strip() or "{}")
    if not isinstance(value, dict | None):
        raise ValueError("arguments must be an object")
    return value or {}


def _parse_json(body: str) -> list[RawCall]:
    value = load_json(body)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise ValueError("a call needs a name")
    if any(len(call) > 1 and not call.keys() & {"arguments", "parameters"} for call in calls):
        raise ValueError("this is some other object that has a name")
    return [(call["name"], _arguments(call.get("arguments", call.get("parameters")))) for call in calls]


def _parser(head: str, argument: str = "(?!)", end: str = "") -> Callable[[str], list[RawCall]]:
    """Parses a name, and then either tagged arguments or one JSON object."""
    match_head = re.compile(rf"\s*{head}", re.DOTALL).match
    match_argument = re.compile(rf"\s*{argument}", re.DOTALL).match

    def parse(body: str) -> list[RawCall]:
        body = body.rstrip().removesuffix(end)
        if not (found := match_head(body)):
            raise ValueError("a call needs a name")
        name = found["name"]
        position = found.end()
        arguments = {}
        while found := match_argument(body, position):
            value = found["value"]
            if found.groupdict().get("is_text") != "true":
                value = Untyped(value)
            arguments[found["key"].strip()] = value
            position = found.end()
        return [(name, arguments | _arguments(body[position:]))]

    return parse


_NAME = r"(?P<name>[\w.:/-]+)"
_SEPARATOR = "<｜tool▁sep｜>"

LLAMA = ToolFormat(
    name="llama3_json",
    opener="",
    closer="",
    parse=_parse_json,
    lead='{"name": "%s", "parameters": ',
    tail="}",
)
HERMES = ToolFormat(
    name="hermes",
    opener="<tool_call>",
    closer="</tool_call>",
    parse=_parse_json,
    lead='\n{"name": "%s", "arguments": ',
    tail="}\n",
)
QWEN_CODER = ToolFormat(
    name="qwen3_coder",
    opener="<tool_call>",
    closer="</tool_call>",
    parse=_parser(
        head=f"<function={_NAME}>",
        argument=r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        end="</function>",
    ),
    lead="\n<function=%s>\n",
    tail="\n</function>\n",
    quotes=("<parameter=", "</parameter>"),
)
GLM = ToolFormat(
    name="glm45",
    opener="<tool_call>",
    closer="</tool_call>",
    parse=_parser(
        head=_NAME,
        argument=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    lead="%s\n",
    quotes=("<arg_value>", "</arg_value>"),
)
DEEPSEEK_V3 = ToolFormat(
    name="deepseek_v3",
    opener="<｜tool▁call▁begin｜>",
    closer="<｜tool▁call▁end｜>",
    parse=_parser(head=rf"function{_SEPARATOR}{_NAME}\s*```json", end="```"),
    lead=f"function{_SEPARATOR}%s\n```json\n",
    tail="\n```",
    wrapper=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    name="deepseek_v31",
    parse=_parser(head=_NAME + _SEPARATOR),
    lead=f"%s{_SEPARATOR}",
    tail="",
)
DEEPSEEK_V32 = ToolFormat(
    name="deepseek_v32",
    opener="<｜DSML｜invoke",
    closer="</｜DSML｜invoke>",
    parse=_parser(
        head=f'name="{_NAME}">',
        argument=(
            r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">'
            r"(?P<value>.*?)</｜DSML｜parameter>"
        ),
    ),
    lead=' name="%s">\n',
    tail="\n",
    quotes=("<｜DSML｜parameter", "</｜DSML｜parameter>"),
    wrapper=("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
)

# What gives each format away in a chat template, most specific first.
_SIGNS = {
    DEEPSEEK_V32: ["｜DSML｜"],
    DEEPSEEK_V3: [_SEPARATOR, "```json"],
    DEEPSEEK_V31: [_SEPARATOR],
    GLM: ["<arg_key>"],
    QWEN_CODER: ["<tool_call>", "<function="],
    HERMES: ["<tool_call>"],
    LLAMA: [],
}
FORMATS = {each.name: each for each in _SIGNS}


def format_of(chat_template: str) -> ToolFormat:
    """The format whose markup the template writes."""
    return next(each for each, signs in _SIGNS.items() if all(sign in chat_template for sign in signs))
