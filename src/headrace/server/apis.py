"""The paths of the APIs, and how each reports an error. A server and a router both need them."""

from typing import Any

from aiohttp import web

from headrace.server.errors import ApiError
from headrace.server.sending import DONE, event, named_event

CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
RESPONSES_PATH = "/v1/responses"
INPUT_TOKENS_PATH = "/v1/responses/input_tokens"
MESSAGES_PATH = "/v1/messages"
COUNT_TOKENS_PATH = "/v1/messages/count_tokens"
HEALTH_PATH = "/health"
METRICS_PATH = "/metrics"
RELEASE_LEASE_PATH = "/release_lease"

ANTHROPIC_VERSION = "Anthropic-Version"
REQUEST_ID = "X-Request-Id"
MAX_REQUEST_ID_LENGTH = 256


def is_anthropic(request: web.Request) -> bool:
    """Whether to answer in Anthropic's shapes. On a path that both APIs have, their clients' header decides."""
    if request.path.startswith((CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH)):
        return False
    return request.path.startswith(MESSAGES_PATH) or ANTHROPIC_VERSION in request.headers


def error_body(request: web.Request, error: ApiError) -> dict[str, Any]:
    return error.anthropic_body if is_anthropic(request) else error.openai_body


def error_events(path: str, error: ApiError, num_events: int = 0) -> bytes:
    """The end of a stream that has failed after this many events."""
    if path == MESSAGES_PATH:
        return named_event(error.anthropic_body)
    if path != RESPONSES_PATH:
        return event(error.openai_body) + DONE
    # The event is documented with these fields, and OpenAI's client raises only if it also has `error`.
    details = error.openai_body["error"]
    documented = {"code": error.code or details["type"], "message": details["message"], "param": error.param}
    return named_event({"type": "error", "sequence_number": num_events, **documented, "error": details})
