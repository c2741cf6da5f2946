"""The sequences that wait to start: lowest `priority` first, and within one priority in the order of their places."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Iterator, Mapping

from headrace.scheduler.sequence import Sequence


class RequestQueue(Mapping[int, Sequence]):
    """Reads as a mapping from request id to sequence, in the order of service."""

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._lines: dict[int, OrderedDict[int, None]] = {}  # the request ids of each priority
        self._priorities: list[int] = []  # the keys of `_lines`, sorted

    def __len__(self) -> int:
        return len(self._sequences)

    def __getitem__(self, request_id: int) -> Sequence:
        return self._sequences[request_id]

    def __iter__(self) -> Iterator[int]:
        for priority in self._priorities:
            yield from self._lines[priority]

    def add(self, sequence: Sequence, at_front: bool = False) -> None:
        """Queue a sequence behind, or in front of, the others of its priority."""
        request = sequence.request
        if request.priority not in self._lines:
            self._lines[request.priority] = OrderedDict()
            insort(self._priorities, request.priority)
        line = self._lines[request.priority]
        line[request.id] = None
        line.move_to_end(request.id, last=not at_front)
        self._sequences[request.id] = sequence

    def discard(self, request_id: int) -> None:
        sequence = self._sequences.pop(request_id, None)
        if sequence is None:
            return
        priority = sequence.request.priority
        del self._lines[priority][request_id]
        if not self._lines[priority]:
            del self._lines[priority]
            self._priorities.remove(priority)
