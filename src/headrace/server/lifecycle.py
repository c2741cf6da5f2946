"""The server from start to end: load, listen, and then drain or fail."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine.children import Child
from headrace.engine.grammars import vocabulary_of
from headrace.engine.nodes import run_node
from headrace.engine.process import Start
from headrace.engine.wire import pack
from headrace.server.config import ServerConfig
from headrace.server.engine_client import EngineClient
from headrace.server.metrics import Metrics
from headrace.server.model import ServedModel
from headrace.server.routes import Routes

logger = logging.getLogger(__name__)

ENGINE_MAIN = "headrace.engine.process:run_engine"
_FAILED_FOR_S = 2.0  # how long a server whose engine has failed stays up to say so
_EXIT_S = 5.0  # how long an engine has to tell other machines, and remove its files


def serve(options: EngineConfig, config: ServerConfig) -> None:
    """Returns after SIGTERM or SIGINT. Raises ChildProcessError if the engine fails."""
    if options.node_rank:
        return _lend_ranks(options)
    started_at = time.monotonic()
    _allow_many_connections()
    with closing(_bind(config)) as listener:
        logger.info("Loading %s", options.model)
        child = Child(ENGINE_MAIN)
        try:
            child.connection.sendall(pack(Start(options)))
            model = ServedModel(Checkpoint(options), config)  # while the child loads the weights
            with suppress(ValueError):  # A request that needs it is refused with the same error.
                vocabulary_of(model.checkpoint)
            uvloop.run(_run(child, model, listener, config, started_at))
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(_EXIT_S)
        finally:
            child.kill()


def _lend_ranks(options: EngineConfig) -> None:
    logger.info("Running the ranks of machine %d; machine 0 takes the requests", options.node_rank)
    try:
        run_node(options)
    except RuntimeError as error:
        raise ChildProcessError(error) from None


async def _run(child: Child, model: ServedModel, listener: socket.socket, config: ServerConfig, since: float) -> None:
    loop, metrics, options = asyncio.get_running_loop(), Metrics(model.names[0]), model.checkpoint.options
    engine = EngineClient(child, metrics, config.engine_timeout)
    await loop.connect_accepted_socket(lambda: engine, child.connection)
    await _first_of(engine.ready, engine.failure)
    if engine.failure.done():
        raise ChildProcessError(engine.failure.result())
    ready = engine.ready.result()
    model.intake.max_model_len = ready.max_model_len
    metrics.cache_config = {
        "block_size": options.block_size,
        "num_gpu_blocks": ready.num_pages,
        "enable_prefix_caching": options.enable_prefix_caching,
    }
    routes = Routes(model, engine, metrics, config)
    runner = web.AppRunner(routes.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1)
    logging.getLogger("aiohttp.server").addFilter(_is_not_malformed_http)
    await runner.setup()
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, None)
    gc.freeze()  # Otherwise each full collection walks all of transformers, while every stream waits.
    with _naming_the_address(config):  # Another server may have bound the port too, and been ready first.
        await web.SockSite(runner, listener, backlog=4096).start()
    metrics.startup_seconds = time.monotonic() - since
    logger.info("Ready in %.1f s: %s", metrics.startup_seconds, ready.description)
    logger.info("Chat: %s", model.describe_chat())
    logger.info("Serving at %s, %s API key", _url(listener), "with an" if config.api_key else "with no")

    await _first_of(asyncio.ensure_future(signals.get()), engine.failure)
    if not engine.failure.done():
        logger.info("Stopping: open requests have %g s to finish", config.shutdown_timeout)
        ends = map(asyncio.ensure_future, (routes.drain(), signals.get()))
        await _first_of(*ends, engine.failure, timeout=config.shutdown_timeout)
    cause = engine.failure.result() if engine.failure.done() else None
    engine.close()
    await asyncio.sleep(_FAILED_FOR_S if cause else 0)
    await runner.cleanup()
    if cause:
        raise ChildProcessError(cause)


async def _first_of(*futures: asyncio.Future, timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def _is_not_malformed_http(record: logging.LogRecord) -> bool:
    """The client gets its 400. A log entry would quote the bad line, which may be the one with the key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


def _bind(config: ServerConfig) -> socket.socket:
    """Before the model loads, so that a port in use is reported at once. It listens only when ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with _naming_the_address(config):
        listener.bind((config.host, config.port))
    return listener


@contextmanager
def _naming_the_address(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot listen on {config.host} port {config.port}: {error.strerror}") from None


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below the queue's."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
