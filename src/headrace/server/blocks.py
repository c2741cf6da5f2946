"""A reply as a row of blocks, which is how the Responses and Messages APIs both give one."""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from headrace.frontend.reply import Event
from headrace.server.chat import Chat
from headrace.server.generation import Progress
from headrace.server.responder import Responder
from headrace.server.sending import Json, encode_in_pieces


@dataclass(slots=True)
class Block:
    """Some reasoning, some content, or one call."""

    kind: str  # that of the event which began it
    index: int
    name: str = ""  # a call's
    pieces: list[str] = field(default_factory=list)
    is_cut_short: bool = False  # The limit on tokens ended the reply within it.
    unique: str = field(default_factory=lambda: uuid.uuid4().hex)  # for its ids

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)

    @property
    def is_unfinished_call(self) -> bool:
        """Its arguments are left unclosed if the reply is cut short, or if the model breaks the call's syntax."""
        if self.kind != "call":
            return False
        try:
            msgspec.json.decode(self.text, type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError):
            return True
        return False


class BlockResponder(Responder):
    """Gathers a chat's one reply into blocks. A subclass says how they look, whole and as a stream's events."""

    def __init__(self, chat: Chat) -> None:
        super().__init__(chat.generation)
        self._chat = chat
        (self._reply,) = chat.replies
        self._choice = self._reply.choice
        self._blocks: list[Block] = []
        self._num_tokens = 0  # that have been read
        self._has_started = False

    def whole(self) -> Iterator[bytes]:
        for event in self._read(Progress.whole(0, self._choice)):
            if self._begins_block(event):
                self._add_block(event)
            if event.kind != "call":
                self._blocks[-1].pieces.append(event.text)
        self._note_ending()
        return encode_in_pieces(self._finished_response())

    def chunks(self, progress: Iterable[Progress]) -> Iterator[bytes]:
        if not self._has_started:
            self._has_started = True
            yield from self._stream_start()
        blocks = self._blocks
        for step in progress:
            for event in self._read(step):
                if self._begins_block(event):
                    yield from self._end_last_block()
                    yield from self._block_start(self._add_block(event))
                if event.kind != "call":
                    blocks[-1].pieces.append(event.text)
                    yield self._block_delta(blocks[-1], event.text)

    def ending(self) -> Iterator[bytes]:
        self._note_ending()
        yield from self._end_last_block()
        yield from self._stream_end()

    def _read(self, step: Progress) -> list[Event]:
        self._num_tokens = step.num_tokens
        return self._reply.read(step)

    def _begins_block(self, event: Event) -> bool:
        if event.kind == "arguments":
            return False
        return event.kind == "call" or not self._blocks or self._blocks[-1].kind != event.kind

    def _add_block(self, event: Event) -> Block:
        block = Block(event.kind, index=len(self._blocks))
        if event.kind == "call":
            block.name = event.text
        self._blocks.append(block)
        return block

    def _note_ending(self) -> None:
        if self._blocks:
            self._blocks[-1].is_cut_short = self._choice.finish_reason == "length"

    def _end_last_block(self) -> Iterator[bytes]:
        if self._blocks:
            yield from self._block_end(self._blocks[-1])

    @abstractmethod
    def _finished_response(self) -> Json: ...

    @abstractmethod
    def _stream_start(self) -> Iterator[bytes]: ...

    @abstractmethod
    def _block_start(self, block: Block) -> Iterator[bytes]: ...

    @abstractmethod
    def _block_delta(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _block_end(self, block: Block) -> Iterator[bytes]: ...

    @abstractmethod
    def _stream_end(self) -> Iterator[bytes]: ...
