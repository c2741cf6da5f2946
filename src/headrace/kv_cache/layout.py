"""How the cache's memory is shared among the groups.

One number sizes them all: the pages of the leading group, which is the full one unless no layer is full.
"""

from bisect import bisect_right

import torch

from headrace.cache_groups import BoundedGroups, Group, most_window_pages
from headrace.kv_cache.field import CacheField

_LEAST_STATES = 8  # One sequence can need five, and a quarter stay free for checkpoints.
_STATES_PER_SEQUENCE = 3  # its own, and checkpoints for the next turn
_MOST_UNBACKED_PAGES = 2**20  # The scheduler keeps a record of each.


class CacheLayout:
    def __init__(
        self,
        fields: list[CacheField],
        *,
        dtype: torch.dtype,
        page_size: int,
        max_len: int,
        max_seqs: int,
        max_tokens: int,
    ) -> None:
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

        self._context_pages = -(-max_len // page_size)
        self._pages_per_window = most_window_pages(page_size=page_size, window=self.window) + 1
        # A sequence that resumes can hold a tail from the prefix cache while it fetches a later one.
        self._least: dict[Group, int] = {"full": 1, "window": 2 * self._pages_per_window, "state": _LEAST_STATES}
        # Each sequence has a window and leaves one in the prefix cache, and two steps can be in flight.
        self._wanted: dict[Group, int] = {
            "window": 2 * (max_seqs * self._pages_per_window + -(-max_tokens // page_size)),
            "state": _STATES_PER_SEQUENCE * max_seqs,
        }

    @property
    def pages_for_one_context(self) -> int:
        """The leading pages that one sequence of the greatest length needs."""
        return self._context_pages if self.leading == "full" else self._least[self.leading]

    @property
    def attention_page_bytes(self) -> int:
        """What a page's tokens take in all the attention layers, with and without a window. It is at least 1."""
        return max(self.page_bytes.get("full", 0) + self.page_bytes.get("window", 0), 1)

    def sizes(self, num_pages: int) -> dict[Group, int]:
        """Each group's pages. Another group gets what a full batch needs, in no more bytes than the leading one."""
        leading_bytes = num_pages * self.page_bytes[self.leading]
        sizes = {}
        for group, page_bytes in self.page_bytes.items():
            size = num_pages if group == self.leading else min(self._wanted[group], leading_bytes // page_bytes)
            sizes[group] = max(size, self._least[group])
        return sizes

    def total_bytes(self, num_pages: int) -> int:
        return sum(size * self.page_bytes[group] for group, size in self.sizes(num_pages).items())

    def pages_within(self, num_bytes: int) -> int:
        """The most leading pages with which all the groups fit, or 1."""
        candidates = range(1, num_bytes // self.page_bytes[self.leading] + 1)
        return max(bisect_right(candidates, num_bytes, key=self.total_bytes), 1)

    def bounded_groups(self, sizes: dict[Group, int]) -> BoundedGroups:
        return BoundedGroups(self.window, num_window_pages=sizes.get("window", 0), num_states=sizes.get("state", 0))

    def num_full_pages(self, sizes: dict[Group, int]) -> int:
        """Without full layers these pages only name prefixes, and there is a context's worth for each window."""
        if "full" in sizes:
            return sizes["full"]
        num_pages = sizes[self.leading] * self._context_pages // self._pages_per_window
        return max(min(num_pages, _MOST_UNBACKED_PAGES), self._context_pages)
