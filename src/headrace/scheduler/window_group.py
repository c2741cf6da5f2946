"""The pages of sliding-window layers. A sequence takes them a step at a time, and gives back those behind it."""

from dataclasses import dataclass

from headrace.cache_groups import most_window_pages
from headrace.messages import Plan, Tail
from headrace.scheduler.bounded_group import BoundedGroup
from headrace.scheduler.sequence import Sequence


@dataclass
class _Held:
    """A sequence's pages, from its logical page `first` on."""

    pages: list[int]
    first: int
    first_unpublished: int
    first_unsent: int  # to the device's row
    next_advance: int = 0  # in tokens: until then there is nothing to publish or to release


class WindowGroup(BoundedGroup):
    name = "window"

    def __init__(self, num_pages: int, *, page_size: int, prefix_caching: bool, window: int) -> None:
        super().__init__(num_pages, page_size=page_size, prefix_caching=prefix_caching, window=window)
        self.most_tail_pages = most_window_pages(page_size=page_size, window=window)
        self._held: dict[Sequence, _Held] = {}

    def tokens_at_start(self, sequence: Sequence, num_cached_tokens: int) -> int:
        """A sequence is admitted with slots for this many tokens. After those it frees pages as it takes new ones."""
        return min(sequence.num_tokens, num_cached_tokens + self.window)

    def has_room(self, sequence: Sequence, hit: Tail, *, will_fetch: bool) -> bool:
        num_cached_pages = hit.first + len(hit.pages)
        tokens = self.tokens_at_start(sequence, num_cached_pages * self.page_size)
        num_new_pages = -(-tokens // self.page_size) - num_cached_pages
        if will_fetch:  # The blank pages are enough to go on with, if the fetch does not fill them.
            num_new_pages = self.num_blank_pages(sequence) + 1
        return self.pages.has_room(hit.pages, num_new_pages)

    def start(self, sequence: Sequence, tail: Tail) -> None:
        self._held[sequence] = _Held(tail.pages, tail.first, first_unpublished=tail.first, first_unsent=tail.first)

    def grow(self, sequence: Sequence) -> bool:
        """Add a sequence's next page, if there is one."""
        return self.pages.grow(self._held[sequence].pages)

    def add_to_plan(self, plan: Plan, batch: list[Sequence]) -> None:
        for sequence in batch:
            held = self._held[sequence]
            stop = held.first + len(held.pages)
            if held.first_unsent == stop:
                continue
            for logical_page in range(max(held.first_unsent, held.first), stop):
                plan.window_pages.append((sequence.row, logical_page, held.pages[logical_page - held.first]))
            held.first_unsent = stop

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        held = self._held[sequence]
        if num_tokens < held.next_advance:
            return
        num_full_pages = num_tokens // self.page_size
        if self._prefix_caching and held.first_unpublished < num_full_pages:
            hashes = sequence.page_hashes(held.first_unpublished, num_full_pages)
            for page, page_hash in zip(held.pages[held.first_unpublished - held.first :], hashes):
                self.pages.publish(page, page_hash)
            held.first_unpublished = num_full_pages

        # The tail of the last boundary before the newest token stays, for a later prompt and for the handoff.
        boundary = max(num_tokens - 1, 0) // self.page_size * self.page_size
        self._release_before(sequence, self.pages_to_resume(boundary).start)
        held.next_advance = boundary + self.page_size

    def tail_of_prompt(self, sequence: Sequence) -> Tail:
        held = self._held[sequence]
        needed = self.pages_to_resume(sequence.num_prompt_tokens - 1)
        return Tail(self.name, needed.start, held.pages[needed.start - held.first : needed.stop - held.first])

    def free(self, sequence: Sequence) -> None:
        self.pages.release(self._held.pop(sequence).pages)

    def _release_before(self, sequence: Sequence, stop: int) -> None:
        held = self._held[sequence]
        if stop <= held.first:
            return
        wanted = [self.pages_to_resume(point) for point in sequence.resume_points]
        for logical_page, page in zip(range(held.first, stop), held.pages):
            self.pages.release([page])
            if not any(logical_page in pages for pages in wanted):
                self.pages.demote(page)
        del held.pages[: stop - held.first]
        held.first = stop
