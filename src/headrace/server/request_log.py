"""Gives each request an id, and logs one line when it ends. The line never holds the request's text."""

import json
import logging
import re
import time
import uuid

from aiohttp import web

from headrace.server.apis import MAX_REQUEST_ID_LENGTH, REQUEST_ID
from headrace.server.config import HttpConfig
from headrace.server.errors import ApiError
from headrace.server.sending import CLIENT_GONE

logger = logging.getLogger(__name__)

_USABLE_ID = re.compile(rf"[ -~]{{1,{MAX_REQUEST_ID_LENGTH}}}")  # It goes back in a header.
_NEEDS_NO_QUOTES = re.compile(r"[\w.,:/+-]+", re.ASCII)
_MAX_VALUE_CHARACTERS = 400


class RequestRecord:
    """What is known of a request so far. Handlers add to `details`."""

    def __init__(self, request: web.Request) -> None:
        self.arrived_at = time.monotonic()
        self.id = uuid.uuid4().hex
        self.has_given_id = False
        self.details: dict[str, object] = {}
        self.error_status: int | None = None  # A stream can fail after its 200 has gone out.
        self.cause: str | None = None
        self.offer_id(request.headers.get(REQUEST_ID))

    def offer_id(self, given: object) -> None:
        """Take the client's first usable id. As in vLLM, the header's comes before the body's."""
        if not self.has_given_id and isinstance(given, str) and _USABLE_ID.fullmatch(given):
            self.id = given
            self.has_given_id = True

    def fail(self, error: ApiError) -> None:
        self.error_status = error.status
        self.cause = error.cause


RECORD = web.RequestKey("record", RequestRecord)


class RequestLog:
    def __init__(self, config: HttpConfig) -> None:
        self._is_on = config.enable_log_requests and not config.disable_uvicorn_access_log
        self._quiet_paths = {path.strip() for path in config.disable_access_log_for_endpoints.split(",")}
        self._lowest_level = logging.getLevelNamesMapping().get(config.uvicorn_log_level.upper(), logging.DEBUG)

    def write(self, request: web.Request, status: int, seconds: float) -> None:
        record = request[RECORD]
        status = record.error_status or status
        level = _level_of(status)
        if not self._is_on or level < self._lowest_level or (status < 400 and request.path in self._quiet_paths):
            return
        fields = {
            "id": record.id,
            "client": request.remote,
            "method": request.method,
            "path": request.rel_url.raw_path,  # The query may hold a key.
            "status": status,
            **record.details,
            "total_s": seconds,
            "cause": record.cause,
        }
        pairs = [f"{name}={_format(value)}" for name, value in fields.items() if value is not None]
        logger.log(level, "Request %s", " ".join(pairs))


def _level_of(status: int) -> int:
    if status >= 500:
        return logging.ERROR
    if status >= 400 and status != CLIENT_GONE:
        return logging.WARNING
    return logging.INFO


def _format(value: object) -> str:
    """A value as one word or as a JSON string, so that a client can add neither a field nor a line."""
    if isinstance(value, float):
        return f"{value:.3f}"
    text = str(value)[:_MAX_VALUE_CHARACTERS]
    if _NEEDS_NO_QUOTES.fullmatch(text):
        return text
    return json.dumps(text)
