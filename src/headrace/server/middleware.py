"""What a server and a router both do around every handler: check the caller, and give errors their API's shape."""

import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from headrace.server.access import AllowedOrigins, ApiKeys, is_preflight, preflight_response
from headrace.server.apis import error_body
from headrace.server.errors import ApiError, as_api_error
from headrace.server.sending import json_response

HEALTH_PATH = "/health"
RELEASE_LEASE_PATH = "/release_lease"


def new_application(keys: ApiKeys, origins: AllowedOrigins, *outer: Middleware) -> web.Application:
    """An application with the shared middleware. Any `outer` middleware sees errors as responses."""

    @web.middleware
    async def check_access(request: web.Request, handler: Handler) -> web.StreamResponse:
        origins.check(request)
        if is_preflight(request):
            return preflight_response(request)
        if request.path != HEALTH_PATH:
            keys.check(request)
        return await handler(request)

    application = web.Application(middlewares=[*outer, _report_errors, check_access])
    application.on_response_prepare.append(origins.add_cors_headers)
    logging.getLogger("aiohttp.server").addFilter(_is_not_malformed_http)
    return application


@web.middleware
async def _report_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:
        failure = ApiError(error.status, f"{error.reason}: {request.method} {request.raw_path!a}")
    except Exception as error:
        failure = as_api_error(error)
        # The frames hold the request's data, and this one would keep them in a cycle until a full collection.
        failure.__traceback__ = None
    return json_response(error_body(request, failure), failure.status)


def _is_not_malformed_http(record: logging.LogRecord) -> bool:
    """The client gets its 400. A log entry would quote the bad line, which may be the one with the key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
