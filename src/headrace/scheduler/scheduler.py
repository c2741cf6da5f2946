"""Continuous batching: each step narrows the gap between a sequence's tokens and its computed tokens.

`schedule` may run ahead of `update_from_output`, because it needs to know how many tokens a step yields, not which.
"""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from headrace.cache_groups import BoundedGroups
from headrace.config import Speculation
from headrace.errors import UserError
from headrace.messages import DROPPED, FAILED, NOT_FINITE, Hold, Plan, Request, Save, SchedulerStats, StepResult, Update
from headrace.scheduler.connector import ConnectorScheduler, Order
from headrace.scheduler.drafts import DraftPolicy
from headrace.scheduler.kv_cache_manager import KVCacheManager
from headrace.scheduler.pages import PagePool
from headrace.scheduler.plan_builder import PlanBuilder
from headrace.scheduler.prefills import Admission, share_budget
from headrace.scheduler.request_queue import RequestQueue
from headrace.scheduler.sequence import Sequence


class _StepInFlight(NamedTuple):
    number: int
    plan: Plan
    sequences: list[Sequence]  # one for each entry of the plan
    deferred: set[Sequence]  # those that are sampled without their mask, to no effect
    planned_at: float


class Scheduler:
    def __init__(
        self,
        *,
        num_pages: int,
        page_size: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        prefix_caching: bool = True,
        context_ranks: int = 1,
        pooled: bool = False,
        speculation: Speculation | None = None,
        groups: BoundedGroups | None = None,
    ) -> None:
        """`num_pages` is what each of the `context_ranks` holds in the full group."""
        self.page_size = page_size
        self.max_num_batched_tokens = max_num_batched_tokens
        self.pages = PagePool(num_pages * context_ranks, context_ranks)
        self.kv_cache = KVCacheManager(self.pages, page_size, prefix_caching, groups or BoundedGroups())
        self._connector = ConnectorScheduler(self.kv_cache, pooled)
        self._plans = PlanBuilder(page_size)
        self._drafts = DraftPolicy(speculation, self.kv_cache) if speculation else None

        self.waiting = RequestQueue()
        self.fetching: dict[int, Sequence] = {}  # These have a row and pages, which a copy is filling.
        self.running: dict[int, Sequence] = {}  # in the order in which they started
        self.preemptions = 0
        # With no more rows than tokens in a step, every decode fits in every step.
        self._free_rows = list(reversed(range(min(max_num_seqs, max_num_batched_tokens))))
        self._in_flight: deque[_StepInFlight] = deque()
        self._step_numbers = itertools.count()
        self._arrivals = itertools.count()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self.fetching or self._in_flight)

    @property
    def awaits_drafts(self) -> bool:
        """Which state a sequence goes on from depends on how many of its drafts are accepted."""
        return self.kv_cache.has_states and self._has_drafts_in_flight()

    @property
    def stats(self) -> SchedulerStats:
        stats = SchedulerStats(
            running=len(self.running),
            waiting=len(self.waiting) + len(self.fetching),
            cache_usage=self.kv_cache.usage,
            preemptions=self.preemptions,
        )
        if self._drafts:
            stats.drafts = self._drafts.num_rounds
            stats.draft_tokens = self._drafts.num_draft_tokens
            stats.accepted_tokens = self._drafts.num_accepted_tokens
        return stats

    def add_request(self, request: Request) -> None:
        self.add_sequence(Sequence(request, self.page_size))

    def add_sequence(self, sequence: Sequence) -> None:
        needed = sequence.num_prompt_tokens + sequence.request.max_tokens
        capacity = self.pages.size * self.page_size
        if needed > capacity:
            raise UserError(f"the request needs {needed} tokens and the cache holds {capacity}")
        sequence.arrival = next(self._arrivals)
        self.waiting.add(sequence)

    def abort_request(self, request_id: int) -> None:
        """Stop a sequence. An unknown or finished id is ignored, here and in `defer` and `resume`."""
        if request_id in self.running:
            self._finish(self.running[request_id])
        elif request_id in self.fetching:
            self.fetching[request_id].is_finished = True  # `fetched` frees its pages.
        else:
            self.waiting.discard(request_id)

    def defer(self, request_id: int) -> None:
        """Discard the token that the one step in flight samples for a sequence, and leave it out until `resume`.

        This is for a sequence whose grammar mask is late, so that the others need not wait for it.
        """
        sequence = self.running.get(request_id)
        if sequence is None:
            return
        (step,) = self._in_flight
        assert step.plan.masked[sequence.row] == request_id
        assert len(sequence.tokens) > sequence.num_prompt_tokens, "the step that ends a prompt cannot be repeated"
        step.deferred.add(sequence)
        sequence.is_deferred = True
        sequence.deferred_at = step.planned_at  # That step is lost to it too.
        sequence.take_back_token()
        if sequence.request.sampling.adjusts_logits:
            self._plans.add(sequence)  # Its row will have counted the discarded token towards its penalties.

    def resume(self, request_id: int) -> None:
        sequence = self.running.get(request_id) or self.waiting.get(request_id)
        if sequence and sequence.is_deferred:
            sequence.is_deferred = False
            sequence.seconds_deferred += time.monotonic() - sequence.deferred_at

    def take_orders(self) -> list[Order]:
        """The copies to start. Answer each `Fetch` with `fetched`, and each other order with `unpin`."""
        return self._connector.take_orders()

    def fetched(self, request_id: int, tokens: int, from_pool: bool, shared_tokens: int = 0) -> None:
        """The copy has stopped, and the sequence's first `tokens` are in its pages. The rest will be computed.

        `shared_tokens` is how far the pool had the full group's pages, with or without the other groups' tails.
        """
        sequence = self.fetching.pop(request_id)
        if sequence.is_finished:
            self._free(sequence)
            return
        local_hit = sequence.num_computed_tokens
        self.kv_cache.take_in_fetched(sequence, tokens, num_shared_tokens=shared_tokens)
        # What a prefill instance has just computed is not reported as a cache hit.
        self._start(sequence, num_cached_tokens=sequence.num_computed_tokens if from_pool else local_hit)

    def unpin(self, order: Save | Hold) -> None:
        self._connector.unpin(order)

    def schedule(self) -> Plan | None:
        """The next step, or None if nothing can run until a step, a copy or a mask is done."""
        if self.awaits_drafts:
            return None
        if len(self.waiting) > len(self._free_rows):
            self._reclaim_idle_rows()
        preemptions_before = self.preemptions
        if not self._make_room_for_next_tokens():
            return None
        batch = self._decodes()
        counts = [1] * len(batch)

        if self.waiting or len(batch) < len(self.running):
            budget = self.max_num_batched_tokens - len(batch)
            may_admit = self.preemptions == preemptions_before
            for sequence, count in self._schedule_prefills(budget, may_admit):
                batch.append(sequence)
                counts.append(count)
        if not batch:
            return None

        number = next(self._step_numbers)
        plan = self._plans.build(number, batch, counts)
        if self._drafts:
            batch = self._drafts.extend(plan, batch, drafts_in_flight=self._has_drafts_in_flight())
        self.kv_cache.add_to_plan(plan, batch)
        self._in_flight.append(_StepInFlight(number, plan, batch, deferred=set(), planned_at=time.monotonic()))
        return plan

    def update_from_output(self, result: StepResult) -> list[Update]:
        """Take in the result of the oldest step in flight. Returns an update for each sequence that has news."""
        number, plan, sequences, deferred, _ = self._in_flight.popleft()
        updates: dict[Sequence, Update] = {}
        for entry, sequence in enumerate(sequences):
            if sequence.is_finished:  # It ended with this step already launched, so the token is surplus.
                if sequence.last_step == number and sequence.pages:
                    self._free(sequence)
            elif result.tokens[entry] == DROPPED:
                sequence.take_back_token()
                sequence.num_rejected_drafts += 1
            elif sequence not in deferred:
                if sequence not in updates:  # With drafts it has several entries.
                    updates[sequence] = Update(sequence.request.id, [], sequence.num_cached_tokens)
                self._update_from_entry(sequence, updates[sequence], plan=plan, result=result, entry=entry)
        if self._drafts and plan.drafting:
            self._drafts.record(sequences, result.tokens)
        return [each for each in updates.values() if each.tokens or each.prompt_logprobs or each.finish_reason]

    def _update_from_entry(
        self, sequence: Sequence, update: Update, *, plan: Plan, result: StepResult, entry: int
    ) -> None:
        token = result.tokens[entry]
        if token == FAILED:
            update.finish_reason = "error"
            update.error = NOT_FINITE
            self._finish(sequence)
            return

        end = plan.starts[entry] + plan.counts[entry]
        if plan.rejected:  # Drafts that were rejected after this step was planned have moved it back.
            end -= sequence.num_rejected_drafts - plan.rejected[entry]
        self.kv_cache.publish(sequence, end)
        if entry in result.prompt_logprobs:
            update.prompt_logprobs = result.prompt_logprobs[entry]
        if end == sequence.num_prompt_tokens:
            update.started_at = sequence.started_at
            self._connector.offer_prompt(sequence)
        if end < len(sequence.tokens):
            return  # A chunk that stops short of the last token samples nothing.

        request = sequence.request
        if request.max_tokens:
            sequence.tokens.append(token)
            update.tokens.append(token)
            if request.logprobs is not None:
                update.logprobs = [*(update.logprobs or []), result.logprobs[entry]]
            if token in request.stop_token_ids:
                update.finish_reason = "stop"
        if end + 1 == sequence.final_length and not update.finish_reason:
            update.finish_reason = "length"
        if update.finish_reason:
            self._finish(sequence)

    def _reclaim_idle_rows(self) -> None:
        """Send sequences that mostly wait for their masks to the back of the queue, if others need their rows."""
        now = time.monotonic()
        idle = [
            sequence
            for sequence in self.running.values()
            if sequence.mostly_waits_for_masks(now) and not self._is_in_flight(sequence)
        ]
        if not idle:
            return
        num_wanted = 0
        for place, sequence in enumerate(self._ready_to_start(), start=1):
            if not sequence.has_yielded_row:  # Slow sequences would otherwise evict each other at every token.
                num_wanted = place
        while idle and len(self._free_rows) < num_wanted:
            sequence = idle.pop()
            sequence.has_yielded_row = True
            self._preempt(sequence, at_front=False)

    def _ready_to_start(self) -> Iterator[Sequence]:
        return (sequence for sequence in self.waiting.values() if not sequence.is_deferred)

    def _has_drafts_in_flight(self) -> bool:
        return any(step.plan.drafting for step in self._in_flight)

    def _is_in_flight(self, sequence: Sequence) -> bool:
        return bool(self._in_flight) and sequence.last_step >= self._in_flight[0].number

    def _make_room_for_next_tokens(self) -> bool:
        """Give a page to each sequence that has filled its last one, preempting others if need be."""
        full = [
            sequence
            for sequence in self.running.values()
            if sequence.num_computed_tokens == sequence.num_slots and sequence.num_tokens < sequence.final_length
        ]
        for sequence in full:
            # It may itself be preempted, for its own sake or for that of one before it.
            needed = sequence.num_computed_tokens + 1
            while sequence.request.id in self.running and not self.kv_cache.reserve(sequence, needed):
                if self._in_flight:  # Its result may free pages, and a victim must have no token on the way.
                    return False
                youngest_first = reversed(self.running.values())
                least_urgent = max(youngest_first, key=lambda each: each.request.priority)
                self._preempt(least_urgent, at_front=True)
        return True

    def _decodes(self) -> list[Sequence]:
        """The sequences that have one token to compute. Those whose last token is on the way have none."""
        return [
            sequence
            for sequence in self.running.values()
            if sequence.num_computed_tokens + 1 == sequence.num_tokens < sequence.final_length
            and not sequence.is_deferred
        ]

    def _schedule_prefills(self, budget: int, may_admit: bool) -> list[tuple[Sequence, int]]:
        """The sequences that compute a chunk in this step, with its size, in the order that a plan needs."""
        running = [sequence for sequence in self.running.values() if sequence.num_uncomputed_tokens > 1]
        waiting = []
        if may_admit:
            # A sequence may pass those ahead of it only if that leaves a row for each of them.
            waiting = list(itertools.islice(self._ready_to_start(), len(self._free_rows)))
        pending_hashes = set()
        if waiting:
            for sequence in [*self.running.values(), *self.fetching.values()]:
                pending_hashes.update(self.kv_cache.unpublished_hashes(sequence))

        admit = partial(self._admit, pending_hashes=pending_hashes)
        counts = share_budget(budget, running=running, waiting=waiting, admit=admit, kv_cache=self.kv_cache)
        for sequence, count in counts.items():
            # The window group's pages come a step at a time, and a chunk is cut to those that are free.
            if not self.kv_cache.reserve(sequence, sequence.num_computed_tokens + count):
                counts[sequence] = sequence.num_slots - sequence.num_computed_tokens
        # Single tokens, then extends, then chunks from position 0.
        order = sorted(counts, key=lambda sequence: (counts[sequence] > 1, sequence.num_computed_tokens == 0))
        return [(sequence, counts[sequence]) for sequence in order]

    def _admit(self, sequence: Sequence, pending_hashes: set[bytes]) -> Admission:
        """Give a waiting sequence a row, and pages for all its tokens.

        `pending_hashes` are those of the pages that other sequences are about to fill, and it adds its own.
        """
        prefix = self.kv_cache.find_prefix(sequence)
        if not pending_hashes.isdisjoint(self.kv_cache.awaited_hashes(sequence, prefix)):
            return Admission.NOT_READY  # It will soon be a hit.
        will_fetch = self._connector.wants_fetch(sequence, num_found=len(prefix.pages))
        if not self.kv_cache.allocate(sequence, prefix, will_fetch=will_fetch):
            return Admission.NO_ROOM

        self.waiting.discard(sequence.request.id)
        sequence.row = self._free_rows.pop()
        pending_hashes.update(self.kv_cache.unpublished_hashes(sequence))
        if will_fetch:
            self._connector.fetch(sequence)
            self.fetching[sequence.request.id] = sequence
            return Admission.NOT_READY
        self._start(sequence, num_cached_tokens=sequence.num_computed_tokens)
        return Admission.STARTED

    def _start(self, sequence: Sequence, num_cached_tokens: int) -> None:
        self.running[sequence.request.id] = sequence
        self._plans.add(sequence)
        if sequence.started_at is None:
            sequence.started_at = time.monotonic()
            sequence.num_cached_tokens = num_cached_tokens

    def _preempt(self, sequence: Sequence, at_front: bool) -> None:
        del self.running[sequence.request.id]
        self.waiting.add(sequence, at_front)
        self._free(sequence)
        self.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        del self.running[sequence.request.id]
        self._connector.save(sequence)
        # If a step in flight can still write its pages, `update_from_output` frees them after that step.
        if not self._is_in_flight(sequence):
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.kv_cache.free(sequence)
        self._free_rows.append(sequence.row)
        self._plans.remove(sequence)
