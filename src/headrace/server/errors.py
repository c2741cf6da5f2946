"""Errors in OpenAI's shape, and which exceptions are the client's fault."""

import logging
from typing import Any

from headrace.errors import UserError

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
    """An error with the HTTP status that the client is to get."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> dict[str, Any]:
        message = str(self)[:_MAX_MESSAGE_CHARACTERS]
        return {"error": {"message": message, "type": self._type, "param": None, "code": self.status}}

    @property
    def _type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return _ERROR_TYPES.get(self.status, "invalid_request_error")


def as_api_error(error: Exception) -> ApiError:
    """What to tell the client. Only a `UserError` is its own mistake; any other is logged as a fault of ours."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, UserError):
        return ApiError(400, str(error))
    logger.error("A request failed", exc_info=error)
    return ApiError(500, f"internal error ({type(error).__name__}); the server's log has the details")
