"""The sequences of one HTTP request, between the engine that feeds them and the handler that reads them."""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass

from msgspec import Struct

from headrace.engine.process import Add
from headrace.errors import UserError
from headrace.frontend.output_processor import Choice
from headrace.messages import NOT_FINITE
from headrace.server.errors import ApiError
from headrace.wire import pack

MAX_COMMAND_BYTES = 2**27  # Each choice carries its own copy of the prompt, the biases and the grammar.


class Progress(Struct):
    """What one choice has added since it was last shown."""

    index: int
    text: str
    num_tokens: int  # in all, so far
    finish_reason: str | None

    @classmethod
    def whole(cls, index: int, choice: Choice) -> "Progress":
        """All of a finished choice, as one step."""
        return cls(index, choice.text, len(choice.token_ids), choice.finish_reason)


@dataclass(slots=True)
class Sequence:
    """A choice that the engine holds."""

    generation: "Generation"
    index: int
    choice: Choice
    # By `time.monotonic`; zero until the prompt has been computed.
    started_at: float = 0.0
    first_token_at: float = 0.0
    last_token_at: float = 0.0


class Generation:
    """The `n` choices of each of a request's prompts, in order."""

    def __init__(self, n: int, streamed: bool) -> None:
        self.arrived_at = time.monotonic()
        self.first_to_start: tuple[float, float] | None = None  # when its prefill began, and when it ended
        self.choices: list[Choice] = []
        self.unsent: OrderedDict[int, bytes] = OrderedDict()  # packed `Add`s, by request id
        self._command_bytes = 0
        self._n = n
        self.streamed = streamed
        self._num_unfinished = 0
        self._progress: list[Progress] = []
        # Only a prompt's first choice scores it. Under its index, the others' progress waits for the scores.
        self._awaiting_scores: dict[int, list[Progress]] = {}
        self._error: ApiError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def add(self, choices: list[Choice]) -> None:
        """Add one prompt's choices."""
        if choices[0].request.prompt_logprobs is not None:
            self._awaiting_scores[len(self.choices)] = []
        for choice in choices:
            self.choices.append(choice)
            self._num_unfinished += 1
            self.unsent[choice.request.id] = command = pack(Add(choice.request))
            self._command_bytes += len(command)
            if self._command_bytes > MAX_COMMAND_BYTES:
                raise UserError(f"the prompts and settings of all choices pass {MAX_COMMAND_BYTES >> 20} MiB; lower n")

    def advance(self, index: int, choice: Choice, text: str) -> None:
        """Note that a choice has new tokens, or has finished."""
        if choice.finish_reason:
            self._num_unfinished -= 1
        if choice.error:
            self.fail(error_of(choice))
        elif self.streamed:
            self._queue(Progress(index, text, len(choice.token_ids), choice.finish_reason))
        elif not self._num_unfinished:
            self._wake()

    def choices_beside(self, index: int) -> list[Choice]:
        """The `n` choices of the prompt that this one belongs to."""
        first = index - index % self._n
        return self.choices[first : first + self._n]

    def summary(self) -> dict[str, object]:
        """The tokens and times so far, for the request's line in the log."""
        prompts = self.choices[:: self._n]
        reasons = {choice.finish_reason or "abort" for choice in self.choices}
        summary: dict[str, object] = {
            "prompt_tokens": sum(choice.prompt_length for choice in prompts),
            "cached_tokens": sum(choice.num_cached_tokens for choice in prompts),
            "output_tokens": sum(len(choice.token_ids) for choice in self.choices),
            "finish": ",".join(sorted(reasons)),
        }
        if self.first_to_start:
            started_at, first_token_at = self.first_to_start
            summary["queue_s"] = started_at - self.arrived_at
            summary["ttft_s"] = first_token_at - self.arrived_at
        return summary

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._wake()

    async def progress(self) -> list[Progress]:
        """What has been streamed since the last call. It is empty only once every choice has finished."""
        while not self._progress and not self._error and self._num_unfinished:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error:
            raise ApiError(self._error.status, str(self._error), cause=self._error.cause)
        progress = self._progress
        self._progress = []
        return progress

    def _queue(self, progress: Progress) -> None:
        first_choice = progress.index - progress.index % self._n
        if progress.index != first_choice and first_choice in self._awaiting_scores:
            self._awaiting_scores[first_choice].append(progress)
            return
        self._progress.append(progress)
        self._progress += self._awaiting_scores.pop(first_choice, ())
        self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def error_of(choice: Choice) -> ApiError:
    """What to tell the client of a choice that has an `error`."""
    error = ApiError(400 if choice.is_user_error else 500, str(choice.error))
    if choice.request.grammar and choice.error != NOT_FINITE:  # The message may quote the grammar or the output.
        error.cause = "the structured output could not be enforced"
    return error
