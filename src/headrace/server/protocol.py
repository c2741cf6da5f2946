"""The bodies of OpenAI's chat and completions, and of vLLM's routes. `fields.py` deals with any other field."""

import math
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from headrace.errors import UserError
from headrace.sampling_params import SamplingParams, Side, StructuredOutputsParams
from headrace.server.apis import MAX_REQUEST_ID_LENGTH
from headrace.server.fields import Fields, convert
from headrace.server.handoff import TransferParams

MAX_N = 128
MAX_SEQUENCES = 1024  # prompts times n
_MAX_BIAS = 100

TopCount = Annotated[int, Meta(ge=0)]


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(Fields):
    schema: dict[str, Any] = msgspec.field(default_factory=lambda: {"type": "object"})
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # It always is.


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise UserError('json_schema and the type "json_schema" go together')

    @property
    def schema(self) -> dict[str, Any]:
        return (self.json_schema or JsonSchema()).schema


class FunctionName(Fields):
    name: str


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]]


class ToolChoice(Fields):
    type: Literal["function", "allowed_tools"] = "function"
    function: FunctionName | None = None
    allowed_tools: AllowedTools | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise UserError(f'tool_choice of the type "{self.type}" needs the field {self.type}')


class Body(Fields, kw_only=True):
    model: str | None = None


class GenerationBody(Body, kw_only=True):
    """What every API takes, because vLLM adds these to each."""

    stream: bool = False
    request_id: Annotated[str, Meta(max_length=MAX_REQUEST_ID_LENGTH)] | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    kv_transfer_params: TransferParams | None = None
    priority: int = 0
    # The rest are `SamplingParams`' fields, which checks their values.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    @property
    def num_sequences(self) -> int:
        return 1

    @property
    def stop_strings(self) -> list[str]:
        """An empty one, which forms send for a blank, asks for nothing."""
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return list(filter(None, given))

    def shared_fields(self) -> dict[str, Any]:
        """Those of this class, for a body that is translated to another."""
        return {name: getattr(self, name) for name in GenerationBody.__struct_fields__}


class ChoicesBody(GenerationBody, kw_only=True):
    """What chat and completions share."""

    n: Annotated[int, Meta(ge=1, le=MAX_N)] = 1
    max_tokens: int | None = None
    echo: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def num_sequences(self) -> int:
        return self.n

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        fields = {name: getattr(self, name) for name in _SAMPLING_FIELDS}
        fields["stop"] = self.stop_strings
        if self.logit_bias:
            fields["logit_bias"] = {token: _clamped(bias) for token, bias in self.logit_bias.items()}
        if self.top_p == 0:  # OpenAI allows it, and keeps only the likeliest token.
            fields |= {"top_p": 1.0, "top_k": 1}
        if self.response_format and self.response_format.type != "text":
            if self.structured_outputs:
                raise UserError("give response_format or structured_outputs, not both")
            fields["structured_outputs"] = StructuredOutputsParams(json=self.response_format.schema)
        if self.kv_transfer_params and self.kv_transfer_params.do_remote_decode:
            fields["min_tokens"] = 0  # Routers set it, which a grammar would refuse, for a token that they drop.
        return SamplingParams(**fields | overrides)


def _clamped(bias: float) -> float:
    """As in vLLM, whose users ban a token with a bias such as -1000."""
    if abs(bias) > _MAX_BIAS:
        return math.copysign(_MAX_BIAS, bias)
    return bias


_SAMPLING_FIELDS = [name for name in ChoicesBody.__struct_fields__ if name in SamplingParams.__struct_fields__]


class CompletionBody(ChoicesBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopCount | None = None
    add_special_tokens: bool = True
    best_of: int = 1

    def __post_init__(self) -> None:
        if self.best_of > self.n:
            raise UserError("Headrace does not support the field best_of above n: raise n, and pick by logprobs")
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


class ChatBody(ChoicesBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    documents: list[dict[str, Any]] | None = None
    return_prompt_text: bool = False
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def output_limit(self) -> int | None:
        """OpenAI's newer field, or else its older one."""
        if self.max_completion_tokens is None:
            return self.max_tokens
        return self.max_completion_tokens

    @property
    def tool_mode(self) -> Literal["none", "auto", "required"]:
        if isinstance(self.tool_choice, str):
            return self.tool_choice
        if self.tool_choice.allowed_tools:
            return self.tool_choice.allowed_tools.mode
        return "required"

    @property
    def forced_tool(self) -> str | None:
        if isinstance(self.tool_choice, ToolChoice) and self.tool_choice.function:
            return self.tool_choice.function.name
        return None

    def offered_tools(self) -> list[dict[str, Any]]:
        """Those that `tool_choice` allows. The model is shown no others, so that it has no reason to call one."""
        tools = self.tools or []
        if isinstance(self.tool_choice, str) or not self.tool_choice.allowed_tools:
            return tools
        allowed = set(map(_name_of, self.tool_choice.allowed_tools.tools))
        if unknown := allowed.difference(map(_name_of, tools)):
            raise UserError(f"tool_choice allows {min(unknown)!r}, which is not among the tools")
        return [tool for tool in tools if _name_of(tool) in allowed]


def _name_of(tool: dict[str, Any]) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise UserError("with allowed_tools, every tool must be a function with a name")


class TokenizeBody(Body, kw_only=True):
    hints: ClassVar[frozenset[str]] = frozenset(ChatBody.__struct_fields__)  # Clients count a whole chat's body.

    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def as_chat(self) -> ChatBody:
        shared = {name: getattr(self, name) for name in self.__struct_fields__ if name in ChatBody.__struct_fields__}
        shared["add_special_tokens"] = bool(self.add_special_tokens)
        return ChatBody(**shared)


class DetokenizeBody(Body, kw_only=True):
    tokens: list[int]


class _WithTransferParams(Struct):
    kv_transfer_params: TransferParams | None = None


def transfer_params_of(fields: dict[str, Any]) -> TransferParams | None:
    """Read this one field, whatever is wrong with the others."""
    wanted = {"kv_transfer_params": fields.get("kv_transfer_params")}
    return convert(wanted, _WithTransferParams).kv_transfer_params
