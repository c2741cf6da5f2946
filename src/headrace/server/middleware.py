"""What a server and a router both do around every handler: check the caller, shape errors, log and count."""

import asyncio
import logging
import time

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from headrace.server.access import AllowedOrigins, ApiKeys, is_preflight, preflight_response
from headrace.server.apis import HEALTH_PATH, METRICS_PATH, REQUEST_ID, error_body
from headrace.server.config import HttpConfig
from headrace.server.errors import ApiError, as_api_error
from headrace.server.http_metrics import HttpMetrics
from headrace.server.request_log import RECORD, RequestLog, RequestRecord
from headrace.server.sending import CLIENT_GONE, json_response

TRY_AGAIN = (429, 503)
_RETRY_AFTER_S = 1


def new_application(config: HttpConfig, keys: ApiKeys, metrics: HttpMetrics) -> web.Application:
    """An application with the shared middleware, and the route for metrics."""
    origins = AllowedOrigins(config.origins)
    log = RequestLog(config)
    open_paths = {HEALTH_PATH}
    if config.public_metrics:
        open_paths.add(METRICS_PATH)

    @web.middleware
    async def record_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        record = request[RECORD] = RequestRecord(request)
        status = CLIENT_GONE
        try:
            response = await handler(request)
            status = response.status
            return response
        except asyncio.CancelledError:
            record.cause = "the connection closed before the response ended"
            raise
        finally:
            seconds = time.monotonic() - record.arrived_at
            metrics.count(request, status, seconds)
            log.write(request, status, seconds)

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        origins.check(request)
        if is_preflight(request):
            return preflight_response(request)
        if request.path not in open_paths:
            keys.check(request)
        return await handler(request)

    application = web.Application(middlewares=[record_request, _report_errors, check_access])
    application.router.add_get(METRICS_PATH, metrics.scrape)
    application.on_response_prepare.append(_add_headers)
    application.on_response_prepare.append(origins.add_cors_headers)
    logging.getLogger("aiohttp.server").addFilter(_is_not_malformed_http)
    return application


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if record := request.get(RECORD):  # aiohttp refuses an unknown `Expect` before any middleware runs.
        response.headers[REQUEST_ID] = record.id
    if response.status in TRY_AGAIN:
        response.headers[hdrs.RETRY_AFTER] = str(_RETRY_AFTER_S)


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        failure = ApiError(error.status, f"{error.reason}: {request.method} {request.raw_path!a}", cause=error.reason)
    except Exception as error:
        failure = as_api_error(error)
        # The frames hold the request's data, and this one would keep them in a cycle until a full collection.
        failure.__traceback__ = None
    request[RECORD].fail(failure)
    return json_response(error_body(request, failure), failure.status)


def _is_not_malformed_http(record: logging.LogRecord) -> bool:
    """The client gets its 400. A log entry would quote the bad line, which may be the one with the key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
