"""What the engine asks of a replica's ranks, and what each answers. A column is a page's place in its sequence."""

from msgspec import Struct

from headrace.parallel_config import ParallelConfig


class Endpoint(Struct):
    """How to read one rank's cache from outside."""

    name: str
    metadata: bytes
    address: int
    gpu: int | None


class Offer(Struct, tag=True):
    """A prefill instance's pages of one prompt."""

    layout: ParallelConfig
    endpoints: list[Endpoint]  # of the replica's ranks
    pages: list[int]


class LoadPages(Struct, tag=True):
    """From the pool, starting at column `first`."""

    fingerprint: bytes
    hashes: list[bytes]
    pages: list[int]
    first: int
    seconds_per_page: float  # A load that falls behind this pace is slower than computing, and stops.


class SavePages(Struct, tag=True):
    fingerprint: bytes
    hashes: list[bytes]
    pages: list[int]


class PullPages(Struct, tag=True):
    """From a prefill instance, starting at column `first`."""

    offer: Offer
    pages: list[int]
    first: int


class Describe(Struct, tag=True):
    """Asks for the rank's endpoint."""


class JobResult(Struct):
    """Once this is sent, the job reads and writes no page."""

    end: int = 0  # the first column of which this rank lacks a part
    moved_bytes: int = 0
    failure: str | None = None
    endpoint: Endpoint | None = None


Job = LoadPages | SavePages | PullPages | Describe
