"""`headrace route`: takes each request to a prefill instance, and then to a decode instance."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

import aiohttp
import msgspec
import uvloop
from aiohttp import web

from headrace.server.config import RouterConfig
from headrace.server.errors import ApiError
from headrace.server.instances import Instance, by_preference, prefix_hashes
from headrace.server.listening import allow_many_connections, bind, url_of
from headrace.server.protocol import MAX_BODY_BYTES, load_object
from headrace.server.responses import DONE, encode, event
from headrace.server.routes import json_response, read_body

logger = logging.getLogger(__name__)

_HEALTH_INTERVAL_S = 1.0
_DRAIN_S = 30
_PASSED_ON = "Authorization", "Content-Type", "X-Request-Id"
_NOT_FOR_PREFILL = {"stream", "stream_options", "n", "max_completion_tokens", "logprobs", "top_logprobs"}
_ASK_TO_HOLD = {"do_remote_decode": True, "do_remote_prefill": False}
_UNREACHABLE = aiohttp.ClientError, TimeoutError


class Router:
    def __init__(self, config: RouterConfig) -> None:
        self._prefill, self._decode = (
            list(map(Instance, config.prefill or ())),
            list(map(Instance, config.decode or ())),
        )
        self._timeout = config.health_timeout
        self._deadlines: dict[Instance, set[asyncio.Timeout]] = defaultdict(set)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors_in_openais_shape], client_max_size=MAX_BODY_BYTES)
        app.add_routes([web.post(path, self._generate) for path in ("/v1/chat/completions", "/v1/completions")])
        app.add_routes([web.post(path, self._pass_on) for path in ("/tokenize", "/detokenize")])
        app.add_routes([web.get(path, self._pass_on) for path in ("/v1/models", "/v1/models/{name:.+}", "/version")])
        app.add_routes([web.get("/health", self._health)])
        app.cleanup_ctx.append(self._watching)
        return app

    async def _watching(self, _: web.Application) -> AsyncIterator[None]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_connect=self._timeout)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            instances = self._prefill + self._decode
            await asyncio.gather(*map(self._check, instances))
            watchers = asyncio.gather(*map(self._watch, instances))
            yield
            watchers.cancel()
            with suppress(asyncio.CancelledError):
                await watchers

    async def _watch(self, instance: Instance) -> None:
        while True:
            await asyncio.sleep(_HEALTH_INTERVAL_S)
            await self._check(instance)

    async def _check(self, instance: Instance) -> None:
        try:
            async with asyncio.timeout(self._timeout), self._session.get(f"{instance.url}/health") as response:
                healthy = response.status == 200
        except TimeoutError:  # It is frozen or cut off, and would leave its requests waiting for ever.
            healthy = False
            for deadline in self._deadlines.pop(instance, ()):
                deadline.reschedule(0)
        except aiohttp.ClientError:
            healthy = False
        if healthy != instance.healthy:
            logger.info("%s is %s", instance.url, "healthy" if healthy else "not healthy")
        instance.healthy = healthy

    @asynccontextmanager
    async def _ask(
        self, instance: Instance, request: web.Request, body: bytes | None, hashes: list[int]
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving closes an unfinished connection, which is how a client's hang-up reaches the instance."""
        headers = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
        url, deadlines = instance.url + request.rel_url.raw_path, self._deadlines[instance]
        with instance.serving(hashes):
            async with asyncio.timeout(None) as deadline:
                deadlines.add(deadline)
                try:
                    async with self._session.request(request.method, url, data=body, headers=headers) as response:
                        yield response
                finally:
                    deadlines.discard(deadline)

    async def _health(self, _: web.Request) -> web.Response:
        if not any(instance.healthy for instance in self._decode):
            raise ApiError(503, "no decode instance is healthy")
        return web.Response()

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        return await self._relay(request, await read_body(request) if request.method == "POST" else None, [])

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            fields = load_object(await read_body(request))
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        fields.pop("kv_transfer_params", None)
        hashes = prefix_hashes(encode([fields.get(name) for name in ("cache_salt", "tools", "messages", "prompt")]))
        # A prompt that is to be scored has to be computed where the response is made.
        scores_prompt = fields.get("prompt_logprobs") is not None or (fields.get("echo") and "logprobs" in fields)
        if not scores_prompt and (params := await self._hold_prompt(request, fields, hashes)):
            fields["kv_transfer_params"] = params
        return await self._relay(request, encode(fields), hashes)

    async def _hold_prompt(self, request: web.Request, fields: dict[str, Any], hashes: list[int]) -> Any:
        """Without parameters, the decode instance computes the prompt itself, or says what is wrong with it."""
        kept = {name: value for name, value in fields.items() if name not in _NOT_FOR_PREFILL}
        body = encode(kept | {"max_tokens": 1, "kv_transfer_params": _ASK_TO_HOLD})
        for instance in by_preference(self._prefill, hashes):
            try:
                async with self._ask(instance, request, body, hashes) as response:
                    if response.status == 200:
                        return msgspec.json.decode(await response.read(), type=dict).get("kv_transfer_params")
                    if response.status < 500 and response.status != 429:
                        logger.info("%s refused a prompt with status %d", instance.url, response.status)
                        return None
            except (*_UNREACHABLE, msgspec.DecodeError):
                instance.healthy = False
        return None

    async def _relay(self, request: web.Request, body: bytes | None, hashes: list[int]) -> web.StreamResponse:
        """Tries the next decode instance only while the client has been sent nothing."""
        refusal, stream = None, None
        for instance in by_preference(self._decode, hashes):
            try:
                async with self._ask(instance, request, body, hashes) as response:
                    if response.content_type != "text/event-stream":
                        whole = web.Response(
                            body=await response.read(), status=response.status, content_type=response.content_type
                        )
                        if response.status not in (429, 503):
                            return whole
                        refusal = whole
                        continue
                    stream = web.StreamResponse(
                        headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
                    )
                    await _copy_events(response, stream, request)
                    return stream
            except _UNREACHABLE:
                instance.healthy = False
                if stream:
                    with suppress(ConnectionError):
                        await stream.write_eof(event(ApiError(502, "the decode instance failed").body) + DONE)
                    return stream
        if refusal is None:
            raise ApiError(503, "no decode instance is healthy")
        return refusal


async def _copy_events(source: aiohttp.ClientResponse, stream: web.StreamResponse, request: web.Request) -> None:
    """Whole events only, so that an error can follow wherever the source breaks off."""
    held = b""
    with suppress(ConnectionResetError):  # Only writing raises this: the client has gone.
        await stream.prepare(request)
        async for data in source.content.iter_any():
            events, separator, held = (held + data).rpartition(b"\n\n")
            await stream.write(events + separator)


@web.middleware
async def _errors_in_openais_shape(request: web.Request, handler: Any) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return json_response(error.body, error.status)
    except web.HTTPException as error:
        return json_response(ApiError(error.status, error.reason).body, error.status)


def route(config: RouterConfig) -> None:
    """Returns after SIGTERM or SIGINT, once open requests have finished."""
    application = Router(config).application()
    allow_many_connections()
    with closing(bind(config.host, config.port)) as listener:
        web.run_app(
            application,
            sock=listener,
            backlog=4096,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_DRAIN_S,
            print=lambda _: logger.info("Routing at %s", url_of(listener)),
            loop=uvloop.new_event_loop(),
        )
