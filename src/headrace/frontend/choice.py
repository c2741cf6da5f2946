"""One sequence's output, assembled from the engine's updates."""

from headrace.frontend.detokenizer import Detokenizer
from headrace.frontend.stop_strings import StopStrings
from headrace.messages import FinishReason, Request, TokenLogprobs, Update
from headrace.sampling_params import SamplingParams


class Choice:
    def __init__(self, request: Request, params: SamplingParams, detokenizer: Detokenizer | None) -> None:
        self.request, self.params = request, params
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self._pieces: list[str] = []
        self._detokenizer = detokenizer
        self._stops = StopStrings(list(params.stop), params.include_stop_str_in_output) if params.stop else None

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def absorb(self, update: Update) -> str:
        """Take in an update and return the new text. The caller aborts a sequence that a stop string ends."""
        self.num_cached_tokens, self.error = update.num_cached_tokens, update.error
        if update.prompt_logprobs:
            self.prompt_logprobs += update.prompt_logprobs
        text = ""
        for index, token in enumerate(update.tokens):
            self.token_ids.append(token)
            if update.logprobs:
                self.logprobs.append(update.logprobs[index])
            text += self._spell(token)
            if self.finish_reason:
                break
        if self._detokenizer and (self.finish_reason or update.finish_reason):
            text += self._release_held_text(self._detokenizer)
        self.finish_reason = self.finish_reason or update.finish_reason
        self._pieces.append(text)
        return text

    def _spell(self, token: int) -> str:
        if token in self.request.stop_token_ids:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (self.params.stop_token_ids or ()) else None
            if not self.params.include_stop_str_in_output:
                return ""
        return self._until_stop(self._detokenizer.push(token)) if self._detokenizer else ""

    def _until_stop(self, text: str) -> str:
        if self._stops is None or len(self.token_ids) <= self.params.min_tokens:
            return text
        text, stop = self._stops.push(text)
        if stop:
            self.finish_reason, self.stop_reason = "stop", stop
        return text

    def _release_held_text(self, detokenizer: Detokenizer) -> str:
        if isinstance(self.stop_reason, str):
            return ""
        text = self._until_stop(detokenizer.flush())
        return text + self._stops.flush() if self._stops else text
