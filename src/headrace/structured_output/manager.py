"""Gives the engine a mask for each constrained sequence, without letting one grammar hold up a step.

A request joins the scheduler once its first mask has come. If a later mask misses its step, the
sequence is deferred until it comes, and the others go on. Masks follow confirmed tokens and belong to
a request, not to a row, so preemption does not touch them.

A sequence that has bad words and no grammar needs no process, and its masks are never late.

Sequences with one grammar share a process, but only one that has had a process to itself is refused for its cost.
"""

import time
from dataclasses import dataclass, field

from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.messages import Grammar, Masks, Plan, Request, Update
from headrace.structured_output.protocol import Ended, VocabularySource
from headrace.structured_output.token_filter import TokenFilter
from headrace.structured_output.worker_client import WorkerClient
from headrace.structured_output.worker_pool import MAX_WORKERS, WorkerPool

_PATIENCE_S = 0.005  # how long a step's other sequences wait for masks
_PATIENCE_ALONE_S = 0.05  # when the step has nothing else to sample


@dataclass(slots=True)
class _Sequence:
    request: Request
    token_filter: TokenFilter | None = None
    worker: WorkerClient | None = None  # None if it has no grammar
    tokens: list[int] = field(default_factory=list)  # its output so far
    mask: bytes | None = None  # for its next token
    failure: Ended | None = None


@dataclass
class GrammarEvents:
    """What the scheduler must learn."""

    ready: list[Request] = field(default_factory=list)  # to add
    resumed: list[int] = field(default_factory=list)
    failed: list[Update] = field(default_factory=list)  # to abort, and to report


