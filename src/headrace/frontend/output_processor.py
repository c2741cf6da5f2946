"""Turns the engine's updates into each sequence's text, tokens and logprobs."""

from headrace.errors import UserError
from headrace.frontend import harmony
from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.stop_strings import AnswerStopChecker, StopChecker
from headrace.messages import FinishReason, Reasoning, Request, TokenLogprobs, Update
from headrace.sampling_params import SamplingParams

_BYTES_PER_TOKEN = 4  # in a request's prompt


class Choice:
    """One sequence's output so far. With `for_parser`, its text keeps the marks that only `ReplyParser` reads."""

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        detokenizer: Detokenizer | None,
        reasoning: Reasoning | None = None,
        *,
        for_parser: bool = False,
    ) -> None:
        self.request = request
        self.params = params
        self.reasoning = reasoning
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self.is_user_error = False
        self._pieces: list[str] = []
        self._detokenizer = detokenizer
        self._drops_marks = harmony.is_harmony(reasoning) and not for_parser
        self._stop_checker: StopChecker | AnswerStopChecker | None = None
        if params.stop and reasoning:
            self._stop_checker = AnswerStopChecker(tuple(params.stop), params.include_stop_str_in_output, reasoning)
        elif params.stop:
            self._stop_checker = StopChecker(tuple(params.stop), params.include_stop_str_in_output)

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    @property
    def prompt_length(self) -> int:
        return len(self.request.prompt) // _BYTES_PER_TOKEN

    def exception(self) -> Exception:
        """What to raise for a choice that has an `error`."""
        if self.is_user_error:
            return UserError(self.error)
        return RuntimeError(self.error)

    def process_update(self, update: Update) -> str:
        """Take in an update and return the new text. The caller aborts a sequence that a stop string ends."""
        self.num_cached_tokens = update.num_cached_tokens
        if update.prompt_logprobs:
            self.prompt_logprobs += update.prompt_logprobs
        text = ""
        for index, token in enumerate(update.tokens):
            self.token_ids.append(token)
            if update.logprobs:
                self.logprobs.append(update.logprobs[index])
            text += self._decode(token)
            if self.finish_reason:
                break
        if self.finish_reason or update.finish_reason:
            text += self._release_held_text()
        if not self.finish_reason:
            self.finish_reason = update.finish_reason
            self.error = update.error
            self.is_user_error = update.is_user_error
        if self._drops_marks:
            text = text.replace(harmony.MARK, "")
        self._pieces.append(text)
        return text

    def _decode(self, token: int) -> str:
        if token in self.request.stop_token_ids:
            self.finish_reason = "stop"
            if token in (self.params.stop_token_ids or ()):  # As in vLLM, EOS is given as no reason.
                self.stop_reason = token
            if not self.params.include_stop_str_in_output:
                return ""
        if self._detokenizer is None:
            return ""
        return self._cut_at_stop(self._detokenizer.push(token))

    def _cut_at_stop(self, text: str) -> str:
        if self._stop_checker is None:
            return text
        may_stop = len(self.token_ids) > self.params.min_tokens
        text, stop = self._stop_checker.push(text, may_stop)
        if stop:
            self.finish_reason = "stop"
            self.stop_reason = stop
        return text

    def _release_held_text(self) -> str:
        if self._detokenizer is None or isinstance(self.stop_reason, str):
            return ""
        text = self._cut_at_stop(self._detokenizer.flush())
        if self._stop_checker:
            text += self._stop_checker.flush()
        return text
