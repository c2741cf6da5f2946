"""Who may call a server or a router: API keys, and the origins of web pages (CORS)."""

import hmac

from aiohttp import hdrs, web

from headrace.server.apis import REQUEST_ID
from headrace.server.config import ANY_ORIGIN
from headrace.server.errors import ApiError

API_KEY_HEADER = "X-Api-Key"  # Anthropic's

_PREFLIGHT_MAX_AGE_S = 600


class ApiKeys:
    """Checks a request's key. Each key is a tenant, with a prefix cache of its own."""

    def __init__(self, keys: list[str]) -> None:
        self._tenants = [tenant_of(key) for key in keys]

    def check(self, request: web.Request) -> None:
        if self._tenants:
            self._find_tenant(request)

    def salt_prefix(self, request: web.Request) -> str:
        """What goes before the request's own `cache_salt`, so that callers with different keys share no page.

        It depends on the key alone, so every server on a pool or in a handoff derives the same one. Nobody without
        the key can write it into a salt. With no keys it is empty, and pages are shared with `LLM`.
        """
        if not self._tenants:
            return ""
        return f"{self._find_tenant(request)}:"

    def _find_tenant(self, request: web.Request) -> str:
        for tenant in map(tenant_of, keys_of(request)):
            # Digests have one length and all are compared, so the time taken shows nothing of a key.
            matches = [hmac.compare_digest(tenant, known) for known in self._tenants]
            if any(matches):
                return tenant
        raise ApiError(401, "this server needs its API key, sent as `Authorization: Bearer KEY` or `x-api-key: KEY`")


def keys_of(request: web.Request) -> list[str]:
    """The keys that a request offers. Anthropic's clients may send two, of which one is meant for another server."""
    keys = []
    scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
    if scheme.lower() == "bearer":
        keys.append(token)
    if API_KEY_HEADER in request.headers:
        keys.append(request.headers[API_KEY_HEADER])
    return keys


def tenant_of(key: str) -> str:
    """A digest of the key. Stored pool entries are found by it, so it must not change."""
    return hmac.digest(key.encode(errors="surrogateescape"), b"headrace cache salt", "sha256").hex()


class AllowedOrigins:
    """Keeps web pages out unless they are listed. Browsers send an `Origin` with each POST, and other clients none.

    An origin that matches `Host` is no exception, since a page can point its own name at this machine.
    """

    def __init__(self, origins: set[str]) -> None:
        self._origins = origins

    def check(self, request: web.Request) -> None:
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and not self._admits(origin):
            raise ApiError(403, f"web pages from {origin!a} may not call this server; see --allowed-origins")

    async def add_cors_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """Let an admitted page read the response, which may be an error or a stream."""
        if not self._origins:
            return
        response.headers[hdrs.VARY] = hdrs.ORIGIN
        origin = request.headers.get(hdrs.ORIGIN)
        if origin is not None and self._admits(origin):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = f"{REQUEST_ID}, {hdrs.RETRY_AFTER}"

    def _admits(self, origin: str) -> bool:
        return origin.isascii() and (ANY_ORIGIN in self._origins or origin.lower() in self._origins)


def is_preflight(request: web.Request) -> bool:
    """Whether a browser is asking if it may make a request. It sends no key with the question."""
    return (
        request.method == hdrs.METH_OPTIONS
        and hdrs.ORIGIN in request.headers
        and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
    )


def preflight_response(request: web.Request) -> web.Response:
    # By name, since a browser does not take "*" to cover Authorization.
    wanted_headers = request.headers.get(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, "")
    headers = {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, POST",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: wanted_headers.encode("ascii", errors="ignore").decode(),
        hdrs.ACCESS_CONTROL_MAX_AGE: str(_PREFLIGHT_MAX_AGE_S),
    }
    return web.Response(headers=headers)
