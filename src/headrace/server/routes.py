"""The server's HTTP routes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any, TypeVar

from aiohttp import web

import headrace
from headrace.errors import UserError
from headrace.server import apis
from headrace.server.access import ApiKeys
from headrace.server.admission import Admission
from headrace.server.bodies import BodyReader, load_object
from headrace.server.chat import prepare_chat
from headrace.server.completions import prepare_completion
from headrace.server.config import ServerConfig
from headrace.server.engine_client import EngineClient
from headrace.server.errors import as_api_error
from headrace.server.fields import FieldReader
from headrace.server.load_log import log_load
from headrace.server.messages_api.request import CountTokensBody, MessagesBody
from headrace.server.messages_api.response import count_tokens, prepare_message
from headrace.server.metrics import Metrics
from headrace.server.middleware import new_application
from headrace.server.model import ServedModel
from headrace.server.protocol import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerationBody,
    TokenizeBody,
    transfer_params_of,
)
from headrace.server.request_log import RECORD
from headrace.server.responder import Responder
from headrace.server.responses_api.request import ResponsesBody
from headrace.server.responses_api.response import count_input_tokens, prepare_response
from headrace.server.sending import STREAM_HEADERS, Sender, encode_in_pieces, json_response
from headrace.server.threads import RequestThreads

AnyBody = TypeVar("AnyBody", bound=Body)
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
        self._config = config
        self._bodies = BodyReader()
        self._fields = FieldReader()
        self._threads = RequestThreads()
        self._sender = Sender(config.send_timeout)

    def application(self) -> web.Application:
        application = new_application(self._config, self._keys, self._metrics.http)
        routes = [
            web.post(apis.CHAT_PATH, partial(self._generate, ChatBody, prepare_chat)),
            web.post(apis.COMPLETIONS_PATH, partial(self._generate, CompletionBody, prepare_completion)),
            web.post(apis.RESPONSES_PATH, partial(self._generate, ResponsesBody, prepare_response)),
            web.post(apis.MESSAGES_PATH, partial(self._generate, MessagesBody, prepare_message)),
            web.post(apis.INPUT_TOKENS_PATH, partial(self._answer, ResponsesBody, count_input_tokens)),
            web.post(apis.COUNT_TOKENS_PATH, partial(self._answer, CountTokensBody, count_tokens)),
            web.post("/tokenize", partial(self._answer, TokenizeBody, ServedModel.tokenize)),
            web.post("/detokenize", partial(self._answer, DetokenizeBody, ServedModel.detokenize)),
            web.post(apis.RELEASE_LEASE_PATH, self._release_lease),
            web.get("/v1/models", self._list_models),
            web.get("/v1/models/{name:.+}", self._show_model),
            web.get(apis.HEALTH_PATH, self._health),
            web.get("/version", self._version),
        ]
        application.add_routes(routes)
        if not self._config.disable_log_stats:
            log_load(application, self._metrics.describe_load)
        return application

    async def _generate(
        self, kind: type[AnyGenerationBody], prepare: Prepare[AnyGenerationBody], request: web.Request
    ) -> web.StreamResponse:
        record = request[RECORD]
        with self.admission.open_request():
            responder = await self._prepare(request, kind, prepare)
            generation = responder.generation
            generation.arrived_at = record.arrived_at
            try:
                with self._engine.running(generation):
                    if generation.streamed:
                        return await self._stream(request, responder)
                    await generation.progress()
            finally:
                record.details |= generation.summary()
            return await self._sender.send_json(request, responder.whole())

    async def _prepare(
        self, request: web.Request, kind: type[AnyGenerationBody], prepare: Prepare[AnyGenerationBody]
    ) -> Responder:
        """Read, check and tokenise a request. Even one that finds the queue full is read, to release its lease."""
        async with self._bodies.read(request) as data:
            fields = await self._load(data)
            record = request[RECORD]
            record.offer_id(fields.get("request_id"))
            try:
                body = await self._parse(fields, kind, len(data))
                body.cache_salt = self._keys.salt_prefix(request) + body.cache_salt
                if record.has_given_id or not body.request_id:
                    body.request_id = record.id
                size = len(data) + body.num_sequences * _BYTES_PER_SEQUENCE
                with self.admission.preparing(body.num_sequences):
                    return await self._threads.run_cancellable(size, partial(prepare, self._model, body))
            except BaseException:
                self._decline(fields)
                raise

    async def _load(self, data: bytes) -> dict[str, Any]:
        return await self._threads.run(len(data), partial(load_object, data))

    async def _parse(self, fields: dict[str, Any], kind: type[AnyBody], size: int) -> AnyBody:
        body = await self._threads.run(size, partial(self._fields.parse, fields, kind))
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
                await writer.write_pieces(responder.ending())
            except Exception as error:
                failure = as_api_error(error)
                request[RECORD].fail(failure)
                await writer.write(responder.failure(failure))
        return writer.response

    async def _answer(
        self, kind: type[AnyBody], answer: Callable[[ServedModel, AnyBody], dict[str, Any]], request: web.Request
    ) -> web.StreamResponse:
        """Serve a request that does not need the engine."""
        with self.admission.open_request():
            async with self._bodies.read(request) as data:
                fields = await self._load(data)
                body = await self._parse(fields, kind, len(data))
                with self.admission.preparing(num_sequences=0):
                    result = await self._threads.run(len(data), partial(answer, self._model, body))
            return await self._sender.send_json(request, encode_in_pieces(result))

    async def _release_lease(self, request: web.Request) -> web.Response:
        """For a router whose client has left between prefill and decode."""
        async with self._bodies.read(request) as data:
            self._decline(await self._load(data))
        return web.Response()

    async def _list_models(self, request: web.Request) -> web.Response:
        names = self._model.names
        if apis.is_anthropic(request):
            cards = list(map(self._model.anthropic_card, names))
            return json_response({"data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]})
        return json_response({"object": "list", "data": list(map(self._model.card, names))})

    async def _show_model(self, request: web.Request) -> web.Response:
        card = self._model.anthropic_card if apis.is_anthropic(request) else self._model.card
        return json_response(card(request.match_info["name"]))

    async def _health(self, request: web.Request) -> web.Response:
        self.admission.check_serving()  # An engine that has failed is also silent, and this names the cause.
        await self._engine.probe()
        self.admission.check_serving()
        return web.Response()

    async def _version(self, request: web.Request) -> web.Response:
        return json_response({"version": headrace.__version__})
