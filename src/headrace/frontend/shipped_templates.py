"""Chat templates for DeepSeek's models, whose own are missing or never show tools."""

import itertools
from importlib.resources import files

from headrace.frontend.template_traits import shows_tools, try_template
from headrace.frontend.tool_formats import DEEPSEEK_V3, DEEPSEEK_V31, ToolFormat, format_of
from headrace.tokenizer import ChatTemplates, Tokenizer

# The variables of our templates in which DeepSeek's releases differ, with the values that they have.
_SETTINGS: dict[ToolFormat, dict[str, tuple[str | bool, ...]]] = {
    DEEPSEEK_V3: {
        "drops_reasoning": (False, True),
        "between_outputs": ("\n", ""),
        "reply_start": ("", "<think>\n"),
    },
    DEEPSEEK_V31: {"no_thinking": ("</think>", "<think></think>")},
}
_SYSTEM = {"role": "system", "content": "a"}
_USER = {"role": "user", "content": "b"}
_ANSWER = {"role": "assistant", "content": "<think>c</think>d"}
_RESULT = {"role": "tool", "content": "e"}
_CHATS = ([_USER], [_SYSTEM, _USER, _ANSWER, _USER], [_USER, _ANSWER, _RESULT, _RESULT])


def template_for(tokenizer: Tokenizer) -> ChatTemplates:
    """The model's own template, unless one of ours writes its plain chats in the same way and shows tools too."""
    own = tokenizer.chat_template
    if not own:
        tokens = {token.content for token in tokenizer.added_tokens.values()}
        return read_shipped("deepseek_v32") if {"｜DSML｜", "<｜User｜>"} <= tokens else own
    if not isinstance(own, str):
        return own
    tool_format = format_of(own)
    if tool_format is None or tool_format not in _SETTINGS or shows_tools(own):
        return own
    ours = read_shipped(tool_format.name)
    choices = _SETTINGS[tool_format]
    wanted = _plain_prompts(own.rstrip(), {})  # An editor may have left blank lines at the end.
    for values in itertools.product(*choices.values()):
        settings = dict(zip(choices, values))
        if _plain_prompts(ours, settings) == wanted:
            return "".join(f"{{%- set {name} = {value!r} -%}}\n" for name, value in settings.items()) + ours
    return own


def read_shipped(name: str) -> str:
    return (files("headrace.frontend") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _plain_prompts(template: str, settings: dict[str, str | bool]) -> list[str]:
    return [try_template(template, chat, thinking=thinks, **settings) for chat in _CHATS for thinks in (False, True)]
