"""The instances behind a router, and the choice between them."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from itertools import takewhile
from urllib.parse import urlsplit

import aiohttp

from headrace.errors import UserError

UNREACHABLE = (aiohttp.ClientError, TimeoutError)

_BLOCK_BYTES = 256  # of a prompt, about a page's worth
_BLOCKS_PER_REQUEST = 4  # One request in progress offsets this many known blocks.
_MAX_PROMPT_BLOCKS = 1024
_REMEMBERED_BLOCKS = 2**17  # for each instance


def prefix_hashes(prompt: bytes, salt: object) -> list[int]:
    """A hash of each whole block and all before it. A collision costs only a poorer choice."""
    hashes = []
    previous = hash(salt)
    for block in range(min(len(prompt) // _BLOCK_BYTES, _MAX_PROMPT_BLOCKS)):
        start = block * _BLOCK_BYTES
        previous = hash((previous, prompt[start : start + _BLOCK_BYTES]))
        hashes.append(previous)
    return hashes


class Instance:
    """A server's address, its health, its load and the prefixes that it has been sent."""

    def __init__(self, url: str, role: str) -> None:
        if not _is_http_url(url):
            raise UserError(f"an instance is a URL such as http://127.0.0.1:8001, not {url!r}")
        self.url = url.rstrip("/")
        address = urlsplit(self.url)
        self.name = address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()  # without any password
        self.role = role
        self.healthy = False
        self.num_in_progress = 0
        self.num_served = 0
        self.num_failures = 0
        self.num_blocks = 0  # of all the prompts that it has been sent
        self.num_known_blocks = 0
        self._waits: set[asyncio.Timeout] = set()
        self._seen_blocks: OrderedDict[int, None] = OrderedDict()

    def cost(self, hashes: Sequence[int]) -> tuple[int, int]:
        """Lower is better. A tie goes to the instance that has served fewer requests."""
        return self.num_in_progress * _BLOCKS_PER_REQUEST - self._count_known(hashes), self.num_served

    @contextmanager
    def serving(self, hashes: Sequence[int]) -> Iterator[None]:
        """Count a request as in progress."""
        self.num_blocks += len(hashes)
        self.num_known_blocks += self._count_known(hashes)
        self._remember(hashes)
        self.num_served += 1
        self.num_in_progress += 1
        try:
            yield
        finally:
            self.num_in_progress -= 1

    @asynccontextmanager
    async def awaited(self) -> AsyncIterator[None]:
        """For a block that waits for this instance. It raises one of UNREACHABLE if the instance fails."""
        try:
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    yield
                finally:
                    self._waits.discard(wait)
        except UNREACHABLE:
            self.healthy = False
            self.num_failures += 1
            raise

    def abandon_requests(self) -> None:
        """Make every wait for this instance time out."""
        while self._waits:
            self._waits.pop().reschedule(0)

    def _count_known(self, hashes: Sequence[int]) -> int:
        return len(list(takewhile(self._seen_blocks.__contains__, hashes)))

    def _remember(self, hashes: Sequence[int]) -> None:
        for block in reversed(hashes):  # A prompt's end is forgotten before its start.
            self._seen_blocks[block] = None
            self._seen_blocks.move_to_end(block)
        while len(self._seen_blocks) > _REMEMBERED_BLOCKS:
            self._seen_blocks.popitem(last=False)


def by_preference(instances: list[Instance], hashes: Sequence[int] = ()) -> list[Instance]:
    """The healthy ones, from the best mix of known prefix and light load."""
    healthy = [instance for instance in instances if instance.healthy]
    return sorted(healthy, key=lambda instance: instance.cost(hashes))


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:  # from a bad port or IPv6 address
        return False
