"""Small collectives between the CPU ranks of one machine, through a pipe from each rank to each other.

Gloo hands every collective to threads of its own. Those wait for a core, which takes longer than a decode's layer.
Here the calling thread does the work.
"""

import os
import select
from collections.abc import Callable, Sequence
from io import FileIO
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

_MOST_BYTES = 2**20  # that a rank receives in one collective. Gloo's larger all-reduces move fewer.
_YIELDS = 2000  # before a waiting rank sleeps: a few milliseconds


class _Link(NamedTuple):
    reader: FileIO
    writer: FileIO


class Pipes:
    """One rank's pipes to the others of a group. Groups share them, since ranks take their collectives in one order."""

    def __init__(self, links: Sequence[_Link | None]) -> None:
        self._links = links  # by rank, with None for this one

    @classmethod
    def connect(cls, folder: Path, *, rank: int, size: int, barrier: Callable[[], object]) -> Self:
        """Every rank must call this, with the same private folder."""
        peers = [peer for peer in range(size) if peer != rank]
        readers = {}
        for peer in peers:
            os.mkfifo(folder / f"{peer}-to-{rank}")
            readers[peer] = _open(folder / f"{peer}-to-{rank}", "r")
        barrier()
        writers = {peer: _open(folder / f"{rank}-to-{peer}", "w") for peer in peers}
        barrier()  # A pipe without a writer would read as closed.
        return cls([None if peer == rank else _Link(readers[peer], writers[peer]) for peer in range(size)])

    def among(self, ranks: Sequence[int]) -> "Pipes":
        return Pipes([self._links[rank] for rank in ranks])

    def takes(self, bytes_from_each: int) -> bool:
        return 0 < bytes_from_each * (len(self._links) - 1) <= _MOST_BYTES

    def all_reduce(self, x: Tensor) -> None:
        """Every rank sums in the same order, and so gets the same bits."""
        gathered = x.new_empty(len(self._links), *x.shape)
        self.all_gather(gathered, x.contiguous())
        torch.sum(gathered, 0, dtype=x.dtype, out=x)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self._exchange([_bytes_of(x)] * len(self._links), self._split(out))

    def all_to_all(self, out: Tensor, x: Tensor) -> None:
        self._exchange(self._split(x), self._split(out))

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None:
        received = out.new_empty(len(self._links), *out.shape)
        self.all_to_all(received, x)
        torch.sum(received, 0, dtype=out.dtype, out=out)

    def _split(self, tensor: Tensor) -> list[memoryview]:
        whole = _bytes_of(tensor)
        size = len(whole) // len(self._links)
        return [whole[start : start + size] for start in range(0, len(whole), size)]

    def _exchange(self, outgoing: list[memoryview], incoming: list[memoryview]) -> None:
        """Writes and reads take turns, since a message may be larger than its pipe."""
        unwritten = {}
        unread = {}
        for link, sent, received in zip(self._links, outgoing, incoming):
            if link:
                unwritten[link.writer] = sent
                unread[link.reader] = received
            else:
                received[:] = sent
        waits = 0
        while unwritten or unread:
            if _advance(unwritten, FileIO.write) + _advance(unread, FileIO.readinto):
                waits = 0
            elif waits < _YIELDS:
                waits += 1
                os.sched_yield()
            else:
                _sleep_until_ready(unread, unwritten)


def _advance(remaining: dict[FileIO, memoryview], move: Callable[[FileIO, memoryview], int | None]) -> int:
    """Move what each pipe has room or data for. Returns the bytes moved."""
    total = 0
    for pipe, buffer in list(remaining.items()):
        count = move(pipe, buffer)
        if count == 0:
            raise ConnectionError("another rank has closed its pipe")
        if count == len(buffer):
            del remaining[pipe]
        elif count:
            remaining[pipe] = buffer[count:]
        total += count or 0
    return total


def _sleep_until_ready(readers: dict[FileIO, memoryview], writers: dict[FileIO, memoryview]) -> None:
    poll = select.poll()
    for reader in readers:
        poll.register(reader, select.POLLIN)
    for writer in writers:
        poll.register(writer, select.POLLOUT)
    poll.poll()


def _open(path: Path, mode: str) -> FileIO:
    return FileIO(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
