"""The server from start to end: load, listen, and then drain or fail."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
import subprocess
import time
from collections.abc import Awaitable
from contextlib import closing, suppress

import uvloop
from aiohttp import web

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.engine.process import Ready
from headrace.server.config import ServerConfig
from headrace.server.engine_client import EngineClient
from headrace.server.listening import BACKLOG, allow_many_connections, bind, naming_the_address, url_of
from headrace.server.metrics import Metrics
from headrace.server.model import ServedModel
from headrace.server.routes import Routes
from headrace.server.site import strip_root_path, tls_context
from headrace.wire import pack
from headrace.workers import WorkerProcess
from headrace.workers.nodes import run_node
from headrace.workers.protocol import Start

logger = logging.getLogger(__name__)

ENGINE_MAIN = "headrace.engine.process:run_engine"
_FAILED_FOR_S = 2.0  # how long a server whose engine has failed stays up to say so
_SAVES_S = 60.0  # how long an engine has to finish its saves to the pool
_EXIT_S = 5.0  # how long an engine has to tell other machines, and remove its files


def serve(options: EngineConfig, config: ServerConfig) -> None:
    """Returns after SIGTERM or SIGINT. Raises ChildProcessError if the engine fails."""
    if options.node_rank:
        return _lend_ranks(options)
    started_at = time.monotonic()
    tls = tls_context(config)
    allow_many_connections()
    with closing(bind(config.host, config.port)) as listener:
        logger.info("Loading %s", options.model)
        child = WorkerProcess(ENGINE_MAIN)
        try:
            child.connection.sendall(pack(Start(options)))
            model = ServedModel(Checkpoint(options), config)  # while the child loads the weights
            uvloop.run(_run(child, model, listener, config=config, tls=tls, started_at=started_at))
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(_EXIT_S + (_SAVES_S if options.kv_pool else 0))
        finally:
            child.kill()


def _lend_ranks(options: EngineConfig) -> None:
    logger.info("Running the ranks of machine %d; machine 0 takes the requests", options.node_rank)
    try:
        run_node(options)
    except RuntimeError as error:
        raise ChildProcessError(error) from None


async def _run(
    child: WorkerProcess,
    model: ServedModel,
    listener: socket.socket,
    *,
    config: ServerConfig,
    tls: ssl.SSLContext | None,
    started_at: float,
) -> None:
    metrics = Metrics(model.names[0], model.input_processor.max_model_len)
    engine = EngineClient(child, metrics, config.engine_timeout)
    await engine.connect()
    await _first_of(engine.ready, engine.failure)
    if engine.failure.done():
        raise ChildProcessError(engine.failure.result())
    ready = engine.ready.result()
    _adopt_limits(ready, model, metrics)

    routes = Routes(model, engine, metrics, config)
    runner = web.AppRunner(routes.application(), handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    strip_root_path(runner, config.root_path)
    signals = _stop_signals()
    gc.freeze()  # Otherwise each full collection walks every imported module, while every stream waits.
    with naming_the_address(config.host, config.port):  # Another server may have bound it too, and been ready first.
        await web.SockSite(runner, listener, backlog=BACKLOG, ssl_context=tls).start()
    metrics.startup_seconds = time.monotonic() - started_at
    logger.info("Ready in %.1f s: %s", metrics.startup_seconds, ready.description)
    logger.info("Chat: %s", model.describe_chat())
    logger.info("Serving at %s, with %s API key", url_of(listener, tls is not None), "an" if config.api_keys else "no")

    await _first_of(signals.get(), engine.failure)
    if not engine.failure.done():
        logger.info("Stopping: open requests have %g s to finish", config.shutdown_timeout)
        await _first_of(routes.admission.drain(), signals.get(), engine.failure, timeout=config.shutdown_timeout)
    await _stop(engine, runner)


def _adopt_limits(ready: Ready, model: ServedModel, metrics: Metrics) -> None:
    """Take in what only a loaded engine knows."""
    options = model.checkpoint.options
    model.input_processor.max_model_len = ready.max_model_len
    model.handoff.address = ready.handoff_address
    metrics.set_context_limit(ready.max_model_len)
    metrics.cache_config = {
        "block_size": options.block_size,
        "num_gpu_blocks": ready.num_pages,
        "gpu_memory_utilization": options.gpu_memory_utilization,
        "enable_prefix_caching": options.enable_prefix_caching,
    }


def _stop_signals() -> asyncio.Queue[None]:
    """A queue that gets an item for each SIGTERM or SIGINT."""
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    return signals


async def _stop(engine: EngineClient, runner: web.AppRunner) -> None:
    has_failed = engine.failure.done()
    engine.close()
    if has_failed:
        await asyncio.sleep(_FAILED_FOR_S)
    await runner.cleanup()
    if has_failed:
        raise ChildProcessError(engine.failure.result())


async def _first_of(*awaitables: Awaitable[object], timeout: float | None = None) -> None:
    futures = [asyncio.ensure_future(each) for each in awaitables]
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
