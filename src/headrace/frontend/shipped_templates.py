"""Chat templates for DeepSeek's, Mistral's and OpenAI's models, whose own are missing or fall short with tools."""

import itertools
from importlib.resources import files

from headrace.frontend import harmony
from headrace.frontend.template_traits import shows_tools, traits_of, try_template
from headrace.frontend.tool_formats import DEEPSEEK_V3, DEEPSEEK_V31, ToolFormat, format_of
from headrace.messages import MISTRAL_THINK_TAGS
from headrace.tokenizer import ChatTemplates, Tokenizer

Settings = dict[str, str | int]

# The variables of our templates in which DeepSeek's releases differ, with the values that they have.
_SETTINGS: dict[ToolFormat, dict[str, tuple[str | int, ...]]] = {
    DEEPSEEK_V3: {
        "drops_reasoning": (False, True),
        "between_outputs": ("\n", ""),
        "reply_start": ("", "<think>\n"),
    },
    DEEPSEEK_V31: {"no_thinking": ("</think>", "<think></think>")},
}
# A template is recognised by its markup, so the markers that only some versions write are settings.
_MISTRAL_SETTINGS: dict[str | None, Settings] = {
    "v3": {"version": 3},
    "v7": {"version": 7},
    "v11": {"version": 11, "after_name": "[ARGS]"},
    "v13": {"version": 13, "after_name": "[ARGS]"},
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
        return _in_place_of_none(tokenizer)
    if not isinstance(own, str):
        return own
    traits = traits_of(own)
    if traits.is_harmony:
        return _in_place_of_harmony(own)
    if traits.needs_tools_as_text and (native := _for_tekken(tokenizer)):
        return {"default": own, "tool_use": native}
    tool_format = format_of(own)
    if tool_format is None or tool_format not in _SETTINGS or shows_tools(own):
        return own
    ours = read_shipped(tool_format.name)
    choices = _SETTINGS[tool_format]
    wanted = _plain_prompts(own.rstrip(), {})  # An editor may have left blank lines at the end.
    for values in itertools.product(*choices.values()):
        settings = dict(zip(choices, values))
        if _plain_prompts(ours, settings) == wanted:
            return _with_settings(ours, settings)
    return own


def read_shipped(name: str) -> str:
    return (files("headrace.frontend") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def _in_place_of_harmony(own: str) -> str:
    """The published template differs from OpenAI's own library, and fails on many tools."""
    ours = read_shipped("harmony")
    chats = ([_USER], [_SYSTEM, _USER, _ANSWER, _USER])
    # Its versions differ in the blank lines after the instructions.
    for chat in chats:
        if try_template(own, chat).replace("\n", "") != try_template(ours, chat).replace("\n", ""):
            return own
    return ours


def _in_place_of_none(tokenizer: Tokenizer) -> str | None:
    added = _added_tokens(tokenizer)
    if added.issuperset(harmony.TOKENS):
        return read_shipped("harmony")
    if {"｜DSML｜", "<｜User｜>"} <= added:
        return read_shipped("deepseek_v32")
    return _for_tekken(tokenizer)


def _added_tokens(tokenizer: Tokenizer) -> set[str]:
    return {token.content for token in tokenizer.added_tokens.values()}


def _for_tekken(tokenizer: Tokenizer) -> str | None:
    if settings := _MISTRAL_SETTINGS.get(tokenizer.tekken_version):
        if MISTRAL_THINK_TAGS.end in _added_tokens(tokenizer):
            settings = settings | {"think": MISTRAL_THINK_TAGS.start, "end_think": MISTRAL_THINK_TAGS.end}
        return _with_settings(read_shipped("mistral"), settings)
    return None


def _with_settings(template: str, settings: Settings) -> str:
    return "".join(f"{{%- set {name} = {value!r} -%}}\n" for name, value in settings.items()) + template


def _plain_prompts(template: str, settings: Settings) -> list[str]:
    return [try_template(template, chat, thinking=thinks, **settings) for chat in _CHATS for thinks in (False, True)]
