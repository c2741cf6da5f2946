"""The HTTP routes, and who is let in."""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

import headrace
from headrace.server import protocol
from headrace.server.config import ServerConfig
from headrace.server.engine_client import SHUTTING_DOWN, EngineClient
from headrace.server.errors import ApiError
from headrace.server.metrics import Metrics
from headrace.server.model import ServedModel
from headrace.server.protocol import MAX_BODY_BYTES, AnyBody
from headrace.server.responses import DONE, Responder, encode, event

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A thread costs more than a small request's preparation, but anything slow must leave the event loop free.
_SMALL_BODY_BYTES = 2048
_GRAMMAR_FIELDS = ("structured_outputs", "response_format", "tools")
_BODY_TIMEOUT_S = 120  # A request holds a place in the queue while its body arrives.
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Routes:
    def __init__(self, model: ServedModel, engine: EngineClient, metrics: Metrics, config: ServerConfig) -> None:
        self._model, self._engine, self._metrics = model, engine, metrics
        self._keys = [_digest(key) for key in config.api_key or ()]
        options = model.checkpoint.options
        self._capacity = options.max_num_seqs * options.data_parallel_size + config.max_queued_seqs
        # Apart, so that slow grammars cannot take every thread.
        self._threads, self._grammar_threads = ThreadPoolExecutor(16, "request"), ThreadPoolExecutor(16, "grammar")
        self._open_requests = 0
        self._draining = False
        self._idle = asyncio.Event()

    def application(self) -> web.Application:
        model, app = self._model, web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._generating(protocol.ChatBody, model.chat)),
                web.post("/v1/completions", self._generating(protocol.CompletionBody, model.complete)),
                web.post("/tokenize", self._answering(protocol.TokenizeBody, model.tokenize)),
                web.post("/detokenize", self._answering(protocol.DetokenizeBody, model.detokenize)),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._one_model),
                web.get("/health", self._health),
                web.get("/version", self._version),
                web.get("/metrics", self._scrape),
            ]
        )
        return app

    async def drain(self) -> None:
        """Refuse new work, and return when the last open request has ended."""
        self._draining = True
        while self._open_requests:
            self._idle.clear()
            await self._idle.wait()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._keys and request.path != "/health":
                self._check_key(request.headers.get("Authorization", ""))
            response = await (self._admit(request, handler) if request.method == "POST" else handler(request))
        except ApiError as error:
            response = json_response(error.body, error.status)
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {request.raw_path!a}"
            response = json_response(ApiError(error.status, message).body, error.status)
        except Exception as error:
            response = json_response(_unexpected(error).body, 500)
        resource = request.match_info.route.resource
        labels = (resource.canonical, request.method) if resource else ("none", "other")
        self._metrics.responses[*labels, response.status] += 1
        return response

    def _check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        given = _digest(key)  # Digests have one length, so the time taken shows nothing of a key's.
        if not sum(hmac.compare_digest(given, known) for known in self._keys) or scheme.lower() != "bearer":
            raise ApiError(401, "this server needs its API key, sent as `Authorization: Bearer KEY`")

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._check_serving()
        self._check_room(self._open_requests + 1)
        self._open_requests += 1
        try:
            return await handler(request)
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self._idle.set()

    def _check_serving(self) -> None:
        self._engine.check_alive()
        if self._draining:
            raise ApiError(503, SHUTTING_DOWN)

    def _check_room(self, sequences: int) -> None:
        if sequences > self._capacity:
            raise ApiError(429, f"the queue is full: this server holds {self._capacity} sequences; try again soon")

    async def _prepare(self, request: web.Request, kind: type[AnyBody], work: Callable[[AnyBody], T]) -> T:
        data = await read_body(request)
        try:
            is_small = len(data) <= _SMALL_BODY_BYTES
            body = protocol.parse_body(data, kind) if is_small else await self._aside(protocol.parse_body, data, kind)
            with self._declining_on_error(body):
                self._model.check_name(body.model)
                if any(getattr(body, name, None) for name in _GRAMMAR_FIELDS):
                    return await asyncio.wrap_future(self._grammar_threads.submit(work, body))
                return work(body) if is_small else await self._aside(work, body)
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        except RecursionError:
            raise ApiError(400, "a schema is nested, or refers to itself, too deeply") from None

    @contextmanager
    def _declining_on_error(self, body: protocol.Body) -> Iterator[None]:
        """A refused request should not keep its prompt's pages on the prefill instance."""
        source = self._model.handoff.source_of(getattr(body, "kv_transfer_params", None))
        try:
            yield
        except BaseException:
            if source:
                self._engine.decline(source)
            raise

    def _aside(self, work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._threads.submit(work, *arguments))

    def _answering(self, kind: type[AnyBody], answer: Callable[[AnyBody], Any]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            return json_response(await self._prepare(request, kind, answer))

        return handle

    def _generating(self, kind: type[AnyBody], prepare: Callable[[AnyBody], Responder]) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            self._check_room(len(self._engine.live) + 1)  # before any work is done for it
            arrived_at, responder = time.monotonic(), await self._prepare(request, kind, prepare)
            generation = responder.generation
            generation.arrived_at = arrived_at
            if generation.unfinished > self._capacity:
                raise ApiError(400, f"{generation.unfinished} choices are more than the queue's {self._capacity}")
            self._check_room(len(self._engine.live) + generation.unfinished)
            with self._engine.running(generation):
                if responder.streamed:
                    return await self._stream(request, responder)
                await generation.progress()
            body = await self._aside(responder.whole) if responder.has_logprobs else responder.whole()
            return web.Response(body=body, content_type="application/json")

        return handle

    async def _stream(self, request: web.Request, responder: Responder) -> web.StreamResponse:
        # Until the first token there are no headers, so a failure can still have its status.
        first = await responder.generation.progress()  # It brings the prompt's logprobs, which can be many.
        chunks = await self._aside(responder.chunks, first) if responder.scores_prompt else responder.chunks(first)
        response = web.StreamResponse(headers=_STREAM_HEADERS)
        try:
            await response.prepare(request)
            while chunks:
                await response.write(chunks)
                chunks = responder.chunks(await responder.generation.progress())
            last = responder.ending()
        except ConnectionError:  # The client has gone.
            return response
        except Exception as error:
            last = event((error if isinstance(error, ApiError) else _unexpected(error)).body) + DONE
        with suppress(ConnectionError):
            await response.write_eof(last)
        return response

    async def _models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": [self._model.card(name) for name in self._model.names]})

    async def _one_model(self, request: web.Request) -> web.Response:
        return json_response(self._model.card(request.match_info["name"]))

    async def _health(self, request: web.Request) -> web.Response:
        await self._engine.probe()
        self._check_serving()
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": headrace.__version__})

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})


async def read_body(request: web.Request) -> bytes:
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_S):
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_BODY_TIMEOUT_S} s") from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise ApiError(400, f"the body could not be read: {error}") from None


def json_response(data: Any, status: int = 200) -> web.Response:
    return web.Response(body=encode(data), status=status, content_type="application/json")


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="surrogateescape")).digest()


def _unexpected(error: Exception) -> ApiError:
    logger.error("A request failed", exc_info=error)
    return ApiError(500, f"internal error ({type(error).__name__}); the server's log has the details")
