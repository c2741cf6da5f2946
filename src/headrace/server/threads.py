"""Keeps slow work on requests off the event loop."""

import asyncio
import math
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from typing import TypeVar

T = TypeVar("T")

_INLINE_BYTES = 2**11  # Up to this size, a thread costs more than the work.
# The largest size that each pool takes, and its threads. Each busy thread makes the event loop wait longer for the GIL.
_POOLS = {2**17: 4, 2**21: 2, math.inf: 1}
_SWITCH_INTERVAL_S = 0.001  # how long a thread may keep the GIL from the event loop, each time that the loop needs it


class RequestThreads:
    """A pool for each size of request, so that a request waits only for others of about its own size."""

    def __init__(self) -> None:
        self._pools = {largest: ThreadPoolExecutor(threads, "request") for largest, threads in _POOLS.items()}
        sys.setswitchinterval(_SWITCH_INTERVAL_S)

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Do work whose cost follows `size`, in bytes. If the caller is cancelled while it waits, it never starts."""
        if size <= _INLINE_BYTES:
            return work()
        pool = next(pool for largest, pool in self._pools.items() if size <= largest)
        return await asyncio.wrap_future(pool.submit(work))

    async def run_cancellable(self, size: int, work: Callable[[Event], T]) -> T:
        """As `run`, and the work gets an event that is set if its caller is cancelled."""
        cancelled = Event()
        try:
            return await self.run(size, partial(work, cancelled))
        except asyncio.CancelledError:
            cancelled.set()
            raise
