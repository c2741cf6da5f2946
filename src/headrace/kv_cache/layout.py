"""How the cache's memory is shared among the groups.

One number sizes them all: the pages of the leading group, which is the full one unless no layer is full.
"""

from bisect import bisect_right
from typing import NamedTuple

import torch

from headrace.cache_groups import BoundedGroups, Group, most_window_pages
from headrace.kv_cache.field import CacheField

LEAST_STATES = 8  # One sequence can need five, and a quarter stay free for checkpoints.
_TYPICAL_SEQUENCE_TOKENS = 2048
_FEW_SEQUENCES = 8  # Even a small cache holds so many short ones.
_MOST_UNBACKED_PAGES = 2**20  # The scheduler keeps a record of each.


class Workload(NamedTuple):
    """The engine's limits, which say how much of each group it can use."""

    max_len: int
    max_seqs: int
    max_tokens: int  # in a step
    max_drafts: int = 0  # in a step
    prefix_caching: bool = True
    is_max_len_given: bool = False  # A default one is lowered to fit the cache.


class CacheLayout:
    def __init__(self, fields: list[CacheField], workload: Workload, *, dtype: torch.dtype, page_size: int) -> None:
        self.fields: dict[Group, list[CacheField]] = {}
        self.page_sizes: dict[Group, int] = {"full": page_size, "window": page_size, "state": 1}
        self.page_bytes: dict[Group, int] = {}
        for group, size in self.page_sizes.items():
            if members := [field for field in fields if field.group == group]:
                self.fields[group] = members
                token_bytes = sum(field.heads * field.width * (field.dtype or dtype).itemsize for field in members)
                self.page_bytes[group] = size * token_bytes
        self.leading = next(iter(self.fields))
        (self.window,) = {field.window for field in fields if field.window} or {0}

        self._workload = workload
        self._context_pages = -(-workload.max_len // page_size)
        self._pages_per_window = most_window_pages(page_size=page_size, window=self.window) + 1
        # A sequence that resumes can hold a tail from the prefix cache while it fetches a later one.
        self._least: dict[Group, int] = {"full": 1, "window": 2 * self._pages_per_window, "state": LEAST_STATES}
        self._per_context: dict[Group, int] = {"window": min(self._pages_per_window, self._context_pages), "state": 2}

    @property
    def pages_for_one_context(self) -> int:
        """The leading pages that one sequence of the greatest length needs."""
        if self.leading == "full":
            return self._context_pages
        return self._least[self.leading]

    @property
    def attention_page_bytes(self) -> int:
        """What a page's tokens take in all the attention layers, with and without a window. It is at least 1."""
        return max(self.page_bytes.get("full", 0) + self.page_bytes.get("window", 0), 1)

    def sizes(self, num_pages: int) -> dict[Group, int]:
        """Each group's pages, when the leading one has so many."""
        sizes = {}
        for group in self.fields:
            size = num_pages
            if group != self.leading:
                size = min(self._for_full_batch(group, num_pages), self._fair_share(group, num_pages))
            sizes[group] = max(size, self._least[group])
        return sizes

    def sizes_within(self, num_bytes: int) -> dict[Group, int]:
        """Each group's pages in this much memory. The other groups give way to a context that was asked for."""
        leading_page_bytes = self.page_bytes[self.leading]
        required_pages = self.pages_for_one_context if self._workload.is_max_len_given else 0

        def bytes_with_shares_of(num_pages: int) -> int:
            return self.total_bytes(self.sizes(num_pages) | {self.leading: max(num_pages, required_pages)})

        candidates = range(1, num_bytes // leading_page_bytes + 1)
        sizes = self.sizes(bisect_right(candidates, num_bytes, key=bytes_with_shares_of))
        bytes_left = num_bytes - self.total_bytes(sizes | {self.leading: 0})
        sizes[self.leading] = max(bytes_left // leading_page_bytes, self._least[self.leading])
        return sizes

    def total_bytes(self, sizes: dict[Group, int]) -> int:
        return sum(size * self.page_bytes[group] for group, size in sizes.items())

    def bounded_groups(self, sizes: dict[Group, int]) -> BoundedGroups:
        return BoundedGroups(self.window, num_window_pages=sizes.get("window", 0), num_states=sizes.get("state", 0))

    def num_full_pages(self, sizes: dict[Group, int]) -> int:
        """Without full layers these pages only name prefixes, and there is a context's worth for each window."""
        if "full" in sizes:
            return sizes["full"]
        num_pages = sizes[self.leading] * self._context_pages // self._per_context[self.leading]
        return max(min(num_pages, _MOST_UNBACKED_PAGES), self._context_pages)

    def _fair_share(self, group: Group, num_leading_pages: int) -> int:
        """As many bytes as the leading group has, or more if the context is so short that its pages would lie idle."""
        equal_bytes = num_leading_pages * self.page_bytes[self.leading] // self.page_bytes[group]
        equal_sequences = num_leading_pages * self._per_context[group] // self._context_pages
        return max(equal_bytes, equal_sequences)

    def _for_full_batch(self, group: Group, num_leading_pages: int) -> int:
        if group == "window":
            return self._window_pages_for_full_batch(num_leading_pages)
        return self._states_for_full_batch()

    def _window_pages_for_full_batch(self, num_full_pages: int) -> int:
        """A short window needs no pages for more sequences than the full group is likely to hold."""
        workload = self._workload
        typical_tokens = min(_TYPICAL_SEQUENCE_TOKENS, workload.max_len)
        likely_seqs = max(num_full_pages * self.page_sizes["full"] // typical_tokens, _FEW_SEQUENCES)
        num_seqs = min(workload.max_seqs, likely_seqs)
        windows_per_sequence = 2 if workload.prefix_caching else 1  # It leaves one behind for the next turn.
        pages_per_step = -(-workload.max_tokens // self.page_sizes["window"])
        # Two steps can be in flight.
        return windows_per_sequence * num_seqs * self._pages_per_window + 2 * pages_per_step

    def _states_for_full_batch(self) -> int:
        workload = self._workload
        if not workload.prefix_caching:  # A grammar or a handoff takes a second state.
            return 2 * workload.max_seqs + workload.max_drafts
        # A sequence has a state of its own, and checkpoints at its hit, its prompt's end and its reply's end.
        # Drafts may not take the quarter that stays free for checkpoints.
        return 4 * workload.max_seqs + -(-4 * workload.max_drafts // 3)
