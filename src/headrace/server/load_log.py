"""The periodic line of load."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable

from aiohttp import web

from headrace.logs import stats_interval

logger = logging.getLogger(__name__)

# Given the seconds since its last call, it returns a line, and whether there was any work in that time.
DescribeLoad = Callable[[float], tuple[str, bool]]


def log_load(application: web.Application, describe: DescribeLoad) -> None:
    """Log the load while the application runs."""

    async def running(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(_log_for_ever(describe))
        yield
        task.cancel()

    application.cleanup_ctx.append(running)


async def _log_for_ever(describe: DescribeLoad) -> None:
    """One line shows that the work has ended, and then an idle server is silent."""
    interval = stats_interval()
    was_busy = False
    while True:
        started_at = time.monotonic()
        await asyncio.sleep(interval)
        line, is_busy = describe(time.monotonic() - started_at)
        if is_busy or was_busy:
            logger.info("%s", line)
        was_busy = is_busy
