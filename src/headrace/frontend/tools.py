"""A request's tools: checks their definitions, and reads the calls that a model writes."""

import json
import re
from typing import Any, NamedTuple

from headrace.errors import UserError
from headrace.frontend.tool_arguments import ArgumentTypes
from headrace.frontend.tool_formats import ToolFormat

MAX_TOOLS = 1024
_NAME = re.compile(r"[\w.:/-]{1,256}")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Tools:
    def __init__(self, tools: list[dict[str, Any]], tool_format: ToolFormat) -> None:
        if len(tools) > MAX_TOOLS:
            raise UserError(f"there are {len(tools)} tools; the limit is {MAX_TOOLS}")
        self.format = tool_format
        self.schemas: dict[str, dict[str, Any]] = {}
        self.any_strict = False
        self._types: dict[str, ArgumentTypes] = {}
        for index, tool in enumerate(tools):
            try:
                self._add(tool)
            except UserError as error:
                raise UserError(f"tools[{index}]: {error}") from None
            except RecursionError:
                raise UserError(f"tools[{index}]: its schema is nested, or refers to itself, too deeply") from None

    def parse_calls(self, body: str) -> list[ToolCall]:
        """The calls in the text between a format's markers; none if it is not well formed."""
        try:
            calls = self.format.parse(body)
            if not self.format.opener and not all(name in self.schemas for name, _ in calls):
                return []  # With no marker, only a tool's name tells a call from an answer in JSON.
            return [ToolCall(name, self._arguments_as_json(name, arguments)) for name, arguments in calls]
        except (ValueError, RecursionError):
            return []

    def _add(self, tool: dict[str, Any]) -> None:
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise UserError('a tool must be {"type": "function", "function": {...}}')
        name = function.get("name")
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in self.schemas:
            raise UserError("a function needs a name of its own, in letters, digits and _.:/-")
        schema = function.get("parameters") or _NO_ARGUMENTS
        if not _describes_an_object(schema):
            raise UserError("parameters must be the JSON schema of an object")
        self.schemas[name] = schema | {"type": "object"}
        self._types[name] = ArgumentTypes(schema)
        self.any_strict |= bool(function.get("strict"))

    def _arguments_as_json(self, name: str, arguments: dict[str, Any]) -> str:
        types = self._types.get(name) or ArgumentTypes({})
        text = json.dumps(types.convert(arguments), ensure_ascii=False, allow_nan=False)
        text.encode()  # This rejects half of a surrogate pair, which a model can write as an escape.
        return text


def _describes_an_object(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    return schema.get("type", "object") == "object" and isinstance(schema.get("properties", {}), dict)
