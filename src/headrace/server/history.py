"""Builds a chat's messages from the parts in which the Responses and Messages APIs send a conversation."""

from dataclasses import dataclass, field
from typing import Any

from headrace.server.sending import Json


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    answers: str | None = None  # the id of the call whose result this is

    def as_message(self) -> Json:
        message: Json = {"role": self.role, "content": "\n".join(self.texts)}
        if self.reasoning:
            message["reasoning"] = "\n".join(self.reasoning)
        if self.calls:
            message["tool_calls"] = self.calls
        if self.answers is not None:
            message["tool_call_id"] = self.answers
        return message


class History:
    """Parts of one role that follow each other make one turn, since a template wants a reply in one message."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    @property
    def messages(self) -> list[Json]:
        return [turn.as_message() for turn in self._turns]

    @property
    def ends_in_assistant_text(self) -> bool:
        if not self._turns:
            return False
        last = self._turns[-1]
        return last.role == "assistant" and any(last.texts) and not last.calls

    def begin_turn(self, role: str) -> None:
        self._turns.append(_Turn(role))

    def add_text(self, role: str, text: str) -> None:
        self._turn_of(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._turn_of("assistant").reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn_of("assistant").calls.append(call)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(_Turn("tool", texts=[text], answers=call_id))

    def _turn_of(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self.begin_turn(role)
        return self._turns[-1]


def function_tool(definition: Json, schema_field: str) -> Json:
    """A chat's tool, from a definition that has its name, description and schema side by side."""
    function = {
        "name": definition.get("name"),
        "description": definition.get("description"),
        "parameters": definition.get(schema_field),
        "strict": definition.get("strict"),
    }
    return {"type": "function", "function": {name: value for name, value in function.items() if value is not None}}


def kind_of(part: Any) -> str:
    """What to call a part in an error."""
    if isinstance(part, dict):
        return repr(part.get("type"))
    return type(part).__name__
