"""The instances behind a router, and the choice between them."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from headrace.errors import UserError

_BLOCK_BYTES = 256  # of a prompt, about a page's worth. One request in progress offsets _BLOCKS_PER_REQUEST of them.
_BLOCKS_PER_REQUEST = 4
_MAX_BLOCKS = 1024  # of one prompt
_REMEMBERED = 2**17  # blocks for each instance


def prefix_hashes(prompt: bytes) -> list[int]:
    """A collision costs only a poorer choice."""
    hashes = [0]
    for end in range(_BLOCK_BYTES, min(len(prompt), _MAX_BLOCKS * _BLOCK_BYTES) + 1, _BLOCK_BYTES):
        hashes.append(hash((hashes[-1], prompt[end - _BLOCK_BYTES : end])))
    return hashes[1:]


class Instance:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise UserError(f"an instance is a URL such as http://127.0.0.1:8001, not {url!r}")
        self.url, self.healthy, self.in_progress, self.served = url.rstrip("/"), False, 0, 0
        self._seen: OrderedDict[int, None] = OrderedDict()

    def cost(self, hashes: list[int]) -> tuple[int, int]:
        known = next((count for count, block in enumerate(hashes) if block not in self._seen), len(hashes))
        return self.in_progress * _BLOCKS_PER_REQUEST - known, self.served

    @contextmanager
    def serving(self, hashes: list[int]) -> Iterator[None]:
        for block in reversed(hashes):
            self._seen[block] = None
            self._seen.move_to_end(block)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        self.in_progress, self.served = self.in_progress + 1, self.served + 1
        try:
            yield
        finally:
            self.in_progress -= 1


def by_preference(instances: list[Instance], hashes: list[int]) -> list[Instance]:
    """The healthy ones, from the best mix of known prefix and light load."""
    return sorted((instance for instance in instances if instance.healthy), key=lambda instance: instance.cost(hashes))
