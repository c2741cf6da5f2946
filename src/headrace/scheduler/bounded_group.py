"""What the window and state groups share: a sequence can resume only where they still have its tail."""

from abc import ABC, abstractmethod
from typing import ClassVar

from headrace.cache_groups import Group, pages_to_resume
from headrace.messages import Plan, Tail
from headrace.scheduler.pages import PagePool
from headrace.scheduler.sequence import Sequence


class BoundedGroup(ABC):
    """Gives sequences one group's pages, and keeps its prefix cache. A page has the hash of its logical page."""

    name: ClassVar[Group]
    most_tail_pages: int  # at any position

    def __init__(self, num_pages: int, *, page_size: int, prefix_caching: bool, window: int = 0) -> None:
        self.pages = PagePool(num_pages)
        self.page_size = page_size
        self.window = window
        self._prefix_caching = prefix_caching

    def pages_to_resume(self, tokens: int) -> range:
        return pages_to_resume(self.name, tokens, page_size=self.page_size, window=self.window)

    def find(self, sequence: Sequence, num_pages: int) -> Tail:
        """The cached tail for resuming after these leading pages, as far as its first missing page."""
        needed = self.pages_to_resume(num_pages * self.page_size)
        return Tail(self.name, needed.start, self.pages.find(sequence.page_hashes(needed.start, needed.stop)))

    def last_resume_point(self, sequence: Sequence, num_pages: int) -> int:
        """The most leading pages, up to `num_pages`, after which the whole tail is cached."""
        tail_length = len(self.pages_to_resume(num_pages * self.page_size))
        point = num_pages
        hashes = sequence.page_hashes(0, num_pages)
        for logical_page in reversed(range(num_pages)):
            if logical_page < point - tail_length:
                break
            if hashes[logical_page] not in self.pages:
                point = logical_page
        return point

    def num_blank_pages(self, sequence: Sequence) -> int:
        """What a fetch needs for the tail of any point at which it may end."""
        return min(self.most_tail_pages, -(-sequence.num_tokens // self.page_size))

    @abstractmethod
    def has_room(self, sequence: Sequence, hit: Tail, *, will_fetch: bool) -> bool:
        """Whether a sequence can start from this hit. A fetch needs blank pages for a later tail too."""

    @abstractmethod
    def start(self, sequence: Sequence, tail: Tail) -> None:
        """Have a sequence go on from its computed tokens, with this tail. It takes over a reference to each page."""

    @abstractmethod
    def add_to_plan(self, plan: Plan, batch: list[Sequence]) -> None:
        """Tell the device of this group's pages. `batch` has the sequence of each entry."""

    @abstractmethod
    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        """The device has computed this many tokens for good. Publish what is new, and release what is behind."""

    @abstractmethod
    def tail_of_prompt(self, sequence: Sequence) -> Tail:
        """What a decode instance needs to compute the last token of a prompt that has just ended."""

    @abstractmethod
    def free(self, sequence: Sequence) -> None: ...
