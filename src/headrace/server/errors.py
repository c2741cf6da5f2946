"""Errors in each API's shape, and which exceptions are the client's fault."""

import logging
import re
import traceback
from pathlib import Path
from typing import Any

from headrace.errors import PromptTooLongError, UserError
from headrace.logs import stack_without_messages
from headrace.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

SHUTTING_DOWN = "the server is shutting down"

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_MAX_MESSAGE_CHARACTERS = 2000  # A message may quote the request, which may be megabytes long.
_QUOTING_STATUSES = (400, 404)


class ApiError(Exception):
    """An error with the HTTP status that the client is to get. `param` is the field at fault, if one is known.

    The message is for the client. `cause` is for the log, and must hold nothing of the request.
    """

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None, cause: str | None = None
    ) -> None:
        super().__init__(message[:_MAX_MESSAGE_CHARACTERS])
        self.status = status
        self.param = param
        self.code = code
        self.cause = cause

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


class FieldError(UserError):
    """A body that does not match its type. `fields` are those of the type that the message names."""

    def __init__(self, message: str, *, fields: list[str]) -> None:
        super().__init__(message)
        self.fields = fields


def as_api_error(error: Exception) -> ApiError:
    """What to tell the client. Only a `UserError` is its own mistake; any other is logged as a fault of ours."""
    if isinstance(error, ApiError):
        if error.cause is None and error.status in _QUOTING_STATUSES:
            error.cause = _without_quotes(error, param=error.param)
        error.cause = error.cause or str(error)
        return error
    if isinstance(error, PromptTooLongError):  # Its message has only numbers of the request.
        return ApiError(400, str(error), code="context_length_exceeded", cause=str(error))
    if isinstance(error, FieldError):
        return ApiError(400, str(error), cause=f"missing or invalid: {', '.join(error.fields) or 'a field'}")
    if isinstance(error, UserError):
        return ApiError(400, str(error), cause=_without_quotes(error))
    logger.error("A request failed with %s", stack_without_messages(error))
    summary = f"internal error ({type(error).__name__})"
    return ApiError(500, f"{summary}; the server's log has the details", cause=summary)


def _without_quotes(error: Exception, param: str | None = None) -> str:
    """A raised error's message with only our own words left in it, and the place that raised it.

    A template, a grammar or a library can quote a request in any form, so the quotes cannot be searched for.
    What is kept are the names of fields, and the phrases that are written out in the function that raised.
    """
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    phrases = [each for each in frame.f_code.co_consts if isinstance(each, str) and " " in each.strip()]
    patterns = [re.escape(phrase) for phrase in sorted(phrases, key=len, reverse=True)]
    patterns += [rf"\b{re.escape(name)}\b" for name in (*SamplingParams.__struct_fields__, param) if name]
    # The pieces alternate between what is unknown and what has matched.
    pieces = re.split(f"({'|'.join(patterns)})", str(error)[:_MAX_MESSAGE_CHARACTERS])
    pieces[::2] = ["..." if unknown else "" for unknown in pieces[::2]]
    return f"{''.join(pieces)} ({Path(frame.f_code.co_filename).name}:{line})"
