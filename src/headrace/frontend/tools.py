"""A request's tools, checked."""

import re
from typing import Any

from headrace.errors import UserError
from headrace.frontend.tool_formats import LLAMA, ToolFormat
from headrace.frontend.tool_schemas import ParameterTypes, parameter_types, with_standard_types
from headrace.structured_output.json_schema import Schema

MAX_TOOLS = 1024
NAME_CHARACTER = r"[\w.:/-]"
_NAME = re.compile(NAME_CHARACTER + "{1,256}")
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Tools:
    """`tool_format` is None if the model's is unknown. A grammar can still dictate a call, in plain JSON."""

    def __init__(self, tools: list[dict[str, Any]], tool_format: ToolFormat | None, parallel: bool = True) -> None:
        if len(tools) > MAX_TOOLS:
            raise UserError(f"there are {len(tools)} tools; the limit is {MAX_TOOLS}")
        self.format = tool_format or LLAMA
        self.parallel = parallel
        self.schemas: dict[str, Schema] = {}
        self.types: dict[str, ParameterTypes] = {}
        self.strict: set[str] = set()
        self._is_format_known = tool_format is not None
        for index, tool in enumerate(tools):
            try:
                self._add(tool)
            except UserError as error:
                raise UserError(f"tools[{index}]: {error}") from None
            except RecursionError:
                raise UserError(f"tools[{index}]: its schema is nested, or refers to itself, too deeply") from None

    def check_model_can_choose(self, are_shown: bool) -> None:
        """Refuse to leave the choice to a model that cannot see the tools, or whose calls we could not read."""
        way_out = 'name one in tool_choice, use "required", or start the server with'
        if not are_shown:
            raise UserError(
                "this model's chat template leaves tools out of the prompt, so the model cannot choose one; "
                f"{way_out} --chat-template"
            )
        if not self._is_format_known:
            raise UserError(
                "this model's chat template shows no format of tool calls that Headrace knows, "
                f"so the model cannot choose a tool; {way_out} --tool-call-parser"
            )

    def _add(self, tool: dict[str, Any]) -> None:
        function = tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, dict):
            raise UserError('a tool must be {"type": "function", "function": {...}}')
        name = function.get("name")
        if not isinstance(name, str) or not _NAME.fullmatch(name) or name in self.schemas:
            raise UserError("a function needs a name of its own, in letters, digits and _.:/-")
        schema = with_standard_types(function.get("parameters") or _NO_ARGUMENTS)
        if not _describes_an_object(schema):
            raise UserError("parameters must be the JSON schema of an object")
        self.schemas[name] = schema | {"type": "object"}
        self.types[name] = parameter_types(schema)
        if function.get("strict"):
            self.strict.add(name)


def _describes_an_object(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    return schema.get("type", "object") == "object" and isinstance(schema.get("properties", {}), dict)
