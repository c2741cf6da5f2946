"""Drives a scheduler as the engine does, with a fake device, a fake pool, and copies that end late."""

import random
from array import array
from collections import deque

import pytest

from headrace.cache_groups import BoundedGroups, pages_to_resume
from headrace.messages import Fetch, Request, Save
from headrace.scheduler import Scheduler
from support.fake_device import FakeDevice, expected_output, state_after


class Harness:
    def __init__(self, pages=64, page_size=2, in_flight=2, max_seqs=8, max_tokens=16, **options):
        self.scheduler = Scheduler(
            num_pages=pages, page_size=page_size, max_num_seqs=max_seqs, max_num_batched_tokens=max_tokens, **options
        )
        self.groups = options.get("groups") or BoundedGroups()
        self.device = FakeDevice(page_size, self.groups)
        self.prompts = []
        self.depth = in_flight
        self.results = deque()
        self.plans = []
        self.deferred = []
        self.late_masks = 0.0  # the chance that a mask is late
        self.handoffs = 0.0  # the chance that a prefill instance serves a fetch
        self.outputs, self.cached, self.finished, self.computed = [], {}, {}, 0
        self.orders, self.pool, self.rng = [], {}, random.Random(0)

    def add(self, prompt, max_tokens=4, **settings):
        self.scheduler.add_request(Request(len(self.outputs), array("i", prompt).tobytes(), max_tokens, **settings))
        self.prompts.append(prompt)
        self.outputs.append([])
        return len(self.outputs) - 1

    def launch(self):
        while len(self.results) < self.depth and (plan := self.scheduler.schedule()):
            assert plan.drafting or plan.num_tokens <= self.scheduler.max_num_batched_tokens
            self.computed += plan.num_tokens
            self.plans.append(plan)
            assert not set(plan.masked.values()) & set(self.deferred)
            while plan.masked and self.results:  # As in the engine, a mask needs the token before it.
                self.complete()
            self.results.append(self.device.run(plan, without_mask=self.defer_some(plan)))

    def defer_some(self, plan):
        late = [row for row, request in plan.masked.items() if self.outputs[request]]
        late = [row for row in late if self.rng.random() < self.late_masks]
        for row in late:
            self.scheduler.defer(plan.masked[row])
            self.deferred.append(plan.masked[row])
        return late

    def run_some_orders(self, rng):
        """Copies end late, in any order, and a fetch may stop anywhere."""
        self.orders += self.scheduler.take_orders()
        slots, size = self.device.slots, self.scheduler.page_size
        rng.shuffle(self.orders)
        while self.orders and rng.random() < 0.5:
            order = self.orders.pop()
            if isinstance(order, Fetch) and self._is_first_start(order) and rng.random() < self.handoffs:
                self._hand_off(order)
                continue
            if isinstance(order, Fetch):
                end, stop = order.first, rng.randint(order.first, len(order.hashes) + 1)
                for column in range(order.first, len(order.pages)):
                    arrives = end == column < min(stop, len(order.hashes)) and order.hashes[column] in self.pool
                    values = self.pool[order.hashes[column]] if arrives else [None] * size
                    slots.update({(order.pages[column], offset): value for offset, value in enumerate(values)})
                    end += arrives
                tokens = self._load_tails(order, end)
                self.scheduler.fetched(order.request, tokens, from_pool=True, shared_tokens=end * size)
                continue
            if isinstance(order, Save):
                for page_hash, page in zip(order.hashes, order.pages):
                    self.pool[page_hash] = [slots[page, offset] for offset in range(size)]
                for tail in order.tails:
                    for logical_page, page in enumerate(tail.pages, tail.first):
                        self.pool[tail.group, order.hashes[logical_page]] = self._read(tail.group, page)
            else:
                prompt = list(array("i", order.request.prompt))
                assert [slots[order.pages[at // size], at % size][1] for at in range(len(prompt))] == prompt
                self._check_held_tails(order, prompt)
            self.scheduler.unpin(order)

    def _needed(self, group, tokens):
        return pages_to_resume(group, tokens, page_size=self.scheduler.page_size, window=self.groups.window)

    def _read(self, group, page):
        if group == "state":
            return [self.device.states[page]]
        return [self.device.window_slots.get((page, offset)) for offset in range(self.scheduler.page_size)]

    def _write(self, group, page, values):
        if group == "state":
            self.device.states[page] = values[0]
        else:
            self.device.window_slots |= {(page, offset): value for offset, value in enumerate(values)}

    def _right_values(self, group, logical_page, tokens):
        """What a page holds once these tokens are computed."""
        if group == "state":
            return [state_after(tokens)]
        first = logical_page * self.scheduler.page_size
        positions = range(first, min(first + self.scheduler.page_size, len(tokens)))
        return [state_after(tokens[: position + 1]) for position in positions]

    def _load_tails(self, order, num_pages):
        """Load the tails of the last point, up to this one, at which the pool has them. Returns its tokens."""
        size = self.scheduler.page_size
        for group, pages in order.tails.items():
            for page in pages:
                self._write(group, page, [None] * size)
        for point in range(num_pages, order.first, -1):
            keys = {
                (group, page): (group, order.hashes[logical_page])
                for group, pages in order.tails.items()
                for page, logical_page in zip(pages, self._needed(group, point * size))
            }
            if all(key in self.pool for key in keys.values()):
                for (group, page), key in keys.items():
                    self._write(group, page, self.pool[key])
                return point * size
        return 0

    def _is_first_start(self, order):
        return order.tokens == len(self.prompts[order.request]) - 1

    def _hand_off(self, order):
        size = self.scheduler.page_size
        tokens = self.prompts[order.request][:-1]
        for at in range(order.first * size, len(tokens)):
            self.device.slots[order.pages[at // size], at % size] = state_after(tokens[:at]), tokens[at]
        for group, pages in order.tails.items():
            for page, logical_page in zip(pages, self._needed(group, len(tokens))):
                self._write(group, page, self._right_values(group, logical_page, tokens))
        self.scheduler.fetched(order.request, len(tokens), from_pool=False)

    def _check_held_tails(self, order, prompt):
        assert {tail.group for tail in order.tails} == self.scheduler.kv_cache.pools.keys() - {"full"}
        for tail in order.tails:
            needed = self._needed(tail.group, len(prompt) - 1)
            assert tail.first == needed.start
            for page, logical_page in zip(tail.pages, needed, strict=True):
                right = self._right_values(tail.group, logical_page, prompt[:-1])
                assert self._read(tail.group, page)[: len(right)] == right

    def step(self):
        self.launch()
        self.run_some_orders(self.rng)
        if self.deferred and self.rng.random() < 0.4:
            self.scheduler.resume(self.deferred.pop(0))
        if self.results:
            self.complete()

    def complete(self):
        for update in self.scheduler.update_from_output(self.results.popleft()):
            assert update.id not in self.finished
            self.outputs[update.id] += update.tokens
            self.cached[update.id] = update.num_cached_tokens
            if update.finish_reason:
                self.finished[update.id] = update.finish_reason

    def drain(self):
        for _ in range(100_000):
            if not self.scheduler.has_work and not self.scheduler.kv_cache.usage:
                return
            self.step()
        pytest.fail("a sequence is stuck, or a page has leaked")

    def steps_until_finished(self, request, each_step=lambda: None):
        for steps in range(1, 1000):
            each_step()
            self.step()
            if request in self.finished:
                return steps
        pytest.fail("the request is starved")

    def cached_tokens(self, prompt, **settings):
        request = self.add(prompt, **settings)
        self.drain()
        assert self.outputs[request] == expected_output(prompt, 4)
        return self.cached[request]
