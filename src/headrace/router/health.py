"""Follows an instance's health, and frees the requests that a frozen one would keep waiting."""

import asyncio
import logging
import time

import aiohttp

from headrace.router.instances import Instance
from headrace.server.apis import HEALTH_PATH
from headrace.server.errors import SHUTTING_DOWN

logger = logging.getLogger(__name__)

_INTERVAL_S = 1.0


class HealthChecker:
    """An instance gets no new request from its first failed check, and loses those it has after `timeout`."""

    def __init__(self, instance: Instance, session: aiohttp.ClientSession, timeout: float) -> None:
        self._instance = instance
        self._session = session
        self._timeout = timeout
        self._working_at = time.monotonic()

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            await self.check()

    async def check(self) -> None:
        problem = await self._find_problem()
        if problem is None and not self._instance.healthy:
            logger.info("%s is healthy", self._instance.name)
        elif problem is not None and self._instance.healthy:
            logger.warning("%s is not healthy: %s", self._instance.name, problem)
        self._instance.healthy = problem is None

        if problem is None or SHUTTING_DOWN in problem:  # One that is draining still finishes its requests.
            self._working_at = time.monotonic()
        elif time.monotonic() - self._working_at >= self._timeout:
            self._instance.abandon_requests()

    async def _find_problem(self) -> str | None:
        try:
            async with asyncio.timeout(self._timeout), self._session.get(self._instance.url + HEALTH_PATH) as response:
                if response.status == 200:
                    return None
                return f"status {response.status} {await response.text(errors='replace')}"
        except TimeoutError:
            return f"no answer for {self._timeout:g} s"
        except aiohttp.ClientError as error:
            return str(error)
