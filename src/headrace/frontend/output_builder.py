"""Shows a request's choices as vLLM's `RequestOutput`s, whole or as they grow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from headrace.frontend.output_processor import Choice
from headrace.frontend.outputs import CompletionOutput, Logprob, RequestOutput, by_token
from headrace.frontend.renderer import Prompt
from headrace.sampling_params import RequestOutputKind
from headrace.tokenizer import Tokenizer

DecodeToken = Callable[[int], str | None]


def token_decoder(tokenizer: Tokenizer | None) -> DecodeToken:
    return cache(lambda token: tokenizer.decode([token]) if tokenizer else None)


@dataclass
class _Shown:
    """How much of a choice the outputs so far have covered."""

    num_tokens: int = 0
    num_characters: int = 0
    has_ended: bool = False
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cumulative_logprob: float = 0.0


class OutputBuilder:
    def __init__(self, request_id: str, prompt: Prompt, choices: list[Choice], decode: DecodeToken) -> None:
        self.request_id = request_id
        self.choices = choices
        self.kind = choices[0].params.output_kind
        self._prompt_text = prompt.text
        self._prompt_token_ids = list(prompt.token_ids)
        self._decode = decode
        self._shown = [_Shown() for _ in choices]
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._is_aborted = False

    @property
    def is_finished(self) -> bool:
        return self._is_aborted or all(choice.finish_reason for choice in self.choices)

    def abort(self) -> None:
        self._is_aborted = True

    def whole(self) -> RequestOutput:
        """All that there is so far."""
        self._take_prompt_logprobs()
        outputs = [self._completion(index, is_delta=False) for index in range(len(self.choices))]
        return self._request_output(outputs, self._prompt_logprobs)

    def next(self) -> RequestOutput | None:
        """The next output of the kind that the request asks for, or None if it has none yet."""
        if self.kind is RequestOutputKind.FINAL_ONLY and not self.is_finished:
            return None
        advanced = [index for index in range(len(self.choices)) if self._has_advanced(index)]
        if not advanced:
            return None
        if self.kind is not RequestOutputKind.DELTA:
            return self.whole()
        prompt_logprobs = self._take_prompt_logprobs()
        return self._request_output([self._completion(index, is_delta=True) for index in advanced], prompt_logprobs)

    def _has_advanced(self, index: int) -> bool:
        choice = self.choices[index]
        shown = self._shown[index]
        if shown.has_ended:
            return False
        return self._is_aborted or bool(choice.finish_reason) or len(choice.token_ids) > shown.num_tokens

    def _take_prompt_logprobs(self) -> list[dict[int, Logprob] | None] | None:
        """The prompt's logprobs, once: as soon as the first choice has computed them all."""
        first = self.choices[0]
        is_complete = first.token_ids or first.finish_reason
        if first.params.prompt_logprobs is None or self._prompt_logprobs or not is_complete:
            return None
        self._prompt_logprobs = [None, *(by_token(entry, self._decode) for entry in first.prompt_logprobs)]
        return self._prompt_logprobs

    def _request_output(
        self, outputs: list[CompletionOutput], prompt_logprobs: list[dict[int, Logprob] | None] | None
    ) -> RequestOutput:
        return RequestOutput(
            request_id=self.request_id,
            prompt=self._prompt_text,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=self.is_finished,
            num_cached_tokens=self.choices[0].num_cached_tokens,
        )

    def _completion(self, index: int, *, is_delta: bool) -> CompletionOutput:
        choice = self.choices[index]
        shown = self._shown[index]
        for entry in choice.logprobs[len(shown.logprobs) :]:
            shown.logprobs.append(by_token(entry, self._decode))
            shown.cumulative_logprob += entry.logprob
        start = shown if is_delta else _Shown()
        text = choice.text
        has_logprobs = choice.params.logprobs is not None
        output = CompletionOutput(
            index=index,
            text=text[start.num_characters :],
            token_ids=choice.token_ids[start.num_tokens :],
            cumulative_logprob=shown.cumulative_logprob if has_logprobs else None,
            logprobs=shown.logprobs[start.num_tokens :] if has_logprobs else None,
            finish_reason=choice.finish_reason or ("abort" if self._is_aborted else None),
            stop_reason=choice.stop_reason,
        )
        shown.num_tokens = len(choice.token_ids)
        shown.num_characters = len(text)
        shown.has_ended = output.finished()
        return output
