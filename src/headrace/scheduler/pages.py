"""Which cache pages are in use, and which idle ones still hold a prefix worth finding."""

from collections import OrderedDict


class PagePool:
    """Page p is on context rank p mod `ranks`, and so is a sequence's p-th page. Each rank has its own free lists."""

    def __init__(self, size: int, ranks: int = 1) -> None:
        self.size, self._ranks = size, ranks
        self._users = [0] * size
        self._blank = [list(reversed(range(rank, size, ranks))) for rank in range(ranks)]
        self._idle: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(ranks)]  # findable; oldest first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return self.size - sum(map(len, self._blank)) - sum(map(len, self._idle))

    def find(self, hashes: list[bytes]) -> list[int]:
        """The pages of the longest cached run at the start of `hashes`."""
        pages = []
        for page_hash in hashes:
            if (page := self._page_of.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, found: list[int], total: int) -> list[int] | None:
        """Share the `found` pages and add new ones up to `total`, or do nothing if there are too few."""
        ranks = self._ranks
        for rank, (blank, idle) in enumerate(zip(self._blank, self._idle)):
            held = sum(page not in idle for page in found[rank::ranks])
            if len(range(rank, total, ranks)) - held > len(blank) + len(idle):
                return None
        for page in found:
            self._idle[page % ranks].pop(page, None)
            self._users[page] += 1
        pages = found[:]
        while len(pages) < total:
            self.grow(pages)
        return pages

    def grow(self, pages: list[int]) -> bool:
        """Add a sequence's next page, if there is one."""
        rank = len(pages) % self._ranks
        if self._blank[rank]:
            page = self._blank[rank].pop()
        elif self._idle[rank]:
            page, _ = self._idle[rank].popitem(last=False)
            del self._page_of[self._hash_of.pop(page)]
        else:
            return False
        self._users[page] = 1
        pages.append(page)
        return True

    def pin(self, pages: list[int]) -> None:
        """Add a user to pages that have one."""
        for page in pages:
            self._users[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._hash_of:
                self._idle[page % self._ranks][page] = None
            else:
                self._blank[page % self._ranks].append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Make a full, written page findable, unless another page already holds the same prefix."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash
