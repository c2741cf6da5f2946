"""The bodies that requests may have. Any other field is refused by name."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from headrace.errors import UserError
from headrace.sampling_params import MAX_LOGPROBS, SamplingParams, StructuredOutputsParams
from headrace.server.handoff import TransferParams

MAX_N = 128
MAX_SEQUENCES = 1024  # prompts times n

# Labels that change no output, and values that ask for what happens anyway.
_LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "echo": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "priority": (0,),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (False, True),
    "store": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    # vllm-router adds these to every request.
    "no_stop_trim": (False,),
    "return_hidden_states": (False,),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
}

TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]


class Strict(Struct, kw_only=True, forbid_unknown_fields=True):
    """Refuses fields that it does not declare."""


class StreamOptions(Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding, which no client reads


class JsonSchema(Strict):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # It always is.


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise UserError('json_schema and the type "json_schema" go together')

    @property
    def schema(self) -> dict[str, Any]:
        if self.json_schema is None:
            return {"type": "object"}
        return self.json_schema.schema


class FunctionName(Strict):
    name: str


class NamedTool(Strict):
    function: FunctionName
    type: Literal["function"] = "function"


class Body(Strict, kw_only=True):
    model: str | None = None


class GenerationBody(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    request_id: Annotated[str, Meta(max_length=256)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    kv_transfer_params: TransferParams | None = None
    # The rest are `SamplingParams`' fields, which checks their values.
    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None

    @property
    def num_sequences(self) -> int:
        return self.n

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        fields = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        if self.response_format and self.response_format.type != "text":
            if self.structured_outputs:
                raise UserError("give response_format or structured_outputs, not both")
            fields["structured_outputs"] = StructuredOutputsParams(json=self.response_format.schema)
        if self.kv_transfer_params and self.kv_transfer_params.do_remote_decode:
            fields["min_tokens"] = 0  # Routers set it, which a grammar would refuse, for a token that they drop.
        return SamplingParams(**fields | overrides)


_SAMPLING_FIELDS = [name for name in GenerationBody.__struct_fields__ if name in SamplingParams.__struct_fields__]


class CompletionBody(GenerationBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    def __post_init__(self) -> None:
        if self.num_sequences > MAX_SEQUENCES:
            raise UserError(f"{self.num_prompts} prompts with n of {self.n} pass the limit of {MAX_SEQUENCES} choices")

    @property
    def num_prompts(self) -> int:
        return len(self.prompt) if self._is_batch else 1

    @property
    def num_sequences(self) -> int:
        return self.num_prompts * self.n

    def prompts(self) -> list[Any]:
        """Each prompt, as text or token ids."""
        if isinstance(self.prompt, str):
            return [self.prompt]
        if any(isinstance(item, int) == self._is_batch for item in self.prompt):
            raise UserError("prompt must be text, token ids, or a list of either")
        return self.prompt if self._is_batch else [self.prompt]

    @property
    def _is_batch(self) -> bool:
        return isinstance(self.prompt, list) and bool(self.prompt) and not isinstance(self.prompt[0], int)


class ChatBody(GenerationBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def output_limit(self) -> int | None:
        """OpenAI's newer field, or else its older one."""
        if self.max_completion_tokens is None:
            return self.max_tokens
        return self.max_completion_tokens


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


class _WithTransferParams(Struct):
    kv_transfer_params: TransferParams | None = None


AnyBody = TypeVar("AnyBody", bound=Body)
AnyStruct = TypeVar("AnyStruct", bound=Struct)


def parse_body(fields: dict[str, Any], kind: type[AnyBody]) -> AnyBody:
    """Check a body's fields against their types. A null stands for the default."""
    known = {}
    for name, value in fields.items():
        if value is None or name in _LABELS:
            continue
        if name in kind.__struct_fields__:
            known[name] = value
        elif value not in _HARMLESS.get(name, ()):
            raise UserError(f"Headrace does not support the field {name}")
    return _convert(known, kind)


def transfer_params_of(fields: dict[str, Any]) -> TransferParams | None:
    """Read this one field, whatever is wrong with the others."""
    wanted = {"kv_transfer_params": fields.get("kv_transfer_params")}
    return _convert(wanted, _WithTransferParams).kv_transfer_params


def _convert(fields: dict[str, Any], kind: type[AnyStruct]) -> AnyStruct:
    try:
        return msgspec.convert(fields, kind, strict=False)  # vLLM takes 4.0 and "4" for 4.
    except msgspec.ValidationError as error:
        raise UserError(str(error).replace("`$.", "`")) from None
