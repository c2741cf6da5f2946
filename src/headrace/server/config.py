"""The server's own options, from which its flags are derived."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from headrace.errors import UserError
from headrace.frontend.tool_formats import FORMATS

Word = Annotated[str, Meta(min_length=1)]


class ServerConfig(msgspec.Struct, frozen=True, kw_only=True):
    host: Annotated[str, Meta(min_length=1, description="address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="0 picks a free one")] = 8000
    api_key: Annotated[list[Word] | None, Meta(description="every route but /health needs one of these")] = None
    served_model_name: Annotated[list[Word] | None, Meta(description="the model's names in the API")] = None
    chat_template: Annotated[str | None, Meta(description="a Jinja file to use in place of the model's")] = None
    literal_markers: Annotated[
        bool, Meta(description="read turn markers in users' and tools' messages as plain text")
    ] = False
    max_queued_seqs: Annotated[int, Meta(ge=0, description="most sequences that wait; more get a 429")] = 2048
    engine_timeout: Annotated[
        float, Meta(gt=0, description="seconds of silence after which a busy engine counts as stuck")
    ] = 300.0
    shutdown_timeout: Annotated[float, Meta(ge=0, description="seconds that requests get after SIGTERM")] = 30.0
    tool_call_parser: Annotated[
        str | None, Meta(description=f"one of {', '.join(FORMATS)} (default: chosen from the chat template)")
    ] = None
    # vLLM needs these two for what happens here anyway.
    enable_auto_tool_choice: Annotated[bool | None, Meta(description="always on; accepted as vLLM has it")] = None
    reasoning_parser: Annotated[
        Literal["deepseek_r1", "deepseek_v3", "glm45", "qwen3"] | None,
        Meta(description="<think> blocks are always parsed; accepted as vLLM has it"),
    ] = None

    def __post_init__(self) -> None:
        if self.tool_call_parser not in (None, *FORMATS):
            raise UserError(f"tool_call_parser must be one of {', '.join(FORMATS)}")
        if self.enable_auto_tool_choice is False:
            raise UserError('enable_auto_tool_choice is always on; a request can send tool_choice "none"')


class RouterConfig(msgspec.Struct, frozen=True, kw_only=True):
    prefill: Annotated[list[Word] | None, Meta(description="URLs of kv_producer instances")] = None
    decode: Annotated[list[Word] | None, Meta(description="URLs of kv_consumer instances")] = None
    host: Annotated[str, Meta(min_length=1, description="address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="0 picks a free one")] = 8000
    health_timeout: Annotated[
        float, Meta(gt=0, description="seconds without an answer after which an instance's requests are failed")
    ] = 10.0

    def __post_init__(self) -> None:
        if not self.prefill or not self.decode:
            raise UserError("a router needs at least one --prefill URL and one --decode URL")
