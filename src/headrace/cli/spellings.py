"""vLLM's ways to spell a command line: short flags, underscores, dotted keys and sizes such as 32k."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from headrace.errors import UserError
from headrace.vllm_options.table import SHORT_FLAGS

_FLAG = re.compile(r"(?P<dashes>--?)(?P<name>[A-Za-z][\w-]*)(?:\.(?P<keys>[^\s=]+))?(?:=(?P<value>.*))?", re.DOTALL)
_OPTIMIZATION_LEVEL = re.compile(r"-O(\d)")
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?)(?P<unit>[kmgtKMGT])")
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def standard_spelling(arguments: list[str]) -> list[str]:
    """The same arguments with long, dashed flags. The dotted keys of an option become one JSON object."""
    standard: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(arguments)
    for argument in remaining:
        if level := _OPTIMIZATION_LEVEL.fullmatch(argument):
            argument = f"-O={level[1]}"
        parts = _FLAG.fullmatch(argument)
        if not parts or (parts["dashes"] == "-" and parts["name"] not in SHORT_FLAGS):
            standard.append(argument)
            continue
        flag = flag_of(SHORT_FLAGS[parts["name"]] if parts["dashes"] == "-" else parts["name"])
        value = parts["value"]
        if parts["keys"]:
            if value is None and (value := next(remaining, None)) is None:
                raise UserError(f"{argument} needs a value")
            _set_key(objects.setdefault(flag, {}), parts["keys"], value)
        elif value is None:
            standard.append(flag)
        else:
            standard.append(f"{flag}={value}")
    return standard + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def integer(text: str) -> int | str:
    """A number in which k stands for 1,000 and K for 1,024, and so on. `auto` is left for the option to judge."""
    if text == "auto":
        return text
    if size := _SIZE.fullmatch(text):
        return int(Decimal(size["number"]) * _UNITS[size["unit"]])
    return int(text)


def any_value(text: str) -> Any:
    """JSON, or an integer, or else the text itself."""
    if text in ("True", "False"):  # As text, either would count as true.
        return text == "True"
    for parse in (json.loads, integer):
        with suppress(ValueError):
            return parse(text)
    return text


def _set_key(target: dict[str, Any], keys: str, text: str) -> None:
    """Set `a.b`, or with `a.b+` add items that are separated by commas to its list."""
    *parents, last = keys.removesuffix("+").split(".")
    for key in parents:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    if not keys.endswith("+"):
        target[last] = any_value(text)
    elif isinstance(target.get(last), list):
        target[last] += text.split(",")
    else:
        target[last] = text.split(",")
