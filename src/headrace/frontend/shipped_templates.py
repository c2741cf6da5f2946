"""Chat templates for DeepSeek's models, whose own are missing or never show tools."""

from importlib.resources import files

from headrace.frontend.template_traits import shows_tools, try_template
from headrace.frontend.tool_formats import DEEPSEEK_V3, DEEPSEEK_V31, format_of
from headrace.tokenizer import ChatTemplates, Tokenizer

_R1 = '{%- set drops_reasoning = true -%}{%- set between_outputs = "" -%}\n'
# The settings that make each of our templates match one release or another.
_RELEASES = {
    DEEPSEEK_V3: ["", _R1, _R1 + '{%- set reply_start = "<think>\\n" -%}\n'],
    DEEPSEEK_V31: ["", '{%- set no_thinking = "<think></think>" -%}\n'],
}
_CHAT = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": "b"},
    {"role": "assistant", "content": "<think>c</think>d"},
    {"role": "user", "content": "e"},
]


def template_for(tokenizer: Tokenizer) -> ChatTemplates:
    """The model's own template, unless one of ours writes its plain chats in the same way and shows tools too."""
    own = tokenizer.chat_template
    if not own:
        tokens = {token.content for token in tokenizer.added_tokens.values()}
        return read_shipped("deepseek_v32") if {"｜DSML｜", "<｜User｜>"} <= tokens else own
    if not isinstance(own, str) or (tool_format := format_of(own)) not in _RELEASES or shows_tools(own):
        return own
    assert tool_format
    for settings in _RELEASES[tool_format]:
        ours = settings + read_shipped(tool_format.name)
        if _plain_prompts(ours) == _plain_prompts(own):
            return ours
    return own


def read_shipped(name: str) -> str:
    return (files("headrace.frontend") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _plain_prompts(template: str) -> list[str]:
    return [try_template(template, chat, thinking=thinks) for chat in (_CHAT, _CHAT[1:]) for thinks in (False, True)]
