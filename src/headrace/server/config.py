"""The server's own options, from which its flags are derived."""

import os
import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from headrace.errors import UserError
from headrace.frontend.tool_formats import FORMAT_ALIASES, FORMATS, PROMPT_PARSERS

Word = Annotated[str, Meta(min_length=1)]
ReasoningParser = Literal[
    "deepseek_r1",
    "deepseek_v3",
    "glm45",
    "glm47",
    "kimi_k2",
    "minimax_m2",
    "minimax_m2_append_think",
    "mistral",
    "openai_gptoss",
    "qwen3",
]

ANY_ORIGIN = "*"
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+")  # "null" is what a page from a file sends


class HttpConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The options that a server and a router share."""

    host: Annotated[str, Meta(min_length=1, description="address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="0 picks a free one")] = 8000
    api_key: Annotated[
        list[Word] | None, Meta(description="every route but /health needs one of these (default: $VLLM_API_KEY)")
    ] = None
    allowed_origins: Annotated[
        str | None, Meta(description='web pages that may call, as a JSON list such as ["https://a.example"] or ["*"]')
    ] = None
    send_timeout: Annotated[
        float, Meta(gt=0, description="seconds after which a client that has stopped reading is cut off")
    ] = 60.0
    public_metrics: Annotated[bool, Meta(description="serve /metrics without the API key")] = False
    enable_log_requests: Annotated[bool, Meta(description="log a line for each request, without its text")] = True
    disable_uvicorn_access_log: Annotated[bool, Meta(description="the same as --no-enable-log-requests")] = False
    disable_access_log_for_endpoints: Annotated[
        str, Meta(description="comma-separated paths whose requests are logged only if they fail")
    ] = "/health,/metrics"
    uvicorn_log_level: Annotated[
        Literal["critical", "error", "warning", "info", "debug", "trace"],
        Meta(description="the lowest level of a request's line: a 4xx is a warning, and a 5xx an error"),
    ] = "info"
    disable_log_stats: Annotated[bool, Meta(description="log no periodic line of load")] = False

    def __post_init__(self) -> None:
        for origin in self.origins:
            if not _ORIGIN.fullmatch(origin):
                raise UserError(f'allowed_origins has {origin!r}; an origin is "*" or SCHEME://HOST[:PORT], no path')

    @property
    def api_keys(self) -> list[str]:
        """The flag's keys, or else the environment's, as in vLLM."""
        if self.api_key:
            return self.api_key
        if key := os.environ.get("VLLM_API_KEY"):
            return [key]
        return []

    @property
    def origins(self) -> set[str]:
        """The allowed origins, in lower case as browsers send them. A single one needs no list around it."""
        if self.allowed_origins is None:
            return set()
        given = self.allowed_origins.strip().lower()
        if not given.startswith("["):
            return {given}
        try:
            return msgspec.json.decode(given, type=set[str])
        except msgspec.DecodeError as error:
            raise UserError(f"allowed_origins must be a JSON list of strings: {error}") from None


class ServerConfig(HttpConfig, frozen=True, kw_only=True):
    served_model_name: Annotated[list[Word] | None, Meta(description="the model's names in the API")] = None
    root_path: Annotated[
        str, Meta(pattern=r"^(/[^\s?#]*)?$", description="a prefix such as /llm, under which the routes answer too")
    ] = ""
    ssl_certfile: Annotated[Word | None, Meta(description="serve HTTPS with this certificate chain, in PEM")] = None
    ssl_keyfile: Annotated[Word | None, Meta(description="its key (default: in the certificate's file)")] = None
    ssl_ca_certs: Annotated[Word | None, Meta(description="the authorities that sign clients' certificates")] = None
    ssl_cert_reqs: Annotated[
        int, Meta(ge=0, le=2, description="a client's certificate is 0: not asked for, 1: optional, 2: required")
    ] = 0
    ssl_ciphers: Annotated[Word | None, Meta(description="OpenSSL's list of ciphers, for TLS 1.2")] = None
    literal_markers: Annotated[
        bool | None,
        Meta(
            description="keep every added token in users' and tools' messages as text, or none, as vLLM does "
            "(default: special tokens and turn markers)"
        ),
    ] = None
    max_queued_seqs: Annotated[int, Meta(ge=0, description="most sequences that wait; more get a 429")] = 2048
    engine_timeout: Annotated[
        float, Meta(gt=0, description="seconds of silence after which a busy engine counts as stuck")
    ] = 300.0
    shutdown_timeout: Annotated[float, Meta(ge=0, description="seconds that requests get after SIGTERM")] = 30.0
    tool_call_parser: Annotated[
        str | None, Meta(description=f"one of {', '.join(FORMATS)} (default: chosen from the chat template)")
    ] = None
    enable_auto_tool_choice: Annotated[bool | None, Meta(description="always on; accepted as vLLM has it")] = None
    reasoning_parser: Annotated[
        ReasoningParser | None,
        Meta(description="parse <think> blocks even if the tokenizer has no tokens for the tags"),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parsers = [*FORMATS, *FORMAT_ALIASES, *PROMPT_PARSERS]
        if self.tool_call_parser not in (None, *parsers):
            raise UserError(f"tool_call_parser must be one of {', '.join(parsers)}")
        if self.enable_auto_tool_choice is False:
            raise UserError('enable_auto_tool_choice is always on; a request can send tool_choice "none"')
