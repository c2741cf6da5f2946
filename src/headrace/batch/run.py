"""Answers a batch's requests with the server's own code, and an engine in this process."""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Any

import msgspec

from headrace.batch.files import BatchRequest, Results, partial_path_of, read_requests
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine import Engine
from headrace.errors import UserError
from headrace.frontend.local_engine import open_checkpoint
from headrace.frontend.output_processor import Choice
from headrace.progress import progress_bar
from headrace.server import apis
from headrace.server.bodies import load_object
from headrace.server.chat import prepare_chat
from headrace.server.completions import prepare_completion
from headrace.server.config import ServerConfig
from headrace.server.errors import ApiError, as_api_error
from headrace.server.fields import FieldReader
from headrace.server.generation import error_of
from headrace.server.model import ServedModel
from headrace.server.protocol import ChatBody, CompletionBody
from headrace.server.responder import Responder
from headrace.server.responses_api.request import ResponsesBody
from headrace.server.responses_api.response import prepare_response

logger = logging.getLogger(__name__)

_ENDPOINTS: dict[str, tuple[Any, Callable[..., Responder]]] = {
    apis.CHAT_PATH: (ChatBody, prepare_chat),
    apis.COMPLETIONS_PATH: (CompletionBody, prepare_completion),
    apis.RESPONSES_PATH: (ResponsesBody, prepare_response),
}
_PROGRESS_LINES = 20  # in the log, which is all that shows away from a terminal

Answer = tuple[BatchRequest, int, bytes]  # with its status and its body


def run_batch(input_path: Path, output_path: Path, *, options: EngineConfig, config: ServerConfig) -> None:
    requests = read_requests(input_path)
    for written in (output_path, partial_path_of(output_path)):
        if written.exists() and written.samefile(input_path):
            raise UserError(f"the output would overwrite the input, {input_path}")
    checkpoint = open_checkpoint(options)
    model = ServedModel(checkpoint, config)
    with closing(Results(output_path, requests, _settings(model, config))) as results:
        if len(results):
            logger.info("%d of %d results are kept from an earlier run", len(results), len(requests))
        try:
            if remaining := [request for request in requests if not results.has(request)]:
                _run(model, remaining, results)
        except BaseException:
            if len(results):
                logger.warning("%d results are in %s; the same command goes on", len(results), results.partial_path)
            raise
        results.finish()
    logger.info("Wrote %d results to %s; %d of them are errors", len(requests), output_path, results.num_failed)


def _settings(model: ServedModel, config: ServerConfig) -> bytes:
    """What bears on the answers. A run that has run out of memory can go on with other sizes or another layout."""
    checkpoint = model.checkpoint
    options = checkpoint.options
    of_model = [str(checkpoint.folder.resolve()), checkpoint.raw_config, _weight_stamps(checkpoint)]
    precision = [options.dtype, options.quantization, options.kv_cache_dtype]
    of_prompts = [options.tokenizer, options.tokenizer_revision, config.literal_markers]
    of_chat = [model.chat_template, options.default_chat_template_kwargs]
    of_replies = [checkpoint.generation, model.names, config.tool_call_parser, config.reasoning_parser]
    return msgspec.json.encode([of_model, precision, of_prompts, of_chat, of_replies])


def _weight_stamps(checkpoint: Checkpoint) -> list[object]:
    """Tells apart the weights that one path has stood for, since a trainer saves over its last checkpoint."""
    options = checkpoint.options
    if options.load_format == "dummy":
        return ["dummy", options.dummy_weights_seed]
    if not checkpoint.is_local:  # The hub's folder is named after its commit.
        return []
    statuses = [file.stat() for file in sorted(checkpoint.weight_files())]
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def _run(model: ServedModel, requests: list[BatchRequest], results: Results) -> None:
    logger.info("Loading %s", model.checkpoint.options.model)
    log_every = math.ceil(len(requests) / _PROGRESS_LINES)
    with closing(Engine(model.checkpoint)) as engine, progress_bar("Answering", len(requests)) as advance:
        for done, answer in enumerate(BatchRunner(model, engine).answers(requests), start=1):
            results.add(*answer)
            advance()
            if done % log_every == 0:
                logger.info("Answered %d of %d", done, len(requests))


class BatchRunner:
    def __init__(self, model: ServedModel, engine: Engine) -> None:
        model.input_processor.max_model_len = engine.max_model_len
        options = model.checkpoint.options
        self._model = model
        self._engine = engine
        self._fields = FieldReader()
        self._max_live = 2 * options.max_num_seqs * options.data_parallel_size  # No row then waits for a request.
        self._live: dict[int, tuple[Choice, BatchRequest, Responder]] = {}
        self._num_unfinished: dict[str, int] = {}  # choices, by custom_id

    def answers(self, requests: list[BatchRequest]) -> Iterator[Answer]:
        """Each request's answer, as it ends."""
        waiting = deque(requests)
        while waiting or self._live:
            while waiting and len(self._live) < self._max_live:
                request = waiting.popleft()
                try:
                    responder = self._prepare(request)
                except Exception as error:
                    yield _failure(request, as_api_error(error))
                else:
                    self._start(request, responder)
            if self._live:
                yield from self._step()

    def _prepare(self, request: BatchRequest) -> Responder:
        if request.url not in _ENDPOINTS:
            raise ApiError(404, f"the url {request.url!r} is not served; use {' or '.join(_ENDPOINTS)}")
        kind, prepare = _ENDPOINTS[request.url]
        body = self._fields.parse(load_object(bytes(request.body)), kind)
        self._model.check_name(body.model)
        if body.stream:
            raise UserError("a batch's requests cannot stream")
        return prepare(self._model, body, Event())

    def _start(self, request: BatchRequest, responder: Responder) -> None:
        generation = responder.generation
        generation.unsent.clear()  # They are for an engine in another process.
        self._num_unfinished[request.custom_id] = len(generation.choices)
        for choice in generation.choices:
            self._live[choice.request.id] = choice, request, responder
            self._engine.add(choice.request)

    def _step(self) -> Iterator[Answer]:
        for update in self._engine.step():
            choice, request, responder = self._live[update.id]
            choice.process_update(update)
            if not choice.finish_reason:
                continue
            self._engine.abort(update.id)  # It knows nothing of stop strings.
            del self._live[update.id]
            self._num_unfinished[request.custom_id] -= 1
            if not self._num_unfinished[request.custom_id]:
                yield _answer(request, responder)


def _answer(request: BatchRequest, responder: Responder) -> Answer:
    for choice in responder.generation.choices:
        if choice.error:
            return _failure(request, error_of(choice))
    try:
        return request, 200, b"".join(responder.whole())
    except Exception as error:
        return _failure(request, as_api_error(error))


def _failure(request: BatchRequest, error: ApiError) -> Answer:
    return request, error.status, msgspec.json.encode(error.openai_body)
