"""The server's HTTP routes."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST

import headrace
from headrace.errors import UserError
from headrace.server.access import AllowedOrigins, ApiKeys
from headrace.server.admission import Admission
from headrace.server.bodies import BodyReader, load_object
from headrace.server.chat import prepare_chat
from headrace.server.completions import prepare_completion
from headrace.server.config import ServerConfig
from headrace.server.engine_client import EngineClient
from headrace.server.errors import as_api_error
from headrace.server.metrics import Metrics
from headrace.server.middleware import HEALTH_PATH, RELEASE_LEASE_PATH, new_application
from headrace.server.model import ServedModel
from headrace.server.protocol import (
    AnyBody,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
    parse_body,
    transfer_params_of,
)
from headrace.server.responses import Responder
from headrace.server.sending import STREAM_HEADERS, Sender, encode_in_pieces, error_events, json_response
from headrace.server.threads import RequestThreads

AnyGenerationBody = TypeVar("AnyGenerationBody", bound=GenerationBody)
Prepare = Callable[[ServedModel, AnyGenerationBody, Event], Responder]

_BYTES_PER_SEQUENCE = 128  # A sequence takes about as long to prepare as this much of a body.


class Routes:
    def __init__(self, model: ServedModel, engine: EngineClient, metrics: Metrics, config: ServerConfig) -> None:
        options = model.checkpoint.options
        capacity = options.max_num_seqs * options.data_parallel_size + config.max_queued_seqs
        self.admission = Admission(engine, capacity)
        self._model = model
        self._engine = engine
        self._metrics = metrics
        self._keys = ApiKeys(config.api_keys)
        self._origins = AllowedOrigins(config.origins)
        self._bodies = BodyReader()
        self._threads = RequestThreads()
        self._sender = Sender(config.send_timeout)

    def application(self) -> web.Application:
        application = new_application(self._keys, self._origins, self._count_response)
        routes = [
            web.post("/v1/chat/completions", partial(self._generate, ChatBody, prepare_chat)),
            web.post("/v1/completions", partial(self._generate, CompletionBody, prepare_completion)),
            web.post("/tokenize", partial(self._answer, TokenizeBody, self._model.tokenize)),
            web.post("/detokenize", partial(self._answer, DetokenizeBody, self._model.detokenize)),
            web.post(RELEASE_LEASE_PATH, self._release_lease),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._show_model),
            web.get(HEALTH_PATH, self._health),
            web.get("/version", self._version),
            web.get("/metrics", self._scrape),
        ]
        application.add_routes(routes)
        return application

    @web.middleware
    async def _count_response(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await handler(request)
        if resource := request.match_info.route.resource:
            self._metrics.responses[resource.canonical, request.method, response.status] += 1
        else:  # A client must not be able to make up labels.
            self._metrics.responses["none", "other", response.status] += 1
        return response

    async def _generate(
        self, kind: type[AnyGenerationBody], prepare: Prepare[AnyGenerationBody], request: web.Request
    ) -> web.StreamResponse:
        arrived_at = time.monotonic()
        with self.admission.open_request():
            responder = await self._prepare(request, kind, prepare)
            responder.generation.arrived_at = arrived_at
            with self._engine.running(responder.generation):
                if responder.streamed:
                    return await self._stream(request, responder)
                await responder.generation.progress()
            return await self._sender.send_json(request, responder.whole())

    async def _prepare(
        self, request: web.Request, kind: type[AnyGenerationBody], prepare: Prepare[AnyGenerationBody]
    ) -> Responder:
        """Read, check and tokenise a request. Even one that finds the queue full is read, to release its lease."""
        async with self._bodies.read(request) as data:
            fields = await self._load(data)
            try:
                body = await self._parse(fields, kind, len(data))
                body.cache_salt = self._keys.salt_prefix(request) + body.cache_salt
                size = len(data) + body.num_sequences * _BYTES_PER_SEQUENCE
                with self.admission.preparing(body.num_sequences):
                    return await self._threads.run_cancellable(size, partial(prepare, self._model, body))
            except BaseException:
                self._decline(fields)
                raise

    async def _load(self, data: bytes) -> dict[str, Any]:
        return await self._threads.run(len(data), partial(load_object, data))

    async def _parse(self, fields: dict[str, Any], kind: type[AnyBody], size: int) -> AnyBody:
        body = await self._threads.run(size, partial(parse_body, fields, kind))
        self._model.check_name(body.model)
        return body

    def _decline(self, fields: dict[str, Any]) -> None:
        """Release the lease of a request that never reaches the engine, which frees its pages on prefill."""
        with suppress(UserError):  # It names no lease that this server may claim.
            if source := self._model.handoff.source_of(transfer_params_of(fields)):
                self._engine.decline(source)

    async def _stream(self, request: web.Request, responder: Responder) -> web.StreamResponse:
        # Until the first token there are no headers, so a failure can still have its status.
        progress = await responder.generation.progress()
        async with self._sender.open(request, STREAM_HEADERS) as writer:
            try:
                while progress:
                    await writer.write_pieces(responder.chunks(progress))
                    progress = await responder.generation.progress()
                ending = responder.ending()
            except Exception as error:
                ending = error_events(as_api_error(error))
            await writer.write(ending)
        return writer.response

    async def _answer(
        self, kind: type[AnyBody], answer: Callable[[AnyBody], dict[str, Any]], request: web.Request
    ) -> web.StreamResponse:
        """Serve a request that does not need the engine."""
        with self.admission.open_request():
            async with self._bodies.read(request) as data:
                fields = await self._load(data)
                body = await self._parse(fields, kind, len(data))
                with self.admission.preparing(num_sequences=0):
                    result = await self._threads.run(len(data), partial(answer, body))
            return await self._sender.send_json(request, encode_in_pieces(result))

    async def _release_lease(self, request: web.Request) -> web.Response:
        """For a router whose client has left between prefill and decode."""
        async with self._bodies.read(request) as data:
            self._decline(await self._load(data))
        return web.Response()

    async def _list_models(self, request: web.Request) -> web.Response:
        cards = [self._model.card(name) for name in self._model.names]
        return json_response({"object": "list", "data": cards})

    async def _show_model(self, request: web.Request) -> web.Response:
        return json_response(self._model.card(request.match_info["name"]))

    async def _health(self, request: web.Request) -> web.Response:
        self.admission.check_serving()  # An engine that has failed is also silent, and this names the cause.
        await self._engine.probe()
        self.admission.check_serving()
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": headrace.__version__})

    async def _scrape(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE_LATEST})
