"""Which cache pages are in use, and which idle ones still hold a prefix worth finding."""

from collections import OrderedDict


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._blank = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Findable but unused; oldest first.
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    @property
    def in_use(self) -> int:
        return self.size - self.available

    def find(self, hashes: list[bytes]) -> list[int]:
        """The pages of the longest cached run at the start of `hashes`."""
        pages = []
        for page_hash in hashes:
            if (page := self._page_of.get(page_hash)) is None:
                break
            pages.append(page)
        return pages

    def acquire(self, found: list[int], fresh: int) -> list[int] | None:
        """Share the `found` pages and add `fresh` new ones, or do nothing if there are too few."""
        if fresh + sum(page in self._idle for page in found) > self.available:
            return None
        for page in found:
            self._idle.pop(page, None)
        pages = found + [self._blank.pop() if self._blank else self._evict() for _ in range(fresh)]
        for page in pages:
            self._users[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Last first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._hash_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Make a full, written page findable, unless another page already holds the same prefix."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
