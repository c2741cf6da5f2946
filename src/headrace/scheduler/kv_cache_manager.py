"""Gives sequences their pages in every cache group, and keeps the prefix cache."""

from typing import NamedTuple

from headrace.cache_groups import BoundedGroups, Group
from headrace.messages import Plan, Tail
from headrace.scheduler.bounded_group import BoundedGroup
from headrace.scheduler.pages import PagePool
from headrace.scheduler.sequence import Sequence
from headrace.scheduler.state_group import StateGroup
from headrace.scheduler.window_group import WindowGroup

# A chat template may rewrite the end of a prompt in the next turn, so the prompt's resume point is this far back.
PROMPT_MARGIN_TOKENS = 32
_REFRESH_TOKENS = 64  # A sequence that is decoding saves its tails from eviction this often.
_RESUME_POINT = b"resume at "  # before a page's hash, it stands for the tails that end with that page


class Prefix(NamedTuple):
    """What the prefix cache has of a sequence."""

    pages: list[int]  # of the full group, up to the last point at which every group can resume
    num_shared_pages: int  # that the full group has, which may be more


class KVCacheManager:
    def __init__(self, pages: PagePool, page_size: int, prefix_caching: bool, groups: BoundedGroups) -> None:
        self.pages = pages
        self.page_size = page_size
        self._prefix_caching = prefix_caching
        self._window = None
        self._states = None
        if groups.window:
            self._window = WindowGroup(
                groups.num_window_pages, page_size=page_size, prefix_caching=prefix_caching, window=groups.window
            )
        if groups.num_states:
            self._states = StateGroup(groups.num_states, page_size=page_size, prefix_caching=prefix_caching)
        self._bounded: list[BoundedGroup] = [group for group in (self._window, self._states) if group]
        self.pools: dict[Group, PagePool] = {"full": pages}
        self.pools.update((group.name, group.pages) for group in self._bounded)

    @property
    def has_states(self) -> bool:
        return self._states is not None

    @property
    def usage(self) -> float:
        """The share of the pages that are in use, in the fullest group."""
        return max(pool.in_use / pool.size for pool in self.pools.values())

    # The prefix cache

    def num_reusable_pages(self, sequence: Sequence) -> int:
        """How many of a sequence's leading pages a cache may supply."""
        if not self._prefix_caching:
            return 0
        return sequence.num_reusable_tokens // self.page_size

    def find_prefix(self, sequence: Sequence) -> Prefix:
        """Those of them that the prefix cache has."""
        shared = self.pages.find(sequence.iter_page_hashes(self.num_reusable_pages(sequence)))
        return Prefix(shared[: self._last_resume_point(sequence, len(shared))], len(shared))

    def num_uncached_tokens(self, sequence: Sequence) -> int:
        """What a waiting sequence would have to compute if it started now."""
        return sequence.num_tokens - len(self.find_prefix(sequence).pages) * self.page_size

    def unpublished_hashes(self, sequence: Sequence) -> list[bytes]:
        """What the prefix cache will have once a sequence has computed its prompt."""
        if not self._prefix_caching:
            return []
        hashes = sequence.page_hashes(sequence.num_published_pages, sequence.num_prompt_tokens // self.page_size)
        for point in sequence.resume_points:
            if (num_pages := point // self.page_size) > sequence.num_published_pages:
                hashes.append(_RESUME_POINT + sequence.page_hash(num_pages - 1))
        return hashes

    def awaited_hashes(self, sequence: Sequence, prefix: Prefix) -> list[bytes]:
        """Any of these would make a sequence's hit longer, once it is in the prefix cache."""
        num_shared = prefix.num_shared_pages
        hashes = sequence.page_hashes(num_shared, min(num_shared + 1, self.num_reusable_pages(sequence)))
        return hashes + [_RESUME_POINT + each for each in sequence.page_hashes(len(prefix.pages), num_shared)]

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """The device has written a sequence's first tokens for good. Offer the prefix cache their full pages."""
        first = sequence.num_published_pages
        stop = num_tokens // self.page_size
        if stop > first and self._prefix_caching:
            for page, page_hash in zip(sequence.pages[first:stop], sequence.page_hashes(first, stop)):
                self.pages.publish(page, page_hash)
            sequence.num_published_pages = stop
            if first * self.page_size // _REFRESH_TOKENS < stop * self.page_size // _REFRESH_TOKENS:
                self._refresh_tails(sequence)
        for group in self._bounded:
            group.advance(sequence, num_tokens)

    # A sequence's pages

    def allocate(self, sequence: Sequence, prefix: Prefix, *, will_fetch: bool) -> bool:
        """Give a sequence its cached prefix and pages for the rest, if every group has enough."""
        num_cached = len(prefix.pages)
        hits = [group.find(sequence, num_cached) for group in self._bounded]
        for group, hit in zip(self._bounded, hits):
            if not group.has_room(sequence, hit, will_fetch=will_fetch):
                return False
        num_new = -(-sequence.num_tokens // self.page_size) - num_cached
        if not self.pages.has_room(prefix.pages, num_new):
            return False

        self.pages.pin(prefix.pages)
        sequence.pages = prefix.pages[:]
        for _ in range(num_new):
            self.pages.grow(sequence.pages)
        sequence.num_published_pages = num_cached
        sequence.num_computed_tokens = num_cached * self.page_size
        sequence.resume_points = []
        for group, hit in zip(self._bounded, hits):
            group.pages.pin(hit.pages)
        self._start_from(sequence, hits, num_shared_tokens=prefix.num_shared_pages * self.page_size)
        if will_fetch:
            for group in self._bounded:
                sequence.blank_tails[group.name] = group.pages.take(group.num_blank_pages(sequence))
        else:
            self._reserve_first_window(sequence)
        return True

    def take_in_fetched(self, sequence: Sequence, num_tokens: int, *, num_shared_tokens: int) -> None:
        """A fetch has filled a sequence's pages and blank tails, for this many tokens."""
        if num_tokens <= sequence.num_computed_tokens:
            self._release_blank_tails(sequence)
            self._add_resume_points(sequence, num_shared_tokens)
        else:
            self._start_from_blank_tails(sequence, num_tokens, num_shared_tokens=num_shared_tokens)
        self._reserve_first_window(sequence)

    def reserve(self, sequence: Sequence, num_tokens: int) -> bool:
        """Add pages until a sequence has slots for this many tokens, or until they run out."""
        while sequence.num_slots < num_tokens:
            lacks_full_page = len(sequence.pages) * self.page_size == sequence.num_slots
            if lacks_full_page and not self.pages.grow(sequence.pages):
                return False
            if self._window and not self._window.grow(sequence):
                return False
            sequence.num_slots += self.page_size
        return True

    def reserve_drafts(self, batch: list[Sequence], num_drafts: int) -> bool:
        """Make room for each sequence's drafts in the step that is being planned, if there is room for all."""
        if not all(self.reserve(sequence, sequence.num_computed_tokens + num_drafts) for sequence in batch):
            return False
        return not self._states or self._states.reserve_drafts(batch, num_drafts)

    def release_drafts(self, sequence: Sequence) -> None:
        """A step with drafts has ended, and the sequence has been rolled back to those that were accepted."""
        if self._states:
            self._states.release_drafts(sequence)

    def add_to_plan(self, plan: Plan, batch: list[Sequence]) -> None:
        for group in self._bounded:
            group.add_to_plan(plan, batch)

    def free(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.pages = []
        sequence.num_slots = 0
        self._release_blank_tails(sequence)
        for group in self._bounded:
            group.free(sequence)
        self._refresh_tails(sequence)

    # Tails for the pool and the handoff

    def tails_of_prompt(self, sequence: Sequence) -> list[Tail]:
        return [group.tail_of_prompt(sequence) for group in self._bounded]

    def cached_tails(self, sequence: Sequence) -> list[Tail]:
        """The tails at a sequence's resume points and at its end, or at the nearest points that are still cached."""
        num_pages = sequence.num_published_pages
        wanted = [min(point // self.page_size, num_pages) for point in sequence.resume_points]
        points = {self._last_resume_point(sequence, point) for point in [*wanted, num_pages]}
        return [group.find(sequence, point) for point in sorted(points) if point for group in self._bounded]

    def _last_resume_point(self, sequence: Sequence, num_pages: int) -> int:
        """The most leading pages, up to `num_pages`, after which every group has its whole tail."""
        while True:
            points = [group.last_resume_point(sequence, num_pages) for group in self._bounded]
            if len(set(points)) <= 1:
                return min(points, default=num_pages)
            num_pages = min(points)

    def _refresh_tails(self, sequence: Sequence) -> None:
        """Have the tails that a chat's next turn resumes from evicted last, however long ago they were released.

        It resumes at the end of the reply, or at the end of the prompt if its template drops the reasoning.
        """
        if not self._bounded:
            return
        in_prompt = [point for point in sequence.resume_points if point <= sequence.num_prompt_tokens]
        prompt_end = min(max(in_prompt, default=0) // self.page_size, sequence.num_published_pages)
        reply_end = self._last_resume_point(sequence, sequence.num_published_pages)
        for group in self._bounded:
            for num_pages in (reply_end, prompt_end):
                group.pages.touch(group.find(sequence, num_pages).pages)

    def _start_from(self, sequence: Sequence, tails: list[Tail], *, num_shared_tokens: int) -> None:
        for group, tail in zip(self._bounded, tails):
            group.start(sequence, tail)
        self._add_resume_points(sequence, num_shared_tokens)
        sequence.num_slots = len(sequence.pages) * self.page_size
        if self._window:  # Its pages come a step at a time.
            sequence.num_slots = -(-sequence.num_computed_tokens // self.page_size) * self.page_size

    def _start_from_blank_tails(self, sequence: Sequence, num_tokens: int, *, num_shared_tokens: int) -> None:
        tails = []
        for group in self._bounded:
            needed = group.pages_to_resume(num_tokens)
            tails.append(Tail(group.name, needed.start, sequence.blank_tails[group.name][: len(needed)]))
            group.pages.pin(tails[-1].pages)
            group.free(sequence)
        self._release_blank_tails(sequence)
        sequence.num_computed_tokens = num_tokens
        self._start_from(sequence, tails, num_shared_tokens=num_shared_tokens)
        self.publish(sequence, num_tokens)

    def _reserve_first_window(self, sequence: Sequence) -> None:
        if self._window:
            self.reserve(sequence, self._window.tokens_at_start(sequence, sequence.num_computed_tokens))

    def _add_resume_points(self, sequence: Sequence, num_shared_tokens: int) -> None:
        """Later prompts are likely to branch off near the end of this one, at its hit, and where it left another."""
        if not self._bounded or not self._prefix_caching:
            return
        points = [sequence.num_prompt_tokens - PROMPT_MARGIN_TOKENS, sequence.num_computed_tokens]
        if num_shared_tokens - sequence.num_computed_tokens > PROMPT_MARGIN_TOKENS + self.page_size:
            points.append(num_shared_tokens)
        for point in points:
            boundary = point - point % self.page_size
            if boundary > 0 and boundary not in sequence.resume_points:
                sequence.resume_points.append(boundary)

    def _release_blank_tails(self, sequence: Sequence) -> None:
        for group, pages in sequence.blank_tails.items():
            self.pools[group].release(pages)
        sequence.blank_tails = {}
