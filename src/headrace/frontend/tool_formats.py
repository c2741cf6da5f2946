"""How each family writes a tool call. The reader and the grammar both work from these descriptions."""

import hashlib
import re
import uuid
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

MISTRAL_ID_MARKER = "[CALL_ID]"
_MISTRAL_ID = re.compile("[A-Za-z0-9]{9}")


@dataclass(frozen=True, kw_only=True)
class Tags:
    """The markup around one argument, in a format that does not write arguments as JSON."""

    key_opener: str
    key_closer: str
    value_opener: str  # %s, if it is there, says whether the value is a string.
    value_closer: str
    padding: str = ""  # on both sides of the value
    gap: str = "\n"  # after the argument

    @property
    def marks_strings(self) -> bool:
        return "%s" in self.value_opener

    def before_value(self, is_string: bool) -> str:
        """All that stands between a key and its value."""
        return self.key_closer + self.value_opener.replace("%s", str(is_string).lower()) + self.padding


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """One call is `opener`, `lead`, the arguments, `tail` and `closer`."""

    name: str
    opener: str
    closer: str = ""
    lead: str  # %s is the tool's name.
    tail: str = ""
    tags: Tags | None = None  # None where the arguments are a JSON object
    separator: str = "\n"  # between two calls
    wrapper: tuple[str, ...] = ()  # opens and closes a group of calls
    is_list: bool = False  # One opener is followed by a JSON list of calls.
    other_openers: tuple[str, ...] = ()
    inner_opener: str = ""  # the start of `lead`, if that begins a call even when `opener` is missing
    may_be_bare: bool = False  # A reply that begins with JSON may be a call.
    has_common_opener: bool = False  # Answers hold it too, so a call must name one of the tools.
    id_style: Literal["openai", "mistral", "kimi"] = "openai"

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, *self.other_openers)))

    @cached_property
    def is_all_json(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return self.lead.lstrip().startswith("{")

    @cached_property
    def markup(self) -> str:
        """Every piece of fixed text, with spaces between."""
        pieces = [*self.openers, self.closer, self.lead, self.tail, *self.wrapper]
        if tags := self.tags:
            pieces += [tags.key_opener, tags.key_closer, tags.value_opener, tags.value_closer]
        if self.id_style == "mistral":
            pieces.append(MISTRAL_ID_MARKER)
        return " ".join(pieces)

    def new_call_id(self, name: str, number: int) -> str:
        """An id for the call that has `number` calls before it in the conversation."""
        if self.id_style == "kimi":
            return kimi_id(name, number)
        if self.id_style == "mistral":
            return mistral_id(uuid.uuid4().hex)
        return f"call_{uuid.uuid4().hex[:24]}"

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Calls as the model writes them, from each one's name and JSON arguments."""
        bodies = [self.lead % name + arguments + self.tail for name, arguments in calls]
        if self.is_list:
            return f"{self.opener}[{self.separator.join(bodies)}]"
        text = self.separator.join(self.opener + body + self.closer for body in bodies)
        return text.join(self.wrapper or ("", ""))


def kimi_id(name: str, number: int | str) -> str:
    """Kimi writes this where other models write the tool's name."""
    return f"functions.{name}:{number}"


def mistral_id(call_id: str) -> str:
    """The nine letters and digits that stand for this id."""
    if _MISTRAL_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


_NAME_AND_ARGUMENTS = '{"name": "%s", "arguments": '
_DEEPSEEK_SEPARATOR = "<｜tool▁sep｜>"
_GLM_TAGS = Tags(
    key_opener="<arg_key>",
    key_closer="</arg_key>",
    value_opener="\n<arg_value>",
    value_closer="</arg_value>",
)

LLAMA = ToolFormat(
    name="llama3_json",
    opener="",
    lead='{"name": "%s", "parameters": ',
    tail="}",
    separator="; ",
    may_be_bare=True,
)
HERMES = ToolFormat(
    name="hermes",
    opener="<tool_call>",
    closer="</tool_call>",
    lead="\n" + _NAME_AND_ARGUMENTS,
    tail="}\n",
)
GRANITE = ToolFormat(
    name="granite",
    opener="<|tool_call|>",
    other_openers=("<tool_call>",),
    lead=_NAME_AND_ARGUMENTS,
    tail="}",
    separator=", ",
    is_list=True,
    may_be_bare=True,
)
MISTRAL = ToolFormat(
    name="mistral",
    opener="[TOOL_CALLS]",
    lead=_NAME_AND_ARGUMENTS,
    tail="}",
    separator=", ",
    is_list=True,
    id_style="mistral",
)
MISTRAL_V11 = ToolFormat(
    name="mistral_v11",
    opener="[TOOL_CALLS]",
    lead="%s[ARGS]",
    separator="",
    id_style="mistral",
)
KIMI = ToolFormat(
    name="kimi_k2",
    opener="<|tool_call_begin|>",
    closer="<|tool_call_end|>",
    lead="%s<|tool_call_argument_begin|>",
    separator="",
    wrapper=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    id_style="kimi",
)
QWEN_CODER = ToolFormat(
    name="qwen3_coder",
    opener="<tool_call>",
    closer="</tool_call>",
    lead="\n<function=%s>\n",
    tail="</function>\n",
    inner_opener="<function=",
    tags=Tags(
        key_opener="<parameter=",
        key_closer=">",
        value_opener="",
        value_closer="</parameter>",
        padding="\n",
    ),
)
GLM_45 = ToolFormat(
    name="glm45",
    opener="<tool_call>",
    closer="</tool_call>",
    lead="%s\n",
    tags=_GLM_TAGS,
)
GLM_47 = replace(
    GLM_45,
    name="glm47",
    lead="%s",
    separator="",
    tags=replace(_GLM_TAGS, value_opener="<arg_value>", gap=""),
)
DEEPSEEK_V3 = ToolFormat(
    name="deepseek_v3",
    opener="<｜tool▁call▁begin｜>",
    closer="<｜tool▁call▁end｜>",
    lead=f"function{_DEEPSEEK_SEPARATOR}%s\n```json\n",
    tail="\n```",
    wrapper=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    name="deepseek_v31",
    lead=f"%s{_DEEPSEEK_SEPARATOR}",
    tail="",
    separator="",
)
DEEPSEEK_V32 = ToolFormat(
    name="deepseek_v32",
    opener="<｜DSML｜invoke",
    closer="</｜DSML｜invoke>",
    lead=' name="%s">\n',
    wrapper=("<｜DSML｜function_calls>", "</｜DSML｜function_calls>"),
    tags=Tags(
        key_opener='<｜DSML｜parameter name="',
        key_closer='"',
        value_opener=' string="%s">',
        value_closer="</｜DSML｜parameter>",
    ),
)
MINIMAX_M2 = ToolFormat(
    name="minimax_m2",
    opener="<invoke",
    closer="</invoke>",
    lead=' name="%s">\n',
    wrapper=("<minimax:tool_call>", "</minimax:tool_call>"),
    tags=Tags(
        key_opener='<parameter name="',
        key_closer='"',
        value_opener=">",
        value_closer="</parameter>",
    ),
)
# What `prompted_tools.py` asks for. The object is that of Google's guide for Gemma, which likes to fence it.
JSON_BLOCK = ToolFormat(
    name="JSON blocks",
    opener="```json",
    other_openers=("```tool_code", "```tool_call"),
    closer="```",
    lead="\n" + LLAMA.lead,
    tail="}\n",
    may_be_bare=True,
    has_common_opener=True,
)
# A call is a message of its own, so `harmony.py` reads it, and `harmony_grammar.py` has its grammar.
HARMONY = ToolFormat(
    name="Harmony messages",
    opener="",
    lead="<|end|><|start|>assistant<|channel|>commentary to=functions.%s <|constrain|>json<|message|>",
)

# What gives each format away in a chat template, most specific first. Each is a regex, and all must be found.
_SIGNS = {
    DEEPSEEK_V32: ["｜DSML｜", "function_calls>"],
    MINIMAX_M2: ["<minimax:tool_call>", "<invoke name="],
    DEEPSEEK_V3: [_DEEPSEEK_SEPARATOR, "```json"],
    DEEPSEEK_V31: [_DEEPSEEK_SEPARATOR],
    KIMI: [re.escape("<|tool_call_argument_begin|>")],
    MISTRAL_V11: [r"\[TOOL_CALLS\]", r"\[ARGS\]"],
    MISTRAL: [r"\[TOOL_CALLS\]"],
    GLM_47: ["<tool_call>", "</arg_key><arg_value>"],
    GLM_45: ["<tool_call>", "<arg_key>"],
    QWEN_CODER: ["<tool_call>", "<function="],
    HERMES: ["<tool_call>", "</tool_call>"],
    GRANITE: [re.escape("<|tool_call|>"), r"<\|start_of_role\|>|\[\{"],
    LLAMA: [r'\{\\?"name\\?": [^{}]{1,99}"parameters\\?": '],
}
FORMATS = {each.name: each for each in _SIGNS}
# vLLM's other names for them
FORMAT_ALIASES = {"granite4": HERMES, "llama4_json": LLAMA, "qwen3_json": HERMES, "qwen3_xml": QWEN_CODER}
# vLLM's names for the parsers of models whose format the prompt decides
PROMPT_PARSERS = {"openai": HARMONY, "pythonic": JSON_BLOCK}


def format_of(chat_template: str) -> ToolFormat | None:
    """The format whose markup the template writes, or None if it is none of ours."""
    if "<|channel|>" in chat_template and "<|message|>" in chat_template:
        return HARMONY
    for tool_format, signs in _SIGNS.items():
        if all(re.search(sign, chat_template) for sign in signs):
            return tool_format
    return None
