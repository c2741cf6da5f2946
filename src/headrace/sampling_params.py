"""How one request is sampled and when it stops."""

import copy
import numbers
from collections.abc import Collection
from enum import Enum
from typing import Any, Literal

import msgspec

from headrace.errors import UserError

MAX_CHOICES = 1024
DEFAULT_MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORDS_LENGTH = 8192  # characters of them all

Side = Literal["left", "right"]

# A field set to None takes the checkpoint's value, or else this one.
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}

_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (int, 1, MAX_CHOICES),
    "temperature": (float, 0, 1e6),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, 2**63 - 1),
    "min_p": (float, 0, 1),
    "seed": (int, -(2**63), 2**63 - 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 1e-6, 1e6),
    "max_tokens": (int, 0, 2**63 - 1),
    "min_tokens": (int, 0, 2**63 - 1),
    "logprobs": (int, 0, 2**31 - 1),  # The option max_logprobs sets the real limit.
    "prompt_logprobs": (int, 0, 2**31 - 1),
    "truncate_prompt_tokens": (int, -1, 2**63 - 1),
}
_NUMBER_TYPES: dict[type, tuple[Any, str]] = {int: (numbers.Integral, "an integer"), float: (numbers.Real, "a number")}
_OPTIONAL = {*NEUTRAL, "seed", "max_tokens", "logprobs", "prompt_logprobs", "truncate_prompt_tokens"}


def _checked_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    expected, noun = _NUMBER_TYPES[kind]
    if isinstance(value, bool) or not isinstance(value, expected):
        raise UserError(f"{name} must be {noun}, not {value!r}")
    if not low <= value <= high:
        raise UserError(f"{name} must be between {low} and {high}, not {value}")
    return kind(value)


def checked_priority(priority: Any) -> int:
    return _checked_number("priority", priority, int, low=-(2**31), high=2**31 - 1)


class RequestOutputKind(Enum):
    """What each of a stream's outputs holds."""

    CUMULATIVE = 0  # all so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # There is just one, at the end.


class StructuredOutputsParams(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """What an output must match. Exactly one field is set."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None

    def __post_init__(self) -> None:
        if sum(value not in (None, False) for value in msgspec.structs.astuple(self)) != 1:
            raise UserError(f"structured_outputs needs exactly one of {', '.join(self.__struct_fields__)}")


class SamplingParams(msgspec.Struct, kw_only=True):
    """vLLM's fields, with vLLM's meanings and defaults."""

    n: int = 1
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None  # how many to keep; -1 for as many as leave room for max_tokens
    truncation_side: Side | None = None  # the end that is cut off; by default the left
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE  # `LLM` always returns whole outputs.

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                setattr(self, name, _checked_number(name, value, *limits))
        if self.top_p == 0:
            raise UserError("top_p must be above 0")
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise UserError("max_tokens must be at least 1, unless the prompt is to be scored")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise UserError("structured_outputs must be a headrace.StructuredOutputsParams")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise UserError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if not isinstance(self.output_kind, RequestOutputKind):
            raise UserError("output_kind must be a headrace.RequestOutputKind")
        self._check_stops()
        if self.logit_bias is not None:
            self.logit_bias = _checked_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _checked_allowed_ids(self.allowed_token_ids)
        if self.bad_words is not None:
            self.bad_words = _checked_bad_words(self.bad_words)
        if self.truncate_prompt_tokens == 0:
            raise UserError("truncate_prompt_tokens must be at least 1, or -1 for as many as fit")
        if self.truncation_side not in (None, "left", "right"):
            raise UserError(f'truncation_side must be "left" or "right", not {self.truncation_side!r}')

    @property
    def truncates(self) -> Side | None:
        """The end that a long prompt loses, or None if a prompt is to stay whole."""
        if self.truncate_prompt_tokens is None:
            return None
        return self.truncation_side or "left"

    def _check_stops(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if not isinstance(stop, list | tuple) or len(stop) > MAX_STOP_STRINGS:
            raise UserError(f"stop must be a string or a list of at most {MAX_STOP_STRINGS} strings")
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in stop):
            raise UserError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters")
        if stop and not self.detokenize:
            raise UserError("stop strings need detokenize=True")
        if not isinstance(self.stop_token_ids, list | tuple | set | None):
            raise UserError("stop_token_ids must be a list of token ids")
        self.stop = list(stop)
        self.stop_token_ids = _distinct_token_ids("stop_token_ids", self.stop_token_ids or [])

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def with_defaults(self, defaults: dict[str, Any]) -> "SamplingParams":
        """A checked copy in which the fields set to None are filled in."""
        fields = msgspec.structs.asdict(self)
        fields |= {name: defaults.get(name, NEUTRAL[name]) for name in NEUTRAL if fields[name] is None}
        return SamplingParams(**fields)


def _checked_bias(logit_bias: Any) -> dict[int, float]:
    if not isinstance(logit_bias, dict):
        raise UserError("logit_bias must map token ids to numbers")
    checked = {}
    for token, bias in logit_bias.items():
        checked[_token_id("logit_bias", token)] = _checked_number("a logit_bias value", bias, float, low=-100, high=100)
    return checked


def _checked_allowed_ids(tokens: Any) -> list[int]:
    if not isinstance(tokens, list | tuple | set | range) or not tokens:
        raise UserError("allowed_token_ids must be a list of at least one token id")
    return _distinct_token_ids("allowed_token_ids", tokens)


def _checked_bad_words(words: Any) -> list[str]:
    if not isinstance(words, list | tuple) or len(words) > MAX_BAD_WORDS:
        raise UserError(f"bad_words must be a list of at most {MAX_BAD_WORDS} strings")
    if not all(isinstance(word, str) and word for word in words):
        raise UserError("each of bad_words must be a string that is not empty")
    if sum(map(len, words)) > MAX_BAD_WORDS_LENGTH:
        raise UserError(f"bad_words may have at most {MAX_BAD_WORDS_LENGTH} characters in all")
    return list(words)


def _distinct_token_ids(field: str, tokens: Collection[Any]) -> list[int]:
    if set(map(type, tokens)) == {int}:  # Then only the extremes need a check.
        tokens = list(dict.fromkeys(tokens))
        _token_id(field, min(tokens))
        _token_id(field, max(tokens))
        return tokens
    return list(dict.fromkeys(_token_id(field, token) for token in tokens))


def _token_id(field: str, token: Any) -> int:
    # JSON object keys are always strings.
    if isinstance(token, str) and token.isdecimal() and len(token) <= 10:
        token = int(token)
    return _checked_number(f"a token id in {field}", token, int, low=0, high=2**31 - 1)
