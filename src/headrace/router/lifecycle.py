"""The router from start to end."""

import logging
from contextlib import closing

import uvloop
from aiohttp import web

from headrace.router.config import RouterConfig
from headrace.router.routes import Router
from headrace.server.listening import BACKLOG, allow_many_connections, bind, url_of

logger = logging.getLogger(__name__)

_DRAIN_S = 30


def route(config: RouterConfig) -> None:
    """Route requests until SIGTERM or SIGINT, and then let the open ones finish."""
    application = Router(config).application()
    allow_many_connections()
    with closing(bind(config.host, config.port)) as listener:
        web.run_app(
            application,
            sock=listener,
            backlog=BACKLOG,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_DRAIN_S,
            print=lambda _: logger.info("Routing at %s", url_of(listener)),
            loop=uvloop.new_event_loop(),
        )
