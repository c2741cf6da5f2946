"""Keeps one process for each distinct grammar, and bounds what they use together."""

import selectors

import msgspec

from headrace.messages import Grammar
from headrace.structured_output.fork_server import ForkServer
from headrace.structured_output.protocol import Budget, VocabularySource
from headrace.structured_output.worker_client import WorkerClient

# A new grammar waits while any of these is reached.
MAX_COMPILING = 8
MAX_WORKERS = 256
MAX_MEMORY_BYTES = 2**31

MAX_IDLE = 32  # compiled grammars that are kept for later requests


class WorkerPool:
    def __init__(self, source: VocabularySource) -> None:
        self.budget = Budget()
        self._fork_server = ForkServer(source)
        self._selector = selectors.DefaultSelector()
        self._by_grammar: dict[Grammar, WorkerClient] = {}
        self._grammar_of: dict[WorkerClient, Grammar] = {}
        # Each of these is in the order of arrival.
        self._queued: dict[WorkerClient, None] = {}
        self._started: dict[WorkerClient, None] = {}
        self._idle: dict[WorkerClient, None] = {}

    def acquire(self, grammar: Grammar) -> WorkerClient:
        """The grammar's worker, which may not have started yet."""
        key = msgspec.structs.replace(grammar, reasoning=None)
        worker = self._by_grammar.get(key)
        if worker in self._idle:
            worker.receive()  # It may have ended while nobody was listening.
            if worker.ending or worker.is_worn:
                self.remove(worker)
        if worker is None or worker.ending or worker.is_worn:
            worker = WorkerClient(key, self.budget)
            self._by_grammar[key] = worker
            self._grammar_of[worker] = key
            self._queued[worker] = None
        self._idle.pop(worker, None)
        return worker

    def release(self, worker: WorkerClient, max_idle: int = MAX_IDLE) -> None:
        """Keep a worker that has no sequences for later ones, unless it is busy with work that nobody wants."""
        if worker.ending or worker.is_worn or not worker.is_compiled:
            self.remove(worker)
            return
        worker.flush()
        self._idle[worker] = None
        while len(self._idle) > max_idle:
            self.remove(next(iter(self._idle)))

    def remove(self, worker: WorkerClient) -> None:
        worker.close()
        key = self._grammar_of.pop(worker, None)
        if key and self._by_grammar.get(key) is worker:
            del self._by_grammar[key]
        for group in (self._queued, self._started, self._idle):
            group.pop(worker, None)

    def select(self, timeout: float) -> list[WorkerClient]:
        """Start the workers that there is room for, and wait for any that has something to say."""
        while self._queued and self._make_room():
            worker = next(iter(self._queued))
            del self._queued[worker]
            self._started[worker] = None
            worker.start(self._fork_server.fork(), self._selector)
        ready = [key.data for key, _ in self._selector.select(timeout)]
        for worker in ready:
            worker.flush()
        return ready

    def clear(self) -> None:
        for worker in list(self._grammar_of):
            self.remove(worker)

    def close(self) -> None:
        self.clear()
        self._fork_server.close()
        self._selector.close()

    def _make_room(self) -> bool:
        if sum(not worker.is_compiled for worker in self._started) >= MAX_COMPILING:
            return False
        while self._is_full() and self._idle:
            self.remove(next(iter(self._idle)))
        return not self._is_full()

    def _is_full(self) -> bool:
        memory = sum(worker.memory_bytes for worker in self._started)
        return len(self._started) >= MAX_WORKERS or memory >= MAX_MEMORY_BYTES
