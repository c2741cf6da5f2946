"""Gives sequences their pages, and keeps the prefix cache."""

from headrace.scheduler.pages import PagePool
from headrace.scheduler.sequence import Sequence


class KVCacheManager:
    def __init__(self, pages: PagePool, page_size: int, prefix_caching: bool) -> None:
        self.pages = pages
        self.page_size = page_size
        self._prefix_caching = prefix_caching

    def num_reusable_pages(self, sequence: Sequence) -> int:
        """How many of a sequence's leading pages a cache may supply."""
        if not self._prefix_caching:
            return 0
        return sequence.num_reusable_tokens // self.page_size

    def find_prefix(self, sequence: Sequence) -> list[int]:
        """Those of them that the prefix cache has."""
        return self.pages.find(sequence.iter_page_hashes(self.num_reusable_pages(sequence)))

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """What a waiting sequence would have to compute if it started now."""
        return sequence.num_tokens - len(self.find_prefix(sequence)) * self.page_size

    def unpublished_hashes(self, sequence: Sequence) -> list[bytes]:
        """The pages of a prompt that the prefix cache will have once the sequence has computed them."""
        if not self._prefix_caching:
            return []
        return sequence.page_hashes(sequence.num_published_pages, sequence.num_prompt_tokens // self.page_size)

    def allocate(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Give a sequence pages for all its tokens, starting with its cached prefix, if there are enough."""
        pages = self.pages.acquire(prefix, total=-(-sequence.num_tokens // self.page_size))
        if pages is None:
            return False
        sequence.pages = pages
        sequence.num_slots = len(pages) * self.page_size
        sequence.num_published_pages = len(prefix)
        sequence.num_computed_tokens = len(prefix) * self.page_size
        return True

    def reserve(self, sequence: Sequence, num_tokens: int) -> bool:
        """Add pages until a sequence has slots for this many tokens, or until they run out."""
        while sequence.num_slots < num_tokens:
            if not self.pages.grow(sequence.pages):
                return False
            sequence.num_slots += self.page_size
        return True

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """Offer the prefix cache the full pages among a sequence's first tokens, which the device has written."""
        first = sequence.num_published_pages
        stop = num_tokens // self.page_size
        if stop > first and self._prefix_caching:
            for page, page_hash in zip(sequence.pages[first:stop], sequence.page_hashes(first, stop)):
                self.pages.publish(page, page_hash)
            sequence.num_published_pages = stop

    def free(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.pages = []
        sequence.num_slots = 0
