"""A step between its launch and its result."""

from typing import TYPE_CHECKING

from headrace.messages import Masks, Plan, StepResult
from headrace.runner.logprobs import PendingLogprobs

if TYPE_CHECKING:
    from headrace.runner.runner import Runner


class PendingStep:
    """A step whose forward pass is queued. Call `sample` before the next `execute`, and `result` at any time after."""

    def __init__(self, runner: "Runner", plan: Plan, prompt_logprobs: list[PendingLogprobs]) -> None:
        self._runner = runner
        self._plan = plan
        self._prompt_logprobs = prompt_logprobs

    def sample(self, masks: Masks | None = None) -> None:
        """Queue the sampling, under these grammar masks."""
        self._tokens, self._logprobs = self._runner.sample(self._plan, masks)

    def result(self) -> StepResult:
        """Wait for the device. Any thread may call this."""
        (tokens,) = self._tokens.wait()
        result = StepResult(tokens)
        for pending in self._logprobs:
            result.logprobs.update(pending.wait())
        for pending in self._prompt_logprobs:
            for entry, logprobs in pending.wait():
                result.prompt_logprobs.setdefault(entry, []).append(logprobs)
        return result