class StructuredOutputManager:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._pool: WorkerPool | None = None
        self._sequences: dict[int, _Sequence] = {}
        self._new: set[int] = set()  # not yet in the scheduler
        self._deferred: set[int] = set()
        self._changed: dict[int, _Sequence] = {}  # since the last `poll`
        self._to_flush: set[WorkerClient] = set()

    @property
    def pool(self) -> WorkerPool:
        if self._pool is None:
            source = VocabularySource(
                folder=str(self._checkpoint.tokenizer_folder.absolute()),
                size=self._checkpoint.config.vocab_size,
                eos_token_ids=tuple(sorted(self._checkpoint.eos_token_ids)),
            )
            self._pool = WorkerPool(source)
        return self._pool

    @property
    def num_waiting(self) -> int:
        """Requests that have not reached the scheduler."""
        return len(self._new)

    @property
    def is_awaited(self) -> bool:
        """Whether some sequence cannot go on until its grammar has answered."""
        return bool(self._new or self._deferred)

    def check(self, grammar: Grammar) -> None:
        """Wait for a grammar to compile, and keep it for the requests to come. Raises UserError if it is refused."""
        worker = self.pool.acquire(grammar)
        try:
            while not worker.is_compiled and not worker.ending:
                self.wait(_PATIENCE_ALONE_S)
        finally:
            if not worker.request_ids:
                self.pool.release(worker, max_idle=MAX_WORKERS)
        if worker.ending:
            kind = UserError if worker.ending.is_user_error else RuntimeError
            raise kind(worker.ending.cause)

    def add(self, request: Request) -> None:
        sequence = _Sequence(request)
        if request.sampling.allowed_tokens:
            sequence.token_filter = TokenFilter(request)
        self._sequences[request.id] = sequence
        self._new.add(request.id)
        if request.grammar is None:
            self._set_mask(request.id, grammar_mask=None)
            return
        worker = self.pool.acquire(request.grammar)
        self._assign(sequence, worker)
        if worker.ending:
            self._fail(request.id, worker.ending)

    def forget(self, request_id: int) -> None:
        """Drop a sequence, and stop any work that only it was waiting for."""
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        self._new.discard(request_id)
        self._deferred.discard(request_id)
        self._changed.pop(request_id, None)
        worker = sequence.worker
        if worker is None:
            return
        is_slow = worker.backlog_seconds > _PATIENCE_S
        worker.request_ids.discard(request_id)
        worker.owed.pop(request_id, None)
        worker.unsent.ended.append(request_id)
        self._to_flush.add(worker)
        if not worker.request_ids and is_slow:
            self.pool.remove(worker)
        elif not worker.request_ids:
            self.pool.release(worker)

    def follow(self, updates: list[Update]) -> None:
        """Take in a step's tokens, and start on the masks that come after them."""
        if not self._sequences:
            return
        for update in updates:
            sequence = self._sequences.get(update.id)
            if update.finish_reason:
                self.forget(update.id)
            elif sequence and update.tokens:
                sequence.mask = None
                sequence.tokens += update.tokens
                if sequence.worker is None:
                    self._set_mask(update.id, grammar_mask=None)
                else:
                    sequence.worker.ask_for_mask(update.id, update.tokens)
                    self._to_flush.add(sequence.worker)
        self._flush()

    def poll(self) -> GrammarEvents:
        events = GrammarEvents()
        if self.is_awaited:
            self.wait(0)
        changed = self._changed
        self._changed = {}
        for request_id, sequence in changed.items():
            if failure := sequence.failure:
                update = Update(request_id, tokens=[], num_cached_tokens=0, finish_reason="error")
                update.error = failure.cause
                update.is_user_error = failure.is_user_error
                events.failed.append(update)
                self.forget(request_id)
            elif request_id in self._new:
                self._new.remove(request_id)
                events.ready.append(sequence.request)
            else:
                self._deferred.remove(request_id)
                events.resumed.append(request_id)
        return events

    def masks(self, plans: dict[int, Plan]) -> tuple[dict[int, Masks], list[int]]:
        """Each replica's masks for a step, and the requests to defer because theirs are late."""
        # A request may have ended since the plan was made.
        masked = [request_id for plan in plans.values() for request_id in plan.masked.values()]
        wanted = [self._sequences[request_id] for request_id in masked if request_id in self._sequences]
        num_rows = sum(len(plan.rows) for plan in plans.values())
        late = self._await_masks(wanted, has_neighbours=num_rows > len(masked))
        self._deferred.update(late)

        masks = {}
        for replica, plan in plans.items():
            by_row = {}
            for row, request_id in plan.masked.items():
                sequence = self._sequences.get(request_id)
                if sequence and sequence.mask:
                    by_row[row] = sequence.mask
            if by_row:
                masks[replica] = Masks(list(by_row), bytearray().join(by_row.values()))
        return masks, late

    def wait(self, timeout: float) -> None:
        """Take in what the workers have sent, waiting up to `timeout` for the first of it."""
        self._flush()
        for worker in self.pool.select(timeout):
            for reply in self.pool.receive(worker):
                for request_id, mask in reply.masks.items():
                    self._set_mask(request_id, mask)
                for request_id, cause in reply.refusals.items():
                    self._fail(request_id, Ended(cause, is_user_error=True))
            if worker.ending and worker.is_compiled and worker.num_served > 1:
                self._separate(worker)
            elif worker.ending:
                for request_id in worker.request_ids:
                    self._fail(request_id, worker.ending)

    def reset(self) -> None:
        """Forget every sequence. An interrupt may have cut a message short, so the workers go too."""
        for group in (self._sequences, self._new, self._deferred, self._changed, self._to_flush):
            group.clear()
        if self._pool:
            self._pool.clear()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def _assign(self, sequence: _Sequence, worker: WorkerClient) -> None:
        request_id = sequence.request.id
        sequence.worker = worker
        worker.request_ids.add(request_id)
        worker.num_served += 1
        assert sequence.request.grammar
        worker.unsent.started[request_id] = sequence.request.grammar.reasoning
        if sequence.tokens:
            worker.unsent.histories[request_id] = sequence.tokens[:]
        if sequence.mask is None:
            worker.ask_for_mask(request_id, [])
        self._to_flush.add(worker)

    def _separate(self, ended: WorkerClient) -> None:
        """Move the sequences of a shared process that has ended: the likeliest cause alone, and the rest together."""
        # Masks are computed oldest first, so the first that is owed was probably in hand.
        request_ids = list(dict.fromkeys([*ended.owed, *ended.request_ids]))
        for group in (request_ids[:1], request_ids[1:]):
            if group:
                successor = self.pool.start_successor(ended)
                for request_id in group:
                    self._assign(self._sequences[request_id], successor)

    def _await_masks(self, wanted: list[_Sequence], has_neighbours: bool) -> list[int]:
        """Wait a moment for these sequences' masks, and return the requests that still have none."""
        began = time.monotonic()
        timeout = 0.0
        missing = [sequence for sequence in wanted if sequence.mask is None]
        while missing:
            self.wait(timeout)
            missing = [sequence for sequence in missing if sequence.mask is None]
            coming = {sequence.worker for sequence in missing if sequence.worker and not sequence.failure}
            timeout = began - time.monotonic() + self._patience(wanted, coming, has_neighbours)
            if timeout <= 0:
                break
        return [sequence.request.id for sequence in missing]

    def _patience(self, wanted: list[_Sequence], coming: set[WorkerClient], has_neighbours: bool) -> float:
        """How long a step waits in all. Sequences that share a grammar wait for each other."""
        if not coming:
            return 0.0
        if not has_neighbours and all(sequence.worker in coming for sequence in wanted):
            return _PATIENCE_ALONE_S
        if any(worker.backlog_seconds < _PATIENCE_S for worker in coming):
            return _PATIENCE_S
        return 0.0

    def _set_mask(self, request_id: int, grammar_mask: bytes | None) -> None:
        sequence = self._sequences.get(request_id)
        if sequence is None:
            return
        if sequence.token_filter is None:
            sequence.mask = grammar_mask
        else:
            try:
                sequence.mask = sequence.token_filter.next_mask(sequence.tokens, grammar_mask)
            except UserError as error:
                self._fail(request_id, Ended(str(error), is_user_error=True))
        if request_id in self._new or request_id in self._deferred:
            self._changed[request_id] = sequence

    def _fail(self, request_id: int, failure: Ended) -> None:
        if sequence := self._sequences.get(request_id):
            sequence.failure = failure
            self._changed[request_id] = sequence

    def _flush(self) -> None:
        while self._to_flush:
            self._to_flush.pop().flush()
