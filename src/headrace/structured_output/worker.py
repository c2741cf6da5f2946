"""One grammar's process. It compiles the grammar and computes its masks until the engine hangs up.

The kernel enforces the budget by ending the process, since a call into llguidance cannot be interrupted.
"""

import fcntl
import logging
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import NoReturn

import psutil
from llguidance import LLMatcher

from headrace.errors import UserError
from headrace.logs import stack_without_messages
from headrace.structured_output.matcher import SequenceMatcher, Vocabulary, compile_grammar
from headrace.structured_output.protocol import Advance, Command, Compile, Compiled, Ended, Forked, NextMasks
from headrace.structured_output.unique_items import UniqueItems
from headrace.wire import Channel, ChannelClosed

logger = logging.getLogger(__name__)

_COMPILER_STACK_BYTES = 2**27  # The compiler recurses along a chain of references.
_BYTES_PER_TOKEN = 1024  # is allowed beyond the budget, since a matcher keeps its history
_NICENESS = 10  # The model comes first.
_REPLY_EVERY_S = 0.002
_MEASURE_MEMORY_EVERY_S = 0.05
_COSTLY_SECONDS_PER_MASK = 0.002  # Grammars that take longer share one core.


def run_worker(connection: socket.socket, vocabulary: Vocabulary | UserError, costly_lock: int) -> NoReturn:
    """`vocabulary` may be the reason that there is none. `costly_lock` is a file that costly grammars lock."""
    channel = Channel(connection, Command)
    try:
        channel.send(Forked())
        os.nice(_NICENESS)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        threading.Thread(target=_exit_on_hang_up, args=[connection], daemon=True).start()
        command = channel.receive()
        if isinstance(vocabulary, UserError):
            raise vocabulary
        _Worker(channel, vocabulary, command).serve(costly_lock)
    except (ChannelClosed, MemoryError):
        pass
    except Exception as error:
        is_user_error = isinstance(error, UserError)
        if not is_user_error:
            logger.error("A grammar's process failed with %s", stack_without_messages(error))
        with suppress(ChannelClosed):
            channel.send(Ended(str(error), is_user_error))
    finally:
        os._exit(0)


class _Worker:
    def __init__(self, channel: Channel, vocabulary: Vocabulary, command: Compile) -> None:
        self._channel = channel
        self._vocabulary = vocabulary
        self._grammar = command.grammar
        self._budget = command.budget
        self._matchers: dict[int, SequenceMatcher] = {}
        self._owed: dict[int, list[int]] = {}  # request -> its new tokens, oldest request first
        self._num_tokens = 0  # that the matchers hold
        self._most_tokens = 0
        self._allowance_s = self._budget.mask_seconds  # Each mask draws on it, and adds the mean back.
        self._memory = _MemoryGauge()

        threading.stack_size(_COMPILER_STACK_BYTES)
        with ThreadPoolExecutor(1) as thread:
            self._start = thread.submit(self._compile).result()
        self._memory_limit = _allocated_bytes() + self._budget.memory_bytes
        _limit_memory(self._memory_limit)
        channel.send(Compiled(self._memory.read()))

    def serve(self, costly_lock: int) -> NoReturn:
        is_costly = False
        while True:
            while not self._owed or self._channel.poll():
                self._take(self._channel.receive())
            with _locked(costly_lock) if is_costly else nullcontext():
                reply = self._next_masks()
            self._channel.send(reply)
            is_costly = reply.seconds_per_mask > _COSTLY_SECONDS_PER_MASK

    def _compile(self) -> LLMatcher:
        _limit_memory(_allocated_bytes() + self._budget.memory_bytes)
        with _cpu_limit(self._budget.compile_seconds):
            self._unique_items = UniqueItems(self._grammar)
            return compile_grammar(self._vocabulary, self._unique_items.grammar)

    def _take(self, advance: Advance) -> None:
        for request_id, reasoning in advance.started.items():
            self._matchers[request_id] = SequenceMatcher(
                self._start,
                self._vocabulary,
                reasoning=reasoning,
                is_json=self._grammar.is_json,
                call_openers=self._grammar.call_openers,
                unique_items=self._unique_items,
            )
        for request_id, tokens in advance.histories.items():
            self._replay(self._matchers[request_id], tokens)
        self._owed.update(advance.tokens)
        for request_id in advance.ended:
            self._num_tokens -= self._matchers.pop(request_id).num_tokens
            self._owed.pop(request_id, None)
        self._raise_memory_limit()

    def _replay(self, matcher: SequenceMatcher, tokens: list[int]) -> None:
        self._num_tokens += len(tokens)
        self._raise_memory_limit()
        for token in tokens:
            with _cpu_limit(self._budget.mask_seconds):
                matcher.advance(token)

    def _raise_memory_limit(self) -> None:
        if self._num_tokens > self._most_tokens:
            self._most_tokens = self._num_tokens
            _limit_memory(self._memory_limit + _BYTES_PER_TOKEN * self._most_tokens)

    def _next_masks(self) -> NextMasks:
        """As many of the masks that are owed as a moment allows, and at least one."""
        masks = {}
        refusals = {}
        began = time.process_time()
        deadline = time.monotonic() + _REPLY_EVERY_S
        with _cpu_limit(self._allowance_s):
            for request_id in list(self._owed):
                matcher = self._matchers[request_id]
                for token in self._owed.pop(request_id):
                    matcher.advance(token)
                    self._num_tokens += 1
                try:
                    masks[request_id] = matcher.next_mask()
                except UserError as error:
                    refusals[request_id] = str(error)
                if time.monotonic() > deadline:
                    break
        seconds = time.process_time() - began
        count = len(masks) + len(refusals)
        left = max(self._allowance_s - seconds, 0)
        self._allowance_s = min(left + count * self._budget.mean_mask_seconds, self._budget.mask_seconds)
        return NextMasks(
            masks=masks,
            refusals=refusals,
            seconds_per_mask=seconds / count,
            memory_bytes=self._memory.read(),
        )


class _MemoryGauge:
    """How much this process has grown. It looks again only once the process has done some work."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._at_start = self._process.memory_info().rss
        self._growth = 0
        self._next_look = 0.0

    def read(self) -> int:
        if (now := time.process_time()) >= self._next_look:
            self._growth = self._process.memory_info().rss - self._at_start
            self._next_look = now + _MEASURE_MEMORY_EVERY_S
        return self._growth


@contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    """Unlike a semaphore, this is released if the process is ended."""
    fcntl.lockf(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.lockf(descriptor, fcntl.LOCK_UN)


@contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _allocated_bytes() -> int:
    """What `_limit_memory` limits."""
    return psutil.Process().memory_info().data if sys.platform == "linux" else 0


def _limit_memory(limit: int) -> None:
    """Only Linux enforces such a limit."""
    if sys.platform == "linux":
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        if ceiling != resource.RLIM_INFINITY:
            limit = min(limit, ceiling)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


def _exit_on_hang_up(connection: socket.socket) -> None:
    """Stops work for which nobody waits any more."""
    watcher = select.poll()
    watcher.register(connection, select.POLLHUP)
    watcher.poll()
    os._exit(0)
