"""Checks a user's options against their types."""

from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from headrace.errors import UserError, describe_mismatch

Checked = TypeVar("Checked")


def checked(value: Any, kind: type[Checked], what: str = "option") -> Checked:
    """Convert a user's value to this type, or say what is wrong with it."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        message = f"invalid {what}: {describe_mismatch(error)}"
    for field in getattr(msgspec.inspect.type_info(kind), "fields", ()):
        if message.endswith(f"`{field.name}`") and (choices := _choices(field.type)):
            message += f"; it takes {', '.join(choices)}"
    raise UserError(message)


def _choices(kind: msgspec.inspect.Type) -> list[str]:
    match kind:
        case msgspec.inspect.Metadata():
            return _choices(kind.type)
        case msgspec.inspect.UnionType():
            return [choice for member in kind.types for choice in _choices(member)]
        case msgspec.inspect.LiteralType():
            return list(map(str, kind.values))
    return []
