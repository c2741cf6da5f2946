"""Errors in OpenAI's shape. A plain ValueError from a request's own checks becomes a 400."""

from typing import Any

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_MAX_MESSAGE = 2000  # A message may quote the request, which may be megabytes long.


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": str(self)[:_MAX_MESSAGE], "type": kind, "param": None, "code": self.status}}
