"""Runs a chat template in Jinja's sandbox, with the settings and helpers that transformers gives it."""

import json
import os
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from headrace.errors import UserError
from headrace.tokenizer import ChatTemplates


def read_template(option: str) -> str:
    """The template that the option `chat_template` gives: a file's contents, or the text itself."""
    path = os.path.expanduser(option)
    if ("{{" in option or "{%" in option) and not os.path.exists(path):
        return option
    return Path(path).read_text(encoding="utf-8")


def select_template(templates: ChatTemplates, requested: str | None, has_tools: bool) -> str:
    """The template to run. `requested` is a template, or the name of one of the model's."""
    template = requested or templates
    if isinstance(templates, dict):
        if requested:
            template = templates.get(requested, requested)
        elif has_tools and "tool_use" in templates:
            template = templates["tool_use"]
        else:
            template = templates.get("default")
    if not template or not isinstance(template, str):
        raise UserError("this model has no chat template; supply one, or send a plain prompt")
    return template.removeprefix("\ufeff")  # Windows saves a byte order mark.


def render_template(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compile(template).render(variables)
    except Exception as error:  # A template is a program, and can raise anything.
        raise UserError(f"the chat template failed: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing that is rendered."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _OwnList(list[Any]):
    """A copy that belongs to the template, which may therefore change it."""


class _Sandbox(ImmutableSandboxedEnvironment):
    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, _OwnList) and attr in ("append", "pop"):  # Kimi's templates keep a queue of call ids.
            return True
        return super().is_safe_attribute(obj, attr, value)


class _PublicNamespace(Namespace):
    """A namespace on which a template cannot plant the special attributes that Python or Jinja would call."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = _OwnList(value) if isinstance(value, list) else value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe")
        Namespace.__setitem__(self, name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    if unknown := options.keys() - {"separators", "sort_keys"}:
        raise TypeError(f"tojson has no option {unknown.pop()}")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


HELPERS = {
    "raise_exception": _raise_exception,
    "strftime_now": lambda pattern: datetime.now().strftime(pattern),
    # Functions, where Jinja has classes, whose methods could change a template's inputs.
    "dict": lambda *args, **kwargs: dict(*args, **kwargs),
    "namespace": lambda *args, **kwargs: _PublicNamespace(*args, **kwargs),
}


@lru_cache(32)
def _compile(template: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationTag, loopcontrols],
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(HELPERS)
    return environment.from_string(template)
