"""Which cache pages are in use, and which idle ones still hold a prefix worth finding."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Page p is on context rank p mod `ranks`. Any page can take any place in a sequence."""

    def __init__(self, size: int, ranks: int = 1) -> None:
        self.size = size
        self.in_use = 0
        self._ranks = ranks
        self._ref_counts = [0] * size
        # Each rank's free pages: those that hold nothing, and those that can still be found, oldest first.
        self._blank = [list(reversed(range(rank, size, ranks))) for rank in range(ranks)]
        self._idle: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(ranks)]
        self._demoted: OrderedDict[int, None] = OrderedDict()  # idle pages that are evicted before the others
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_spare(self) -> int:
        """The pages that can be taken without evicting any but demoted ones."""
        return sum(map(len, self._blank)) + len(self._demoted)

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached run at the start of `hashes`."""
        pages = []
        for page_hash in hashes:
            if (page := self._page_of.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def has_room(self, found: list[int], num_new: int) -> bool:
        """Whether the `found` pages can be pinned, and this many more taken."""
        num_idle = sum(not self._ref_counts[page] for page in found)
        return self.in_use + num_idle + num_new <= self.size

    def take(self, count: int) -> list[int]:
        """New pages, for which there must be room."""
        pages: list[int] = []
        for _ in range(count):
            self.grow(pages)
        assert len(pages) == count
        return pages

    def grow(self, pages: list[int]) -> bool:
        """Add a sequence's next page, if there is one."""
        if self.in_use == self.size:
            return False
        rank = self._next_rank(pages)
        if self._blank[rank]:
            page = self._blank[rank].pop()
        else:
            page = next(iter(self._demoted or self._idle[rank]))
            self._leave_idle(page)
            del self._page_of[self._hash_of.pop(page)]
        self._ref_counts[page] = 1
        self.in_use += 1
        pages.append(page)
        return True

    def pin(self, pages: list[int]) -> None:
        """Add a reference to pages that are in use, or that `find` has just returned."""
        for page in pages:
            if not self._ref_counts[page]:
                self._leave_idle(page)
                self.in_use += 1
            self._ref_counts[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            self.in_use -= 1
            if page in self._hash_of:
                self._idle[page % self._ranks][page] = None
            else:
                self._blank[page % self._ranks].append(page)

    def touch(self, pages: list[int]) -> None:
        """Have those of these pages that are idle evicted last."""
        self.pin(pages)
        self.release(pages)

    def demote(self, page: int) -> None:
        """Have a page evicted before those that a prompt is likelier to want, if it is idle."""
        assert self._ranks == 1
        if page in self._idle[0]:
            self._demoted[page] = None

    def publish(self, page: int, page_hash: bytes) -> None:
        """Make a full, written page findable, unless another holds the same prefix and is not about to be evicted."""
        twin = self._page_of.get(page_hash)
        if twin is not None:
            if twin not in self._demoted:
                return
            self._leave_idle(twin)
            del self._hash_of[twin]
            self._blank[twin % self._ranks].append(twin)
        self._page_of[page_hash] = page
        self._hash_of[page] = page_hash

    def _leave_idle(self, page: int) -> None:
        del self._idle[page % self._ranks][page]
        self._demoted.pop(page, None)

    def _next_rank(self, pages: list[int]) -> int:
        """The rank for a sequence's next page.

        Each run of `ranks` pages takes one from every rank, so that they share the attention over a long context.
        Within a run the emptiest rank goes first, so that they share many short ones too. A full rank is passed over.
        """
        if self._ranks == 1:
            return 0
        run_start = len(pages) - len(pages) % self._ranks
        taken = {page % self._ranks for page in pages[run_start:]}
        with_room = [rank for rank in range(self._ranks) if self._blank[rank] or self._idle[rank]]
        return max(with_room, key=lambda rank: (rank not in taken, len(self._blank[rank]), len(self._idle[rank])))
