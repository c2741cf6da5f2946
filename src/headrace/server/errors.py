"""Errors in each API's shape, and which exceptions are the client's fault."""

import logging
from typing import Any

from headrace.errors import PromptTooLongError, UserError

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_MAX_MESSAGE_CHARACTERS = 2000  # A message may quote the request, which may be megabytes long.


class ApiError(Exception):
    """An error with the HTTP status that the client is to get. `param` is the field at fault, if one is known."""

    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARACTERS])
        self.status = status
        self.param = param
        self.code = code

    @property
    def openai_body(self) -> dict[str, Any]:
        """As in vLLM, the code is the status unless clients know the error by another."""
        kind = self._type(of_server="server_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code or self.status}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = self._type(of_server="api_error")
        if self.status == 413:
            kind = "request_too_large"
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def _type(self, of_server: str) -> str:
        if self.status >= 500:
            return of_server
        return _ERROR_TYPES.get(self.status, "invalid_request_error")


def as_api_error(error: Exception) -> ApiError:
    """What to tell the client. Only a `UserError` is its own mistake; any other is logged as a fault of ours."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, PromptTooLongError):
        return ApiError(400, str(error), code="context_length_exceeded")
    if isinstance(error, UserError):
        return ApiError(400, str(error))
    logger.error("A request failed", exc_info=error)
    return ApiError(500, f"internal error ({type(error).__name__}); the server's log has the details")
