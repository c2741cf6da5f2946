"""The sequences of one HTTP request, between the engine that feeds them and the handler that reads them."""

import asyncio
import time
from dataclasses import dataclass

from headrace.engine.process import Add
from headrace.errors import UserError
from headrace.frontend.choice import Choice
from headrace.server.errors import ApiError
from headrace.wire import pack

MAX_COMMAND_BYTES = 2**27  # Each choice carries its own copy of the prompt, the biases and the grammar.

# A choice's index, its new text, how many tokens it has so far, and why it finished if it has.
Progress = tuple[int, str, int, str | None]


@dataclass(slots=True)
class Sequence:
    generation: "Generation"
    index: int
    choice: Choice
    prompt_length: int
    # By `time.monotonic`; zero until the prompt has been computed.
    started_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0


class Generation:
    def __init__(self, streamed: bool) -> None:
        self.arrived_at = time.monotonic()
        self.choices: list[tuple[Choice, int]] = []  # each with its prompt's length
        self.commands = bytearray()
        self.unfinished = 0
        self._streamed = streamed
        self._progress: list[Progress] = []
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def add(self, choices: list[Choice], prompt_length: int) -> None:
        for choice in choices:
            self.choices.append((choice, prompt_length))
            self.unfinished += 1
            self.commands += pack(Add(choice.request))
            if len(self.commands) > MAX_COMMAND_BYTES:
                raise UserError(f"the prompts and settings of all choices pass {MAX_COMMAND_BYTES >> 20} MiB; lower n")

    def advance(self, index: int, choice: Choice, text: str) -> None:
        if choice.finish_reason:
            self.unfinished -= 1
        if choice.error:
            self.fail(ApiError(500, choice.error))
        elif self._streamed:
            self._progress.append((index, text, len(choice.token_ids), choice.finish_reason))
            self._wake()
        elif not self.unfinished:
            self._wake()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._wake()

    async def progress(self) -> list[Progress]:
        """What has been streamed since the last call. It is empty only once every choice has finished."""
        while not self._progress and not self._error and self.unfinished:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error:
            raise ApiError(self._error.status, str(self._error))
        progress, self._progress = self._progress, []
        return progress

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
