"""What the engine asks of a replica's ranks, and what each answers.

`first` and `end` are logical pages: places in a sequence's list of pages.
"""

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

    parallel_config: ParallelConfig
    endpoints: list[Endpoint]  # of the replica's ranks
    pages: list[int]


class LoadPages(Struct, tag=True):
    """Fill pages from the pool."""

    fingerprint: bytes
    hashes: list[bytes]
    pages: list[int]
    first: int
    seconds_per_page: float | None  # what computing would take, once that has been measured


class SavePages(Struct, tag=True):
    """Put pages in the pool."""

    fingerprint: bytes
    hashes: list[bytes]
    pages: list[int]


class PullPages(Struct, tag=True):
    """Fill pages from a prefill instance."""

    offer: Offer
    pages: list[int]
    first: int


class Describe(Struct, tag=True):
    """Asks for the rank's endpoint."""


class JobResult(Struct):
    """Once this is sent, the job reads and writes no page."""

    end: int = 0  # the first page of which this rank lacks a part
    moved_bytes: int = 0
    failure: str | None = None
    endpoint: Endpoint | None = None


Job = LoadPages | SavePages | PullPages | Describe
