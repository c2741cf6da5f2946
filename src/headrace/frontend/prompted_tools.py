"""Tool calls for a model whose template has no syntax for them. Tools, calls and results are written as text."""

import json
from typing import Any

from headrace.frontend.template_traits import Message
from headrace.frontend.tool_formats import JSON_BLOCK

_EXAMPLE = JSON_BLOCK.write([("<the function's name>", '{"<a parameter\'s name>": <its value>}')])
_INSTRUCTIONS = f"""\
To call a function, write a block in exactly this form, one for each call, and then end your turn:
{_EXAMPLE}
The results come in the next turn, in <tool_response> tags. If you need no function, answer in plain text."""


def with_tools_described(messages: list[Message], tools: list[Any]) -> list[Message]:
    """The messages, with the tools at the end of the system message."""
    functions = [tool.get("function", tool) if isinstance(tool, dict) else tool for tool in tools]
    listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    description = f"You can call these functions:\n{listing}\n\n{_INSTRUCTIONS}"
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{description}"}, *others]
    return [{"role": "system", "content": description}, *messages]


def result_as_text(message: Message) -> Message:
    """A tool's result becomes a user's message."""
    if message["role"] != "tool":
        return message
    # The tags are not tokens, so only another spelling keeps a result from closing them and speaking as the user.
    result = message["content"].replace("</tool_response", r"<\/tool_response")
    return {"role": "user", "content": f"<tool_response>\n{result}\n</tool_response>"}
