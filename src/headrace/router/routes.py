"""The router's HTTP routes. A request goes to a replica, or to a prefill instance and then a decode instance."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import aiohttp
import msgspec
from aiohttp import hdrs, web

from headrace.router.config import RouterConfig
from headrace.router.handshake import Handshake
from headrace.router.health import HealthChecker
from headrace.router.instances import UNREACHABLE, Instance, by_preference
from headrace.router.metrics import RouterMetrics
from headrace.router.replies import Reply
from headrace.server import apis
from headrace.server.access import API_KEY_HEADER, ApiKeys, keys_of
from headrace.server.bodies import BodyReader
from headrace.server.errors import ApiError
from headrace.server.http_metrics import HttpMetrics
from headrace.server.load_log import log_load
from headrace.server.middleware import TRY_AGAIN, new_application
from headrace.server.request_log import RECORD
from headrace.server.sending import Sender
from headrace.server.threads import RequestThreads

logger = logging.getLogger(__name__)

_PASSED_ON = (hdrs.AUTHORIZATION, API_KEY_HEADER, hdrs.CONTENT_TYPE, apis.ANTHROPIC_VERSION)


class Router:
    def __init__(self, config: RouterConfig) -> None:
        self._config = config
        self._prefill = [Instance(url, "prefill") for url in config.prefill or ()]
        # A replica is a decode instance that never gets a lease.
        self._decode = [Instance(url, "decode") for url in config.decode or ()]
        self._decode += [Instance(url, "replica") for url in config.worker_urls or ()]
        self._none_healthy = f"no {self._decode[0].role} instance is healthy"
        self._bodies = BodyReader()
        self._threads = RequestThreads()
        self._sender = Sender(config.send_timeout)
        self._releases: set[asyncio.Task[None]] = set()

    def application(self) -> web.Application:
        metrics = RouterMetrics(self._prefill + self._decode)
        http_metrics = HttpMetrics(labels={})
        http_metrics.registry.register(metrics)
        application = new_application(self._config, ApiKeys(self._config.api_keys), http_metrics)
        routes = [
            web.post(apis.CHAT_PATH, self._generate),
            web.post(apis.COMPLETIONS_PATH, self._generate),
            web.post(apis.RESPONSES_PATH, self._generate),
            web.post(apis.MESSAGES_PATH, self._generate),
            web.post(apis.INPUT_TOKENS_PATH, self._pass_on),
            web.post(apis.COUNT_TOKENS_PATH, self._pass_on),
            web.post("/tokenize", self._pass_on),
            web.post("/detokenize", self._pass_on),
            web.get("/v1/models", self._pass_on),
            web.get("/v1/models/{name:.+}", self._pass_on),
            web.get("/version", self._pass_on),
            web.get(apis.HEALTH_PATH, self._health),
        ]
        application.add_routes(routes)
        application.cleanup_ctx.append(self._connected)
        if not self._config.disable_log_stats:
            log_load(application, metrics.describe_load)
        return application

    async def _connected(self, _: web.Application) -> AsyncIterator[None]:
        """Keep a session open, and check every instance's health, while the application runs."""
        timeout = self._config.health_timeout
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=timeout),
        )
        async with self._session:
            checkers = [HealthChecker(instance, self._session, timeout) for instance in self._prefill + self._decode]
            await asyncio.gather(*(checker.check() for checker in checkers))
            watching = asyncio.gather(*(checker.watch() for checker in checkers))
            yield
            watching.cancel()
            with suppress(asyncio.CancelledError):
                await watching
            await asyncio.gather(*self._releases)

    async def _health(self, _: web.Request) -> web.Response:
        if not by_preference(self._decode):
            raise ApiError(503, self._none_healthy)
        return web.Response()

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        """Let any decode instance answer."""
        async with self._bodies.read(request) as body:
            for instance in by_preference(self._decode):
                with suppress(*UNREACHABLE):
                    async with self._ask(instance, request, body) as reply:
                        if reply.status != 503:
                            return await reply.relay(request, self._sender)
        raise ApiError(503, self._none_healthy)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        """Try each decode instance in turn, for as long as the client has been sent nothing."""
        handshake = await self._read(request)
        request[RECORD].offer_id(handshake.request_id)
        refusal = None
        lease = None
        untried = list(self._decode)
        try:
            while by_preference(untried):
                if handshake.needs_prefill and not lease:
                    lease = await self._hold_prompt(request, handshake)
                # Chosen only now, since loads and health change during a prefill.
                if not (candidates := by_preference(untried, handshake.hashes)):
                    break
                instance = candidates[0]
                untried.remove(instance)
                body = handshake.decode_body(lease)
                with suppress(*UNREACHABLE):
                    async with self._ask(instance, request, body, hashes=handshake.hashes) as reply:
                        lease = None  # An instance that answers has either used the lease or released it.
                        if reply.status not in TRY_AGAIN:
                            return await reply.relay(request, self._sender)
                        refusal = await reply.whole()
        finally:
            if lease:
                self._release_later(request, lease)
        if refusal is None:
            raise ApiError(503, self._none_healthy)
        request[RECORD].cause = "every healthy instance is full or stopping"
        return refusal

    async def _read(self, request: web.Request) -> Handshake:
        async with self._bodies.read(request) as data:
            return await self._threads.run(len(data), partial(Handshake, data, request.path, keys_of(request)))

    async def _hold_prompt(self, request: web.Request, handshake: Handshake) -> Any:
        """Have a prefill instance compute the prompt, and return the `kv_transfer_params` that name its lease.

        Without them, the decode instance computes the prompt itself, or says what is wrong with it.
        """
        body = handshake.prefill_body()
        for instance in by_preference(self._prefill, handshake.hashes):
            with suppress(*UNREACHABLE, msgspec.DecodeError):
                async with self._ask(instance, request, body, hashes=handshake.hashes) as reply:
                    if reply.status == 200:
                        return msgspec.json.decode(await reply.read(), type=dict).get("kv_transfer_params")
                    if reply.status < 500 and reply.status not in TRY_AGAIN:
                        logger.info("%s refused a prompt with status %d", instance.name, reply.status)
                        return None
        return None

    def _release_later(self, request: web.Request, lease: Any) -> None:
        """Free a prompt's pages, in a task that outlives the handler of a client that has left."""
        task = asyncio.create_task(self._release(_headers_of(request), lease))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)

    async def _release(self, headers: dict[str, str], lease: Any) -> None:
        """Only a decode instance can reach the prefill instance's side channel. If none does, the lease expires."""
        body = {"kv_transfer_params": lease}
        for instance in by_preference(self._decode):
            with suppress(*UNREACHABLE):
                async with (
                    asyncio.timeout(self._config.health_timeout),
                    self._session.post(instance.url + apis.RELEASE_LEASE_PATH, json=body, headers=headers),
                ):
                    return

    @asynccontextmanager
    async def _ask(
        self, instance: Instance, request: web.Request, body: bytes, *, hashes: Sequence[int] = ()
    ) -> AsyncIterator[Reply]:
        """Send an instance the client's request with this body. Raises one of UNREACHABLE if the instance fails.

        Leaving closes an unfinished connection, which is how a client's hang-up reaches the instance.
        """
        url = instance.url + request.rel_url.raw_path
        headers = _headers_of(request)
        with instance.serving(hashes):
            async with instance.awaited():
                response = await self._session.request(request.method, url, data=body or None, headers=headers)
            async with response:
                yield Reply(instance, response)


def _headers_of(request: web.Request) -> dict[str, str]:
    """The client's headers that an instance needs, and the id under which both log the request."""
    headers: dict[str, str] = {name: request.headers[name] for name in _PASSED_ON if name in request.headers}
    return headers | {apis.REQUEST_ID: request[RECORD].id}
