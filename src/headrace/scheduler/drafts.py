"""Speculative decoding: decides which steps get draft tokens, and adds their entries to the plan."""

from headrace.config import Speculation
from headrace.messages import DROPPED, Plan
from headrace.scheduler.kv_cache_manager import KVCacheManager
from headrace.scheduler.sequence import Sequence

_LONGEST_PAUSE = 64  # tokens
_POOR_ACCEPTANCE = 0.25  # A round of drafts is poor if less than this share of them is accepted.


class DraftPolicy:
    def __init__(self, speculation: Speculation, kv_cache: KVCacheManager) -> None:
        self._speculation = speculation
        self._kv_cache = kv_cache
        self._drafts_per_round = speculation.num_speculative_tokens
        self._width = self._drafts_per_round + 1  # a sequence's entries in a drafting step
        self.num_rounds = 0  # A round verifies the drafts of one sequence.
        self.num_draft_tokens = 0
        self.num_accepted_tokens = 0

    def extend(self, plan: Plan, batch: list[Sequence], *, drafts_in_flight: bool) -> list[Sequence]:
        """Add drafts to a plan if they are likely to pay. Returns the sequence of each of its entries."""
        if self._is_worthwhile(plan, batch):
            plan.drafting = self._kv_cache.reserve_drafts(batch, self._drafts_per_round)
        for sequence in batch:
            for logical_page in range(sequence.num_sent_pages, len(sequence.pages)):
                plan.new_pages.append((sequence.row, logical_page, sequence.pages[logical_page]))
            sequence.num_sent_pages = len(sequence.pages)
        if plan.drafting:
            batch = self._add_entries(plan, batch)
        if plan.drafting or drafts_in_flight:
            plan.rejected = [sequence.num_rejected_drafts for sequence in batch]
        return batch

    def record(self, batch: list[Sequence], tokens: list[int]) -> None:
        """Take in the outcome of a drafting step, and pause the sequences whose drafts were poor."""
        for entry in range(0, len(batch), self._width):
            sequence = batch[entry]
            if not sequence.is_finished:
                self._kv_cache.release_drafts(sequence)
            num_accepted = self._drafts_per_round - tokens[entry : entry + self._width].count(DROPPED)
            self.num_rounds += 1
            self.num_draft_tokens += self._drafts_per_round
            self.num_accepted_tokens += num_accepted
            # Each poor round in a row doubles the pause, and a good one ends it.
            if num_accepted < _POOR_ACCEPTANCE * self._drafts_per_round:
                sequence.draft_pause = min(2 * sequence.draft_pause + 1, _LONGEST_PAUSE)
            else:
                sequence.draft_pause = 0
            sequence.drafts_resume_at = len(sequence.tokens) + sequence.draft_pause

    def _add_entries(self, plan: Plan, batch: list[Sequence]) -> list[Sequence]:
        """Follow each sequence's entry with one for each of its drafts."""
        for sequence in batch:
            sequence.num_tokens += self._drafts_per_round
            sequence.num_computed_tokens += self._drafts_per_round
        offsets = range(self._width)
        entries = [sequence for sequence in batch for _ in offsets]
        plan.rows = [sequence.row for sequence in entries]
        plan.starts = [start + offset for start in plan.starts for offset in offsets]
        plan.counts = [1] * len(entries)
        plan.last_pages = [sequence.pages[start // sequence.page_size] for sequence, start in zip(entries, plan.starts)]
        plan.num_decodes = len(entries)
        plan.num_tokens = len(entries)
        plan.logprobs = {
            entry * self._width + offset: top for entry, top in plan.logprobs.items() for offset in offsets
        }
        return entries

    def _is_worthwhile(self, plan: Plan, batch: list[Sequence]) -> bool:
        # Drafts pay only while a step's time is that of reading the weights.
        if len(batch) > self._speculation.disable_by_batch_size or plan.num_decodes < len(batch):
            return False
        # A grammar's mask comes from the host, one confirmed token at a time.
        if plan.masked:
            return False
        if not all(map(self._can_draft, batch)):
            return False
        return 2 * sum(map(self._is_promising, batch)) >= len(batch)

    def _can_draft(self, sequence: Sequence) -> bool:
        """Whether the step computes a sequence's newest output token, and its drafts fit within max_tokens."""
        end = sequence.num_computed_tokens
        is_decoding = end > sequence.num_prompt_tokens and sequence.num_uncomputed_tokens == 1
        return is_decoding and end + self._drafts_per_round < sequence.final_length

    def _is_promising(self, sequence: Sequence) -> bool:
        if len(sequence.tokens) < sequence.drafts_resume_at:
            return False
        if self._speculation.method != "ngram":
            return True
        # A hint from tokens that are a step old. The device does the real search.
        ending = sequence.tokens[-self._speculation.prompt_lookup_min :]
        return sequence.tokens.tobytes().rfind(ending.tobytes(), 0, -ending.itemsize) >= 0
