"""Keeps a process for each distinct grammar, and bounds what they use together.

A new grammar first gets a short trial, which is enough for most. Only those that outrun it queue for a full compile.
"""

import selectors

import msgspec

from headrace.messages import Grammar
from headrace.structured_output.fork_server import ForkServer
from headrace.structured_output.protocol import Budget, NextMasks, VocabularySource
from headrace.structured_output.refusals import Refusals
from headrace.structured_output.worker_client import WorkerClient

MAX_TRIALS = 32
MAX_COMPILING = 8  # with the full budget

# A new grammar waits while either of these is reached.
MAX_WORKERS = 256
MAX_MEMORY_BYTES = 2**31

MAX_IDLE = 32  # compiled grammars that are kept for later requests

_Workers = dict[WorkerClient, None]  # in the order of arrival


class WorkerPool:
    def __init__(self, source: VocabularySource) -> None:
        self.budget = Budget()
        self._fork_server = ForkServer(source)
        self._selector = selectors.DefaultSelector()
        self._refusals = Refusals()
        self._by_grammar: dict[Grammar, WorkerClient] = {}  # those that new sequences may join
        self._awaiting_trial: _Workers = {}
        self._awaiting_compile: _Workers = {}
        self._started: _Workers = {}
        self._idle: _Workers = {}

    def acquire(self, grammar: Grammar) -> WorkerClient:
        """The grammar's worker. It may not have started yet, and it has an `ending` if the grammar was refused."""
        key = msgspec.structs.replace(grammar, reasoning=None)
        worker = self._by_grammar.get(key)
        if worker in self._idle:
            worker.receive()  # It may have ended while nobody was listening.
            if worker.ending or worker.is_retiring:
                self.remove(worker)
        if worker is None or worker.ending or worker.is_retiring or worker.is_slow:
            worker = WorkerClient(key, self.budget)
            worker.ending = self._refusals.get(key)
            if not worker.ending:
                self._by_grammar[key] = worker
                self._awaiting_trial[worker] = None
        self._idle.pop(worker, None)
        return worker

    def start_successor(self, ended: WorkerClient) -> WorkerClient:
        """A worker for sequences that have lost theirs. It skips the queues, since they may hold rows and pages."""
        worker = WorkerClient(ended.grammar, self.budget)
        self._start(worker, is_trial=False)
        return worker

    def release(self, worker: WorkerClient, max_idle: int = MAX_IDLE) -> None:
        """Keep a worker that has no sequences for later ones, unless it is busy with work that nobody wants."""
        is_joinable = self._by_grammar.get(worker.grammar) is worker
        if worker.ending or worker.is_retiring or not worker.is_compiled or not is_joinable:
            self.remove(worker)
            return
        worker.flush()
        self._idle[worker] = None
        while len(self._idle) > max_idle:
            self.remove(next(iter(self._idle)))

    def remove(self, worker: WorkerClient) -> None:
        worker.close()
        if self._by_grammar.get(worker.grammar) is worker:
            del self._by_grammar[worker.grammar]
        for group in (self._awaiting_trial, self._awaiting_compile, self._started, self._idle):
            group.pop(worker, None)

    def select(self, timeout: float) -> list[WorkerClient]:
        """Start the workers that there is room for, and wait for any that has something to say."""
        self._start_from(self._awaiting_compile, limit=MAX_COMPILING, is_trial=False)
        self._start_from(self._awaiting_trial, limit=MAX_TRIALS, is_trial=True)
        ready = [key.data for key, _ in self._selector.select(timeout)]
        for worker in ready:
            worker.flush()
        return ready

    def receive(self, worker: WorkerClient) -> list[NextMasks]:
        """The masks that a worker has sent. One that has ended leaves the pool."""
        replies = worker.receive()
        if worker.has_outrun_trial:
            del self._started[worker]
            self._awaiting_compile[worker] = None
        elif worker.ending:
            self.remove(worker)
            if worker.ending.is_user_error and not worker.is_compiled:
                self._refusals.add(worker.grammar, worker.ending)
        return replies

    def clear(self) -> None:
        for worker in [*self._started, *self._awaiting_trial, *self._awaiting_compile, *self._by_grammar.values()]:
            self.remove(worker)
        self._refusals = Refusals()

    def close(self) -> None:
        self.clear()
        self._fork_server.close()
        self._selector.close()

    def _start_from(self, queue: _Workers, limit: int, is_trial: bool) -> None:
        while queue and self._num_compiling(is_trial) < limit and self._make_room():
            worker = next(iter(queue))
            del queue[worker]
            self._start(worker, is_trial)

    def _start(self, worker: WorkerClient, is_trial: bool) -> None:
        self._started[worker] = None
        worker.start(self._fork_server.fork(), self._selector, is_trial)

    def _num_compiling(self, is_trial: bool) -> int:
        return sum(not worker.is_compiled and worker.is_trial == is_trial for worker in self._started)

    def _make_room(self) -> bool:
        while self._is_full() and self._idle:
            self.remove(next(iter(self._idle)))
        return not self._is_full()

    def _is_full(self) -> bool:
        memory = sum(worker.memory_bytes for worker in self._started)
        return len(self._started) >= MAX_WORKERS or memory >= MAX_MEMORY_BYTES
