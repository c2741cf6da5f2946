"""The scheduler's side of the pool and the handoff: it orders copies, and pins pages until those end."""

from headrace.messages import Fetch, Hold, Save
from headrace.scheduler.kv_cache_manager import KVCacheManager
from headrace.scheduler.sequence import Sequence

Order = Fetch | Save | Hold


class ConnectorScheduler:
    def __init__(self, kv_cache: KVCacheManager, pooled: bool) -> None:
        self._kv_cache = kv_cache
        self._pages = kv_cache.pages
        self._pooled = pooled
        self._orders: list[Order] = []
        self._num_pages_being_saved = 0

    def take_orders(self) -> list[Order]:
        orders = self._orders
        self._orders = []
        return orders

    def fetch(self, sequence: Sequence) -> bool:
        """Order a copy into a sequence's new pages, if a prefill instance or the pool may have what it lacks."""
        num_reusable = self._kv_cache.num_reusable_pages(sequence)
        num_found = sequence.num_published_pages
        is_handed_off = sequence.request.source is not None and sequence.started_at is None
        may_be_in_pool = self._pooled and num_found < num_reusable
        if not is_handed_off and not may_be_in_pool:
            return False
        order = Fetch(
            request=sequence.request.id,
            hashes=sequence.page_hashes(0, num_reusable),
            pages=sequence.pages[:],
            first=num_found,
            tokens=sequence.num_reusable_tokens,
        )
        self._orders.append(order)
        return True

    def offer_prompt(self, sequence: Sequence) -> None:
        """Make a prompt that has just been computed available to a decode instance and to the pool."""
        is_first_time = len(sequence.tokens) == sequence.num_prompt_tokens  # and not after a preemption
        if sequence.request.lease and is_first_time:
            num_pages = -(-sequence.num_prompt_tokens // sequence.page_size)
            self._orders.append(Hold(sequence.request, self._pin(sequence, num_pages)))
        self.save(sequence)

    def save(self, sequence: Sequence) -> None:
        """Order a copy of a sequence's full pages to the pool, if it has new ones."""
        num_pages = sequence.num_published_pages
        if not self._pooled or num_pages <= sequence.num_saved_pages:
            return
        if self._num_pages_being_saved > self._pages.size // 2:
            return  # A slow pool may not take more than half the cache from the sequences.
        self._orders.append(Save(sequence.page_hashes(0, num_pages), self._pin(sequence, num_pages)))
        sequence.num_saved_pages = num_pages
        self._num_pages_being_saved += num_pages

    def unpin(self, order: Save | Hold) -> None:
        self._pages.release(order.pages)
        if isinstance(order, Save):
            self._num_pages_being_saved -= len(order.pages)

    def _pin(self, sequence: Sequence, num_pages: int) -> list[int]:
        pages = sequence.pages[:num_pages]
        self._pages.pin(pages)
        return pages
