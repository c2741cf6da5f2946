"""Makes flags from a struct of options, and the struct from the parsed flags."""

import argparse
import json
import logging
from typing import Any, TypeVar

from msgspec import Struct, ValidationError, convert, inspect

from headrace.errors import UserError

Options = TypeVar("Options", bound=Struct)


def add_flags(parser: argparse.ArgumentParser, title: str, options: type[Struct]) -> None:
    """Add a flag for each field that has a default. One that is not given parses as None."""
    group = parser.add_argument_group(title)
    struct_type: Any = inspect.type_info(options)
    for field in struct_type.fields:
        if field.required:
            continue
        description = field.type.extra_json_schema["description"]
        if field.default is not None:
            description += f" (default: {field.default})"
        group.add_argument(flag_of(field.name), help=description, **_how_to_parse(field.type.type))


def flag_of(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def given_options(args: argparse.Namespace, options: type[Struct]) -> dict[str, Any]:
    """The struct's fields that the command line has set."""
    values = {name: getattr(args, name) for name in options.__struct_fields__}
    return {name: value for name, value in values.items() if value is not None}


def checked_options(args: argparse.Namespace, options: type[Options]) -> Options:
    try:
        return convert(given_options(args, options), options)
    except ValidationError as error:
        raise UserError(f"invalid option: {error}".replace("`$.", "`")) from None


def log_progress() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("headrace").setLevel(logging.INFO)


def _how_to_parse(kind: inspect.Type) -> dict[str, Any]:
    """The keywords for `add_argument`."""
    match kind:
        case inspect.UnionType() if not any(isinstance(member, inspect.StrType) for member in kind.types):
            return _how_to_parse(kind.types[0])
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.LiteralType():
            return {"choices": kind.values}
        case inspect.StructType():
            return {"type": json.loads, "metavar": "JSON"}
        case inspect.ListType():
            return {"nargs": "+", "action": "extend", "metavar": "STR"}
        case inspect.IntType():
            return {"type": int, "metavar": "INT"}
        case inspect.FloatType():
            return {"type": float, "metavar": "FLOAT"}
        case _:
            return {"metavar": "STR"}
