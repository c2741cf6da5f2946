"""How each family writes a tool call, and how to read one back."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from headrace.errors import UserError


class Untyped(str):
    """An argument written without quotes: only the tool's schema says whether 007 is text."""


RawCall = tuple[str, dict[str, Any]]
load_json = partial(json.loads, strict=False)  # Models put real line breaks inside strings.


@dataclass(frozen=True)
class ToolFormat:
    name: str
    opener: str  # Empty where a reply that begins with JSON is a call.
    closer: str
    read: Callable[[str], list[RawCall]]  # the text between the two; raises ValueError
    # What stands before and after JSON arguments when a grammar dictates the call. %s is the tool's name.
    lead: str
    tail: str = ""
    quotes: tuple[str, str] = ('"', '"')  # Between these, the closer is only text.
    wrapper: tuple[str, ...] = ()  # opens and closes a group of calls

    @property
    def markup(self) -> str:
        return " ".join([self.opener, self.closer, self.lead, *self.quotes, *self.wrapper])


def _arguments(value: Any) -> dict[str, Any]:
    value = load_json(value.strip() or "{}") if isinstance(value, str) else value
    if not isinstance(value, dict | None):
        raise UserError("arguments must be an object")
    return value or {}


def _read_json(body: str) -> list[RawCall]:
    value = load_json(body)
    calls = value if isinstance(value, list) else [value]
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise UserError("a call needs a name")
    if any(len(call) > 1 and not call.keys() & {"arguments", "parameters"} for call in calls):
        raise UserError("this is some other object that has a name")
    return [(call["name"], _arguments(call.get("arguments", call.get("parameters")))) for call in calls]


def _reader(head: str, argument: str = "(?!)", end: str = "") -> Callable[[str], list[RawCall]]:
    """Reads a name, and then either tagged arguments or one JSON object."""
    match_head, match_argument = (re.compile(rf"\s*{pattern}", re.DOTALL).match for pattern in (head, argument))

    def read(body: str) -> list[RawCall]:
        body, arguments = body.rstrip().removesuffix(end), {}
        if not (found := match_head(body)):
            raise UserError("a call needs a name")
        name, at = found["name"], found.end()
        while found := match_argument(body, at):
            is_text = found.groupdict().get("is_text") == "true"
            arguments[found["key"].strip()], at = found["value"] if is_text else Untyped(found["value"]), found.end()
        return [(name, arguments | _arguments(body[at:]))]

    return read


_NAME = r"(?P<name>[\w.:/-]+)"
_SEPARATOR = "<｜tool▁sep｜>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_TAGS = "<tool_call>", "</tool_call>"

LLAMA = ToolFormat("llama3_json", "", "", _read_json, '{"name": "%s", "parameters": ', "}")
HERMES = ToolFormat("hermes", *_TAGS, _read_json, '\n{"name": "%s", "arguments": ', "}\n")
QWEN_CODER = ToolFormat(
    "qwen3_coder",
    *_TAGS,
    _reader(f"<function={_NAME}>", r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>", "</function>"),
    "\n<function=%s>\n",
    "\n</function>\n",
    quotes=("<parameter=", "</parameter>"),
)
GLM = ToolFormat(
    "glm45",
    *_TAGS,
    _reader(_NAME, r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    "%s\n",
    quotes=("<arg_value>", "</arg_value>"),
)
DEEPSEEK_V3 = ToolFormat(
    "deepseek_v3",
    *_DEEPSEEK_CALL,
    _reader(rf"function{_SEPARATOR}{_NAME}\s*```json", end="```"),
    f"function{_SEPARATOR}%s\n```json\n",
    "\n```",
    wrapper=_DEEPSEEK_CALLS,
)
DEEPSEEK_V31 = ToolFormat(
    "deepseek_v31", *_DEEPSEEK_CALL, _reader(_NAME + _SEPARATOR), f"%s{_SEPARATOR}", wrapper=_DEEPSEEK_CALLS
)
DEEPSEEK_V32 = ToolFormat(
    "deepseek_v32",
    "<｜DSML｜invoke",
    "</｜DSML｜invoke>",
    _reader(
        f'name="{_NAME}">',
        r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<is_text>true|false)">(?P<value>.*?)</｜DSML｜parameter>',
    ),
    ' name="%s">\n',
    "\n",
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
    return next(each for each, signs in _SIGNS.items() if all(sign in chat_template for sign in signs))
