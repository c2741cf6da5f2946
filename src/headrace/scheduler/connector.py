"""The scheduler's side of the pool and the handoff: it orders copies, and pins pages until those end."""

from collections import Counter

from headrace.cache_groups import Group
from headrace.messages import Fetch, Hold, Save, Tail
from headrace.scheduler.kv_cache_manager import KVCacheManager
from headrace.scheduler.sequence import Sequence

Order = Fetch | Save | Hold


class ConnectorScheduler:
    def __init__(self, kv_cache: KVCacheManager, pooled: bool) -> None:
        self._kv_cache = kv_cache
        self._pools = kv_cache.pools
        self._pooled = pooled
        self._orders: list[Order] = []
        self._pending_saves: dict[Group, Counter[int]] = {group: Counter() for group in self._pools}  # by page

    def take_orders(self) -> list[Order]:
        orders = self._orders
        self._orders = []
        return orders

    def wants_fetch(self, sequence: Sequence, num_found: int) -> bool:
        """Whether a prefill instance or the pool may have more than the pages that the prefix cache has."""
        is_handed_off = sequence.request.source is not None and sequence.started_at is None
        return is_handed_off or (self._pooled and num_found < self._kv_cache.num_reusable_pages(sequence))

    def fetch(self, sequence: Sequence) -> None:
        """Order a copy into a sequence's new pages."""
        order = Fetch(
            request=sequence.request.id,
            hashes=sequence.page_hashes(0, self._kv_cache.num_reusable_pages(sequence)),
            pages=sequence.pages[:],
            first=sequence.num_published_pages,
            tokens=sequence.num_reusable_tokens,
            tails=sequence.blank_tails,
        )
        self._orders.append(order)

    def offer_prompt(self, sequence: Sequence) -> None:
        """Make a prompt that has just been computed available to a decode instance and to the pool."""
        if sequence.awaits_handoff:
            num_pages = -(-sequence.num_prompt_tokens // sequence.page_size)
            tails = self._kv_cache.tails_of_prompt(sequence)
            self._order(Hold(sequence.request, sequence.pages[:num_pages], tails))
        self.save(sequence)

    def save(self, sequence: Sequence) -> None:
        """Order a copy of a sequence's full pages to the pool, if it has new ones."""
        num_pages = sequence.num_published_pages
        if not self._pooled or num_pages <= sequence.num_saved_pages:
            return
        tails = self._kv_cache.cached_tails(sequence)
        order = Save(sequence.page_hashes(0, num_pages), sequence.pages[:num_pages], tails)
        if self._is_pool_behind(order):
            return
        self._order(order)
        sequence.num_saved_pages = num_pages

    def unpin(self, order: Save | Hold) -> None:
        for run in _runs_of(order):
            self._pools[run.group].release(run.pages)
            if isinstance(order, Save):
                saves = self._pending_saves[run.group]
                for page in run.pages:
                    saves[page] -= 1
                    if not saves[page]:
                        del saves[page]

    def _is_pool_behind(self, order: Save) -> bool:
        """Whether saves pin over half of a group beside this one's pages, so that a slow pool starves the sequences."""
        for group, saves in self._pending_saves.items():
            own_pages = {page for run in _runs_of(order) if run.group == group for page in run.pages}
            num_others = len(saves) - sum(page in saves for page in own_pages)
            if num_others > self._pools[group].size // 2:
                return True
        return False

    def _order(self, order: Save | Hold) -> None:
        for run in _runs_of(order):
            self._pools[run.group].pin(run.pages)
            if isinstance(order, Save):
                self._pending_saves[run.group].update(run.pages)
        self._orders.append(order)


def _runs_of(order: Save | Hold) -> list[Tail]:
    return [Tail("full", 0, order.pages), *order.tails]
