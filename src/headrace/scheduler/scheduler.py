"""Continuous batching: each step narrows the gap between tokens known and tokens computed.

`plan` may run ahead of `complete`, because it needs to know how many tokens a step yields, not which.
"""

import time
from collections import OrderedDict, deque
from itertools import islice

from headrace.config import Speculation
from headrace.errors import UserError
from headrace.messages import (
    DROPPED,
    FAILED,
    NOT_FINITE,
    Fetch,
    Hold,
    NewRequest,
    Plan,
    PromptScoring,
    Request,
    Save,
    SchedulerStats,
    StepResult,
    Update,
)
from headrace.scheduler.drafts import DraftPolicy
from headrace.scheduler.pages import PagePool
from headrace.scheduler.sequence import Sequence

Chunk = tuple[Sequence, int]


class Scheduler:
    def __init__(
        self,
        *,
        num_pages: int,
        page_size: int,
        max_seqs: int,
        max_tokens: int,
        prefix_caching: bool = True,
        context_ranks: int = 1,
        pooled: bool = False,
        speculation: Speculation | None = None,
    ) -> None:
        self.pages = PagePool(num_pages * context_ranks, context_ranks)
        self.page_size, self.max_tokens, self.prefix_caching = page_size, max_tokens, prefix_caching
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.fetching: dict[int, Sequence] = {}  # These have a row and pages, which a copy is filling.
        self.preemptions = 0
        self.drafts = DraftPolicy(speculation) if speculation else None
        self._pooled, self._pages_being_saved = pooled, 0
        self._orders: list[Fetch | Save | Hold] = []
        self._new_requests: list[NewRequest] = []
        self._free_rows = list(reversed(range(min(max_seqs, max_tokens))))
        self._in_flight: deque[tuple[int, list[Sequence], Plan]] = deque()
        self._step = 0
        # Most batches need none of these, and then planning looks at no request's settings.
        self._not_argmax: set[Sequence] = set()
        self._want_logprobs: set[Sequence] = set()
        self._masked: set[Sequence] = set()

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self.running or self.fetching or self._in_flight)

    @property
    def stats(self) -> SchedulerStats:
        waiting = len(self.waiting) + len(self.fetching)
        load = SchedulerStats(len(self.running), waiting, self.pages.in_use / self.pages.size, self.preemptions)
        if drafts := self.drafts:
            load.drafts, load.draft_tokens = drafts.verified, drafts.verified * drafts.count
            load.accepted_tokens = load.draft_tokens - drafts.rejected
        return load

    def add(self, request: Request) -> None:
        self.enqueue(Sequence(request))

    def enqueue(self, sequence: Sequence) -> None:
        request, capacity = sequence.request, self.pages.size * self.page_size
        if (needed := sequence.prompt_length + request.max_tokens) > capacity:
            raise UserError(f"the request needs {needed} tokens and the cache holds {capacity}")
        self.waiting[request.id] = sequence

    def abort(self, request_id: int) -> None:
        if request_id in self.running:
            self._finish(self.running[request_id])
        elif request_id in self.fetching:
            self.fetching[request_id].finished = True  # `fetched` releases its pages.
        else:
            self.waiting.pop(request_id, None)

    def take_orders(self) -> list[Fetch | Save | Hold]:
        orders, self._orders = self._orders, []
        return orders

    def fetched(self, request_id: int, tokens: int, from_pool: bool) -> None:
        """The copy has stopped, and the sequence's first `tokens` are in its pages. The rest will be computed."""
        sequence = self.fetching.pop(request_id)
        if sequence.finished:
            return self._release(sequence)
        local = sequence.computed
        sequence.computed = max(tokens, local)
        if self.prefix_caching:
            self._publish(sequence, sequence.computed // self.page_size)
        self._start(sequence, sequence.computed if from_pool else local)

    def unpin(self, order: Save | Hold) -> None:
        self.pages.release(order.pages)
        if isinstance(order, Save):
            self._pages_being_saved -= len(order.pages)

    def find_prefix(self, sequence: Sequence) -> tuple[list[bytes], list[int]]:
        """The hashes of the pages that a cache may supply, and the leading pages that this one has."""
        reusable = sequence.reusable_tokens // self.page_size if self.prefix_caching else 0
        hashes = sequence.page_hashes(reusable, self.page_size)[:reusable]
        return hashes, self.pages.find(hashes)

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a step in flight completes."""
        preemptions = self.preemptions
        if not self._grow():
            return None
        self._step += 1
        batch = [s for s in self.running.values() if s.known - s.computed == 1 and s.known < s.final_length]
        budget = self.max_tokens - len(batch)
        chunks: list[Chunk] = []
        if len(batch) < len(self.running):
            for sequence in self.running.values():
                if budget and (gap := sequence.known - sequence.computed) > 1:
                    chunks.append((sequence, min(gap, budget)))
                    budget -= chunks[-1][1]
        if self.waiting and self.preemptions == preemptions:
            chunks += self._admit(budget)
        if not batch and not chunks:
            return None
        chunks.sort(key=lambda chunk: (chunk[1] > 1, chunk[0].computed == 0))
        plan, self._new_requests = (
            Plan(counts=[1] * len(batch) + [count for _, count in chunks], new_requests=self._new_requests),
            [],
        )
        batch += [sequence for sequence, _ in chunks]
        self._describe(batch, plan)
        if self.drafts:
            batch = self.drafts.extend(
                plan, batch, self.pages, self.page_size, any(p.drafting for *_, p in self._in_flight)
            )
        self._in_flight.append((self._step, batch, plan))
        return plan

    def complete(self, result: StepResult) -> list[Update]:
        """Take in the result of the oldest step in flight."""
        step, batch, plan = self._in_flight.popleft()
        updates: list[Update] = []
        page_size = self.page_size
        for index, (sequence, token) in enumerate(zip(batch, result.tokens)):
            if sequence.finished:  # It ended with this step already launched: the token is surplus.
                if sequence.last_step == step and sequence.pages:
                    self._release(sequence)
                continue
            request, end = sequence.request, plan.starts[index] + plan.counts[index]
            if plan.rejected:
                if token == DROPPED:
                    sequence.roll_back()
                    continue
                end -= sequence.rejected - plan.rejected[index]
            follows_a_draft = plan.drafting and updates and updates[-1].id == request.id
            update = updates.pop() if follows_a_draft else Update(request.id, [], sequence.num_cached_tokens)
            if token == FAILED:
                update.finish_reason, update.error = "error", NOT_FINITE
            else:
                if end // page_size > sequence.published and self.prefix_caching:
                    self._publish(sequence, end // page_size)
                if result.prompt_logprobs:
                    update.prompt_logprobs = result.prompt_logprobs.get(index)
                if end == sequence.prompt_length:
                    update.started_at = sequence.started_at
                    self._offer_prompt(sequence)
                if end == len(sequence.tokens) and not request.max_tokens:
                    update.finish_reason = "length"
                elif end == len(sequence.tokens):
                    sequence.tokens.append(token)
                    update.tokens.append(token)
                    if request.logprobs is not None:
                        update.logprobs = [*(update.logprobs or ()), result.logprobs[index]]
                    if token in request.stop_token_ids:
                        update.finish_reason = "stop"
                    elif end + 1 == sequence.final_length:
                        update.finish_reason = "length"
                elif not update.prompt_logprobs:
                    continue
            if update.finish_reason:
                self._finish(sequence)
            updates.append(update)
        if self.drafts and plan.drafting:
            self.drafts.record(batch, result.tokens)
        return updates

    def _grow(self) -> bool:
        """Give a page to each sequence that has filled its last one, preempting the youngest if need be."""
        for sequence in [s for s in self.running.values() if s.computed == s.room and s.known < s.final_length]:
            while sequence.pages and not self.pages.grow(sequence.pages):
                if self._in_flight:  # Its result may free pages, and a victim must have no token on the way.
                    return False
                self._preempt(next(reversed(self.running.values())))
            sequence.room = len(sequence.pages) * self.page_size
        return True

    def _admit(self, budget: int) -> list[Chunk]:
        """Start waiting sequences in order, each with pages for all its known tokens."""
        chunks: list[Chunk] = []
        if not budget or not self._free_rows:
            return chunks
        coming = {page_hash for s in (self.running | self.fetching).values() for page_hash in self._unwritten_hashes(s)}
        for sequence in list(islice(self.waiting.values(), len(self._free_rows))):
            hashes, found = self.find_prefix(sequence)
            if len(found) < len(hashes) and hashes[len(found)] in coming:
                continue  # Another sequence is computing this prefix, so it will soon be a hit.
            pages = self.pages.acquire(found, -(-sequence.known // self.page_size))
            if pages is None:
                break
            self._place(sequence, pages, len(found))
            coming.update(self._unwritten_hashes(sequence))
            is_handed_off = sequence.request.source and sequence.num_cached_tokens < 0
            if is_handed_off or (self._pooled and len(found) < len(hashes)):
                self.fetching[sequence.request.id] = sequence
                self._orders.append(Fetch(sequence.request.id, hashes, pages[:], len(found), sequence.reusable_tokens))
                continue
            self._start(sequence, sequence.computed)
            chunks.append((sequence, min(sequence.known - sequence.computed, budget)))
            if not (budget := budget - chunks[-1][1]):
                break
        return chunks

    def _unwritten_hashes(self, sequence: Sequence) -> list[bytes]:
        full = sequence.prompt_length // self.page_size
        if sequence.published >= full or not self.prefix_caching:
            return []
        return sequence.page_hashes(full, self.page_size)[sequence.published : full]

    def _place(self, sequence: Sequence, pages: list[int], hits: int) -> None:
        del self.waiting[sequence.request.id]
        sequence.row = self._free_rows.pop()
        sequence.pages, sequence.room = pages, len(pages) * self.page_size
        sequence.published, sequence.computed = hits, hits * self.page_size
        sequence.rejected, sequence.pages_sent = 0, len(pages)

    def _start(self, sequence: Sequence, cached_tokens: int) -> None:
        request = sequence.request
        self.running[request.id] = sequence
        if sequence.num_cached_tokens < 0:
            sequence.num_cached_tokens, sequence.started_at = cached_tokens, time.monotonic()
        if not request.sampling.is_argmax:
            self._not_argmax.add(sequence)
        if request.logprobs is not None or request.prompt_logprobs is not None:
            self._want_logprobs.add(sequence)
        if request.sampling.masked:
            self._masked.add(sequence)
        tokens, pages = sequence.tokens.tobytes(), sequence.pages[:]
        self._new_requests.append(
            NewRequest(sequence.row, tokens, sequence.prompt_length, pages, request.sampling, request.stop_token_ids)
        )

    def _describe(self, batch: list[Sequence], plan: Plan) -> None:
        """Fill in the plan, and advance each sequence as if the step had run."""
        plan.rows = [sequence.row for sequence in batch]
        plan.starts = [sequence.computed for sequence in batch]
        plan.num_decodes, plan.num_tokens = plan.counts.count(1), sum(plan.counts)
        plan.all_argmax = not self._not_argmax
        last_pages, page_size, step = plan.last_pages, self.page_size, self._step
        for sequence, count in zip(batch, plan.counts):
            sequence.computed = end = sequence.computed + count
            sequence.last_step = step
            last_pages.append(sequence.pages[(end - 1) // page_size])
            if end == sequence.known:
                sequence.known += 1
        if self._masked:
            sampled = (s for s in self._masked if s.last_step == step and s.known - s.computed == 1)
            plan.masked = {sequence.row: sequence.request.id for sequence in sampled}
        if self._want_logprobs:
            for index, sequence in enumerate(batch):
                request, end = sequence.request, min(sequence.computed + 1, sequence.prompt_length)
                if request.logprobs is not None:
                    plan.logprobs[index] = request.logprobs
                if sequence.unscored < end:
                    plan.scorings.append(PromptScoring(index, sequence.unscored, end, request.prompt_logprobs or 0))
                    sequence.unscored = end

    def _publish(self, sequence: Sequence, count: int) -> None:
        hashes = sequence.page_hashes(count, self.page_size)
        for index in range(sequence.published, count):
            self.pages.publish(sequence.pages[index], hashes[index])
        sequence.published = count

    def _offer_prompt(self, sequence: Sequence) -> None:
        if sequence.request.lease and len(sequence.tokens) == sequence.prompt_length:
            self._orders.append(
                Hold(sequence.request, self._pin(sequence, -(-sequence.prompt_length // self.page_size)))
            )
        self._save(sequence)

    def _save(self, sequence: Sequence) -> None:
        # A slow pool may not take more than half the cache from the sequences.
        has_room = self._pages_being_saved <= self.pages.size // 2
        if self._pooled and has_room and (count := sequence.published) > sequence.saved:
            self._orders.append(Save(sequence.page_hashes(count, self.page_size)[:count], self._pin(sequence, count)))
            sequence.saved = count
            self._pages_being_saved += count

    def _pin(self, sequence: Sequence, count: int) -> list[int]:
        self.pages.pin(pages := sequence.pages[:count])
        return pages

    def _preempt(self, sequence: Sequence) -> None:
        request_id = sequence.request.id
        self.waiting[request_id] = self.running.pop(request_id)
        self.waiting.move_to_end(request_id, last=False)
        self._release(sequence)
        self.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.running[sequence.request.id]
        self._save(sequence)
        # A step in flight can still write its pages; `complete` releases them after that step.
        if not self._in_flight or sequence.last_step < self._in_flight[0][0]:
            self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.pages = []
        self._free_rows.append(sequence.row)
        self._not_argmax.discard(sequence)
        self._want_logprobs.discard(sequence)
        self._masked.discard(sequence)
