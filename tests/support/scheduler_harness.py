"""Drives a scheduler as the engine does, with a fake device and fake transfers."""

import random
from array import array
from collections import deque

import pytest

from headrace.cache_groups import BoundedGroups
from headrace.messages import Request
from headrace.scheduler import Scheduler
from support.fake_device import FakeDevice, expected_output
from support.fake_transfers import FakeTransfers


class Harness:
    def __init__(self, pages=64, page_size=2, in_flight=2, max_seqs=8, max_tokens=16, **options):
        self.scheduler = Scheduler(
            num_pages=pages, page_size=page_size, max_num_seqs=max_seqs, max_num_batched_tokens=max_tokens, **options
        )
        groups = options.get("groups") or BoundedGroups()
        self.device = FakeDevice(page_size, groups)
        self.rng = random.Random(0)
        self.prompts = []  # by request id
        self.transfers = FakeTransfers(
            self.scheduler, self.device, window=groups.window, prompts=self.prompts, rng=self.rng
        )
        self.max_in_flight = in_flight
        self.results = deque()  # of the steps in flight
        self.deferred = []
        self.late_masks = 0.0  # the chance that a mask is late

        # What has happened so far.
        self.plans = []
        self.computed = 0  # tokens
        self.outputs = []
        self.cached = {}  # each request's cached tokens
        self.finished = {}  # each request's finish reason

    def add(self, prompt, max_tokens=4, **settings):
        self.scheduler.add_request(Request(len(self.outputs), array("i", prompt).tobytes(), max_tokens, **settings))
        self.prompts.append(prompt)
        self.outputs.append([])
        return len(self.outputs) - 1

    def launch(self):
        """Plan and run steps until enough are in flight."""
        while len(self.results) < self.max_in_flight and (plan := self.scheduler.schedule()):
            assert plan.drafting or plan.num_tokens <= self.scheduler.max_num_batched_tokens
            self.computed += plan.num_tokens
            self.plans.append(plan)
            assert not set(plan.masked.values()) & set(self.deferred)
            while plan.masked and self.results:  # As in the engine, a mask needs the token before it.
                self.complete()
            self.results.append(self.device.run(plan, without_mask=self.defer_some(plan)))

    def defer_some(self, plan):
        """Returns the rows whose masks are late. A first mask never is, since a request waits for it."""
        late = [row for row, request in plan.masked.items() if self.outputs[request]]
        late = [row for row in late if self.rng.random() < self.late_masks]
        for row in late:
            self.scheduler.defer(plan.masked[row])
            self.deferred.append(plan.masked[row])
        return late

    def step(self):
        self.launch()
        self.transfers.run_some()
        if self.deferred and self.rng.random() < 0.4:
            self.scheduler.resume(self.deferred.pop(0))
        if self.results:
            self.complete()

    def complete(self):
        """Take in the oldest step in flight."""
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
        """Run a prompt to its end, and return the length of its hit."""
        request = self.add(prompt, **settings)
        self.drain()
        assert self.outputs[request] == expected_output(prompt, 4)
        return self.cached[request]
