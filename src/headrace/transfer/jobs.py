"""What the engine asks of a replica's ranks, and what each answers.

`first` and `end` are logical pages: places in a sequence's list of pages. `pages` are the full group's,
and `tails` are those of a model's other groups.
"""

from msgspec import Struct

from headrace.cache_groups import Group, pages_to_resume
from headrace.messages import Tail
from headrace.parallel_config import ParallelConfig


class Endpoint(Struct):
    """How to read one rank's cache from outside."""

    name: str
    metadata: bytes
    address: int  # of the full group's memory, or 0 if that holds no bytes
    gpu: int | None
    tail_addresses: dict[Group, int] = {}  # of the other groups' memory

    def address_of(self, group: Group) -> int:
        return self.address if group == "full" else self.tail_addresses[group]


class Offer(Struct, tag=True):
    """A prefill instance's pages of one prompt."""

    parallel_config: ParallelConfig
    endpoints: list[Endpoint]  # of the replica's ranks
    pages: list[int]
    tails: list[Tail] = []


class FindResumePoint(Struct, tag=True):
    """Asks for the last `end` beyond `first` at which the pool has all that this rank needs to resume."""

    fingerprint: bytes
    hashes: list[bytes]
    first: int
    page_size: int
    window: int
    seconds_used: float  # of the pool's timeout, by this request's earlier jobs

    def tail_pages(self, group: Group, end: int) -> range:
        """The logical pages that a group needs in order to resume after the first `end` pages."""
        return pages_to_resume(group, end * self.page_size, page_size=self.page_size, window=self.window)


class LoadPages(Struct, tag=True):
    """Fill pages from the pool. Tails serve only the end of the last page, so with any it is all or nothing."""

    fingerprint: bytes
    hashes: list[bytes]
    pages: list[int]
    first: int
    seconds_per_page: float | None  # what computing would take, once that has been measured
    tails: list[Tail]
    seconds_used: float  # of the pool's timeout, by this request's earlier jobs


class SavePages(Struct, tag=True):
    """Put pages in the pool."""

    fingerprint: bytes
    hashes: list[bytes]
    pages: list[int]
    tails: list[Tail]


class PullPages(Struct, tag=True):
    """Fill pages from a prefill instance."""

    offer: Offer
    pages: list[int]
    first: int
    tails: list[Tail] = []


class Describe(Struct, tag=True):
    """Asks for the rank's endpoint."""


class JobResult(Struct):
    """Once this is sent, the job reads and writes no page."""

    end: int = 0  # the first page of which this rank lacks a part
    moved_bytes: int = 0
    failure: str | None = None
    endpoint: Endpoint | None = None
    # The rest is for `FindResumePoint`.
    shared_end: int = 0  # how far the pool has this rank's full pages, or 0 if it has none beyond `first`
    seconds_used: float = 0.0  # of the pool's timeout, by now


Job = FindResumePoint | LoadPages | SavePages | PullPages | Describe
