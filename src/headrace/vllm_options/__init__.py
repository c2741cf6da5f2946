"""Sorts a user's options by vLLM's table: those that apply here, those that are needless, and those to refuse."""

import difflib
import os
from collections.abc import Collection
from typing import Any, NamedTuple

from headrace.errors import UserError
from headrace.vllm_options.table import OPTIONS, Missing, Needless, Supported, Translated
from headrace.vllm_options.translations import translate

_READ_VARIABLES = ("VLLM_API_KEY", "VLLM_LOGGING_LEVEL", "VLLM_LOG_STATS_INTERVAL", "VLLM_NIXL_SIDE_CHANNEL_HOST")


class SortedOptions(NamedTuple):
    kept: dict[str, Any]  # under Headrace's names
    needless: dict[str, str]  # with the reason for each


def sort_options(options: dict[str, Any], fields: Collection[str]) -> SortedOptions:
    """`fields` are the options that Headrace has. One error names every option that is refused."""
    kept = {}
    needless = {}
    refusals = []
    for name, value in options.items():
        if value is None:  # It stands for the default, as it does in vLLM.
            continue
        if name in fields:
            kept[name] = value
            continue
        match OPTIONS.get(name):
            case Translated():
                kept[name] = value
            case Needless(reason):
                needless[name] = reason
            case Missing(_, harmless) if _is_off(value) or value in harmless:
                needless[name] = "this is what Headrace does anyway"
            case Missing(reason):
                refusals.append(f"Headrace does not support the option {name}: {reason}")
            case Supported(needless_offline=True):
                needless[name] = "only a server uses it"
            case Supported():
                refusals.append(f"{name} is an option of `headrace serve` only")
            case None:
                refusals.append(f"Headrace does not support the option {name}{_suggestion(name, fields)}")
    if refusals:
        raise UserError("\n".join(refusals))
    return SortedOptions(translate(kept), needless)


def read_variables() -> list[str]:
    """vLLM's environment variables that are set, and that Headrace reads too."""
    return [name for name in _READ_VARIABLES if name in os.environ]


def unread_variables() -> list[str]:
    """vLLM's environment variables that are set, and have no effect here."""
    return sorted(name for name in os.environ if name.startswith("VLLM_") and name not in _READ_VARIABLES)


def _is_off(value: Any) -> bool:
    """Zero does not count, since it can name a rank or a device."""
    return isinstance(value, bool | str | list | dict) and not value


def _suggestion(name: str, fields: Collection[str]) -> str:
    if similar := difflib.get_close_matches(name, fields, n=1):
        return f"; did you mean {similar[0]}?"
    return ""
