"""Decides whether the server takes a request: not while its queue is full, or once it is stopping."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.errors import UserError
from headrace.server.engine_client import EngineClient
from headrace.server.errors import SHUTTING_DOWN, ApiError


class Admission:
    """`capacity` bounds both the sequences that the engine holds and the requests being prepared.

    A request takes no room while its body arrives or its answer is read, so slow clients cannot fill the queue.
    """

    def __init__(self, engine: EngineClient, capacity: int) -> None:
        self._engine = engine
        self._capacity = capacity
        self._num_open = 0
        self._num_preparing = 0
        self._is_draining = False
        self._idle = asyncio.Event()

    @contextmanager
    def open_request(self) -> Iterator[None]:
        """Make `drain` wait for the block."""
        self._num_open += 1
        try:
            yield
        finally:
            self._num_open -= 1
            if not self._num_open:
                self._idle.set()

    @contextmanager
    def preparing(self, num_sequences: int) -> Iterator[None]:
        """Refuse a request that does not fit, before any work is done for it and again afterwards."""
        self.check_serving()
        self._check_capacity(self._num_preparing + 1)
        self._check_room(num_sequences)
        self._num_preparing += 1
        try:
            yield
        finally:
            self._num_preparing -= 1
        self._check_room(num_sequences)

    def check_serving(self) -> None:
        self._engine.check_alive()
        if self._is_draining:
            raise ApiError(503, SHUTTING_DOWN)

    async def drain(self) -> None:
        """Refuse new work, and return when the last open request has ended."""
        self._is_draining = True
        while self._num_open:
            self._idle.clear()
            await self._idle.wait()

    def _check_room(self, num_sequences: int) -> None:
        if num_sequences > self._capacity:
            raise UserError(f"{num_sequences} choices are more than the queue's {self._capacity}")
        self._check_capacity(len(self._engine.live) + num_sequences)

    def _check_capacity(self, needed: int) -> None:
        if needed > self._capacity:
            raise ApiError(429, f"the queue is full: this server holds {self._capacity} sequences; try again soon")
