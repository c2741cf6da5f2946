"""The engine's end of one grammar's process. It never blocks, whatever that process is doing."""

import selectors
import socket
from contextlib import suppress

import msgspec

from headrace.messages import Grammar
from headrace.structured_output.fork_server import hang_up
from headrace.structured_output.protocol import Advance, Budget, Compile, Compiled, Ended, Forked, NextMasks, Reply
from headrace.wire import Channel, ChannelClosed, pack

_SLOW_SECONDS_PER_MASK = 0.01
_PEAK_DECAY = 0.8  # for each reply, so that one sequence's cheap masks do not hide another's


class WorkerClient:
    def __init__(self, grammar: Grammar, budget: Budget) -> None:
        self.grammar = grammar
        self.request_ids: set[int] = set()
        self.owed: dict[int, None] = {}  # requests whose next mask has not come, oldest first
        self.num_served = 0  # sequences that it has ever had
        self.unsent = Advance()  # what the next `flush` sends
        self.is_compiled = False
        self.ending: Ended | None = None
        self.memory_bytes = 0
        self.is_retiring = False  # It should get no more sequences.
        self._budget = budget
        self._outbox = bytearray()
        self.is_trial = False
        self._channel: Channel | None = None
        self._selector: selectors.BaseSelector | None = None
        self._has_forked = False
        self._memory_when_compiled = 0
        self._seconds_per_mask = 0.0
        self._peak_seconds_per_mask = 0.0

    @property
    def is_started(self) -> bool:
        return self._channel is not None

    @property
    def backlog_seconds(self) -> float:
        """About how long the masks that it owes will take."""
        return len(self.owed) * self._seconds_per_mask

    @property
    def is_slow(self) -> bool:
        """Whether the sequences that it has would hold up a new one."""
        return bool(self.request_ids) and self._peak_seconds_per_mask > _SLOW_SECONDS_PER_MASK

    @property
    def has_outrun_trial(self) -> bool:
        """Whether its process was ended during a first try at compiling. It can then be started again."""
        return self.is_trial and self._has_forked and not (self.is_started or self.is_compiled or self.ending)

    def ask_for_mask(self, request_id: int, new_tokens: list[int]) -> None:
        self.owed[request_id] = None
        self.unsent.tokens[request_id] = new_tokens

    def start(self, connection: socket.socket, selector: selectors.BaseSelector, is_trial: bool) -> None:
        budget = self._budget
        if is_trial:
            budget = msgspec.structs.replace(budget, compile_seconds=min(budget.trial_seconds, budget.compile_seconds))
        self.is_trial = is_trial
        self._has_forked = False
        self._outbox = bytearray(pack(Compile(self.grammar, budget)))
        self._channel = Channel(connection, Reply)
        self._selector = selector
        selector.register(connection, selectors.EVENT_READ, self)
        self.flush()

    def flush(self) -> None:
        """Send as much as the socket takes. The selector says when it can take more."""
        if self._channel is None or self._selector is None:
            return
        has_unsent = self.unsent.started or self.unsent.tokens or self.unsent.ended
        if has_unsent and self.is_compiled:  # Until then, another process may take this one's place.
            self._outbox += pack(self.unsent)
            self.unsent = Advance()
        if not self._outbox:
            return
        connection = self._channel.connection
        with suppress(BlockingIOError, ConnectionError):  # `receive` finds out if the worker has gone.
            del self._outbox[: connection.send(self._outbox, socket.MSG_DONTWAIT)]
        events = selectors.EVENT_READ
        if self._outbox:
            events |= selectors.EVENT_WRITE
        self._selector.modify(connection, events, self)

    def receive(self) -> list[NextMasks]:
        """The masks that have arrived. It sets `ending` if the worker has gone."""
        arrived = []
        try:
            while self._channel and not self.ending and self._channel.poll():
                reply = self._channel.receive()
                self._note(reply)
                if isinstance(reply, NextMasks):
                    arrived.append(reply)
        except ChannelClosed:
            if self.is_trial and self._has_forked and not self.is_compiled:
                self.close()
            else:
                self.ending = self._silent_ending()
        return arrived

    def close(self) -> None:
        """The worker exits at once, even in the middle of a compile."""
        if self._channel and self._selector:
            with suppress(KeyError, ValueError):  # Ctrl-C may have cut `start` or `close` short.
                self._selector.unregister(self._channel.connection)
            hang_up(self._channel.connection)
        self._channel = None

    def _note(self, reply: Reply) -> None:
        if isinstance(reply, NextMasks):
            for request_id in (*reply.masks, *reply.refusals):
                self.owed.pop(request_id, None)
            self._seconds_per_mask = reply.seconds_per_mask
            self._peak_seconds_per_mask = max(reply.seconds_per_mask, self._peak_seconds_per_mask * _PEAK_DECAY)
            self.memory_bytes = reply.memory_bytes
            # The sequences of a grammar share one lexer, which only grows, and keeps any error.
            growth = self.memory_bytes - self._memory_when_compiled
            if reply.refusals or growth > self._budget.memory_bytes // 4:
                self.is_retiring = True
        elif isinstance(reply, Forked):
            self._has_forked = True
        elif isinstance(reply, Compiled):
            self.is_compiled = True
            self.memory_bytes = self._memory_when_compiled = reply.memory_bytes
            self.flush()
        else:
            self.ending = reply

    def _silent_ending(self) -> Ended:
        if not self._has_forked:
            return Ended("the process that starts grammars has failed", is_user_error=False)
        budget = self._budget
        memory = f"{budget.memory_bytes >> 20} MiB"
        if self.is_compiled:
            time = f"{budget.mean_mask_seconds * 1000:g} ms of CPU time for each token"
            cause = f"could not be followed: its masks need more than {time}, or more than {memory}"
        else:
            cause = f"is too costly: compiling it needs more than {budget.compile_seconds:g} s of CPU time or {memory}"
        return Ended(f"the schema or grammar {cause}", is_user_error=True)
