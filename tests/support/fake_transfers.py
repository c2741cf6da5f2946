"""A pool and a handoff for the scheduler's tests. Copies end late and in any order, and a fetch may stop anywhere."""

from array import array

from headrace.cache_groups import pages_to_resume
from headrace.messages import Fetch, Save, Tail
from support.fake_device import states_of


class FakeTransfers:
    def __init__(self, scheduler, device, *, window, prompts, rng):
        """`prompts` are those of the requests so far, by id."""
        self.handoff_rate = 0.0  # the chance that a prefill instance serves a fetch
        self._scheduler = scheduler
        self._device = device
        self._page_size = scheduler.page_size
        self._window = window
        self._prompts = prompts
        self._rng = rng
        self._orders = []
        self._pool = {}  # by group and hash

    def run_some(self):
        self._orders += self._scheduler.take_orders()
        self._rng.shuffle(self._orders)
        while self._orders and self._rng.random() < 0.5:
            order = self._orders.pop()
            if isinstance(order, Fetch):
                self._fetch(order)
                continue
            if isinstance(order, Save):
                self._save(order)
            else:
                self._check_held(order)
            self._scheduler.unpin(order)

    def _fetch(self, order):
        is_first_start = order.tokens == len(self._prompts[order.request]) - 1
        if is_first_start and self._rng.random() < self.handoff_rate:
            self._hand_off(order)
            return
        # A copy that stops may leave anything in the pages that it was given.
        for group, pages in {"full": order.pages[order.first :], **order.tails}.items():
            for page in pages:
                self._device.write(group, page, [None] * self._page_size)
        stop = min(self._rng.randint(order.first, len(order.hashes) + 1), len(order.hashes))
        end = order.first
        while end < stop and ("full", order.hashes[end]) in self._pool:
            self._device.write("full", order.pages[end], self._pool["full", order.hashes[end]])
            end += 1
        num_tokens = self._load_tails(order, end)
        self._scheduler.fetched(order.request, num_tokens, from_pool=True, shared_tokens=end * self._page_size)

    def _load_tails(self, order, num_pages):
        """Load the tails of the last point, up to this one, at which the pool has them. Returns its tokens."""
        for point in range(num_pages, order.first, -1):
            num_tokens = point * self._page_size
            places = list(_places(self._tails_at(num_tokens, order)))
            if all((group, order.hashes[logical_page]) in self._pool for group, logical_page, _ in places):
                for group, logical_page, page in places:
                    self._device.write(group, page, self._pool[group, order.hashes[logical_page]])
                return num_tokens
        return 0

    def _hand_off(self, order):
        tokens = self._prompts[order.request][:-1]
        full = Tail("full", order.first, order.pages[order.first :])
        for group, logical_page, page in _places([full, *self._tails_at(len(tokens), order)]):
            self._device.write(group, page, self._right_values(group, logical_page, tokens))
        self._scheduler.fetched(order.request, len(tokens), from_pool=False)

    def _save(self, order):
        for group, logical_page, page in _places([Tail("full", 0, order.pages), *order.tails]):
            self._pool[group, order.hashes[logical_page]] = self._device.read(group, page)

    def _check_held(self, order):
        prompt = list(array("i", order.request.prompt))
        assert len(order.pages) == len(self._needed("full", len(prompt)))
        assert {tail.group for tail in order.tails} == self._scheduler.kv_cache.pools.keys() - {"full"}
        for tail in order.tails:
            needed = self._needed(tail.group, len(prompt) - 1)
            assert (tail.first, len(tail.pages)) == (needed.start, len(needed))
        for group, logical_page, page in _places([Tail("full", 0, order.pages), *order.tails]):
            right = self._right_values(group, logical_page, prompt if group == "full" else prompt[:-1])
            assert self._device.read(group, page)[: len(right)] == right

    def _tails_at(self, num_tokens, order):
        tails = []
        for group, blank_pages in order.tails.items():
            needed = self._needed(group, num_tokens)
            assert len(needed) <= len(blank_pages)
            tails.append(Tail(group, needed.start, blank_pages[: len(needed)]))
        return tails

    def _needed(self, group, num_tokens):
        return pages_to_resume(group, num_tokens, page_size=self._page_size, window=self._window)

    def _right_values(self, group, logical_page, tokens):
        """What a page holds once these tokens are computed."""
        states = states_of(tokens)
        if group == "state":
            return states[-1:]
        return states[logical_page * self._page_size :][: self._page_size]


def _places(tails):
    """The group, logical page and id of each page."""
    for tail in tails:
        for logical_page, page in enumerate(tail.pages, tail.first):
            yield tail.group, logical_page, page
