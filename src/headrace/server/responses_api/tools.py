"""The Responses API's tools as a chat's, which has only functions and no namespaces."""

from typing import NamedTuple

import msgspec

from headrace.errors import UserError
from headrace.frontend.tools import MAX_TOOLS
from headrace.server.history import function_tool, kind_of
from headrace.server.sending import Json

_MAX_NAME_LENGTH = 256
# A custom tool takes free text. The model sees a function with this one argument.
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _CustomArguments(msgspec.Struct):
    input: str


class Origin(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class FlatTools:
    def __init__(self, tools: list[Json]) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, Origin] = {}
        for index, tool in enumerate(tools):
            try:
                match tool:
                    case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                        for member in members:
                            self._add(member, namespace)
                    case _:
                        self._add(tool, namespace=None)
            except UserError as error:
                raise UserError(f"tools[{index}] {error}") from None

    def origin_of(self, name: str) -> Origin:
        """A model may also call a tool that it was never given."""
        return self._origins.get(name) or Origin(name)

    def _add(self, tool: Json, namespace: str | None) -> None:
        if len(self.functions) == MAX_TOOLS:
            raise UserError(f"passes the limit of {MAX_TOOLS} tools")
        match tool:
            case {"type": "custom", "format": {"type": "grammar"}}:
                raise UserError("has a grammar, which cannot be enforced; use a strict function tool with a pattern")
            case {"type": "function" | "custom" as kind, "name": str(name)}:
                flat = flat_name(name, namespace)
            case {"type": "function" | "custom"}:
                raise UserError("needs its name beside its type, which is not a chat's shape")
            case _:
                raise UserError(
                    f"has the type {kind_of(tool)}; only function, custom and namespace tools are supported"
                )
        if len(flat) > _MAX_NAME_LENGTH:  # Each member has its own copy of its namespace's name.
            raise UserError(f"has a name of more than {_MAX_NAME_LENGTH} characters")
        definition = tool | {"name": flat}
        if kind == "custom":
            definition["parameters"] = _CUSTOM_PARAMETERS
        self.functions.append(function_tool(definition, schema_field="parameters"))
        self._origins[flat] = Origin(name, namespace, is_custom=kind == "custom")


def flat_name(name: object, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else str(name)


def custom_input(arguments: str) -> str:
    """The text of a custom tool's call, or else what the model wrote in its place."""
    try:
        return msgspec.json.decode(arguments, type=_CustomArguments).input
    except (msgspec.DecodeError, RecursionError):
        return arguments
