"""Makes flags from a struct of options, and the struct from the parsed flags."""

import argparse
import json
from collections.abc import Iterable
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct, inspect

from headrace.cli.spellings import any_value, flag_of, integer
from headrace.vllm_options.checking import checked
from headrace.vllm_options.table import OPTIONS, Missing, Supported

Options = TypeVar("Options", bound=Struct)

_OTHER_VLLM_OPTIONS = {name: entry for name, entry in OPTIONS.items() if not isinstance(entry, Supported)}


def add_flags(parser: argparse.ArgumentParser, title: str, options: type[Struct]) -> None:
    """Add a flag for each field that has a default. One that is not given parses as None."""
    group = parser.add_argument_group(title)
    struct_type: Any = inspect.type_info(options)
    for field in struct_type.fields:
        if field.required:
            continue
        description = field.type.extra_json_schema["description"]
        if field.default not in (None, ""):
            description += f" (default: {field.default})"
        group.add_argument(flag_of(field.name), help=description, **_how_to_parse(field.type.type))


def add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags of vLLM that no struct has. `--help` leaves them out."""
    for name, entry in _OTHER_VLLM_OPTIONS.items():
        flag = flag_of(name)
        add = partial(parser.add_argument, dest=name, help=argparse.SUPPRESS)
        if isinstance(entry, Missing):  # Whatever follows it, it is refused by name.
            add(flag, nargs="?" if entry.harmless else "*", type=any_value, action=_StoreWhatFollows)
            add(flag_of(f"no_{name}"), action="store_const", const=False)
        elif entry.takes == "nothing":
            add(flag, action=argparse.BooleanOptionalAction)
        else:
            add(flag, nargs="*" if entry.takes == "values" else None, type=any_value)


def given_vllm_options(args: argparse.Namespace) -> dict[str, Any]:
    """What the flags of `add_vllm_flags` have set, for `EngineConfig.from_options` to sort."""
    return _given(args, _OTHER_VLLM_OPTIONS)


def given_options(args: argparse.Namespace, options: type[Struct]) -> dict[str, Any]:
    """The struct's fields that the command line has set."""
    return _given(args, options.__struct_fields__)


def checked_options(args: argparse.Namespace, options: type[Options]) -> Options:
    return checked(given_options(args, options), options)


class _StoreWhatFollows(argparse.Action):
    """Stores a flag's one value or its several, and True if it has none."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if self.nargs == "*" and len(values) <= 1:
            values = next(iter(values), None)
        setattr(namespace, self.dest, True if values is None else values)


def _given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"this is not JSON: {error}") from None


def _how_to_parse(kind: inspect.Type) -> dict[str, Any]:
    """The keywords for `add_argument`."""
    match kind:
        case inspect.UnionType() if not any(isinstance(member, inspect.StrType) for member in kind.types):
            return _how_to_parse(kind.types[0])
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.LiteralType():
            return {"metavar": "{" + ",".join(map(str, kind.values)) + "}"}  # vLLM's other names must get past.
        case inspect.StructType() | inspect.DictType():
            return {"type": _json, "metavar": "JSON"}
        case inspect.ListType():
            return {"nargs": "+", "action": "extend", "metavar": "STR"}
        case inspect.IntType():
            return {"type": integer, "metavar": "INT"}
        case inspect.FloatType():
            return {"type": float, "metavar": "FLOAT"}
        case _:
            return {"metavar": "STR"}
