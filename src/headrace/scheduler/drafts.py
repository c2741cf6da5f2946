"""Decides which steps get draft tokens, and adds their entries to the plan."""

from headrace.config import Speculation
from headrace.messages import DROPPED, Plan
from headrace.scheduler.pages import PagePool
from headrace.scheduler.sequence import Sequence

_LONGEST_PAUSE = 64  # tokens


class DraftPolicy:
    def __init__(self, speculation: Speculation) -> None:
        self._speculation, self.count = speculation, speculation.num_speculative_tokens
        self.verified = self.rejected = 0  # drafts of sequences, and tokens in them

    def extend(
        self, plan: Plan, batch: list[Sequence], pages: PagePool, page_size: int, lagging: bool
    ) -> list[Sequence]:
        """For a plan made without drafts. Returns each entry's sequence. `lagging` says that drafts are in flight."""
        width = self.count + 1
        plan.drafting = self._is_worthwhile(plan, batch) and all(self._reserve(s, pages, page_size) for s in batch)
        for sequence in batch:
            new = range(sequence.pages_sent, len(sequence.pages))
            plan.grown += [(sequence.row, column, sequence.pages[column]) for column in new]
            sequence.pages_sent = len(sequence.pages)
        if plan.drafting:
            for sequence in batch:
                sequence.known, sequence.computed = sequence.known + self.count, sequence.computed + self.count
            batch = [sequence for sequence in batch for _ in range(width)]
            plan.rows, plan.counts = [sequence.row for sequence in batch], [1] * len(batch)
            plan.starts = [start + offset for start in plan.starts for offset in range(width)]
            plan.last_pages = [s.pages[start // page_size] for s, start in zip(batch, plan.starts)]
            plan.logprobs = {width * i + offset: top for i, top in plan.logprobs.items() for offset in range(width)}
            plan.num_decodes = plan.num_tokens = len(batch)
        if plan.drafting or lagging:
            plan.rejected = [sequence.rejected for sequence in batch]
        return batch

    def record(self, batch: list[Sequence], tokens: list[int]) -> None:
        for first in range(0, len(batch), self.count + 1):
            sequence, rejected = batch[first], tokens[first : first + self.count + 1].count(DROPPED)
            self.verified, self.rejected = self.verified + 1, self.rejected + rejected
            # Each poor round in a row doubles the pause, and a good one ends it.
            is_poor = 4 * (self.count - rejected) < self.count
            sequence.draft_pause = min(2 * sequence.draft_pause + 1, _LONGEST_PAUSE) if is_poor else 0
            sequence.drafts_resume = len(sequence.tokens) + sequence.draft_pause

    def _is_worthwhile(self, plan: Plan, batch: list[Sequence]) -> bool:
        """Drafts pay only while a step's time is that of reading the weights."""
        # A grammar's mask comes from the host, one confirmed token at a time.
        if len(batch) > self._speculation.disable_by_batch_size or plan.masked or plan.num_decodes < len(batch):
            return False
        decoding = all(s.prompt_length < s.computed == s.known - 1 < s.final_length - self.count for s in batch)
        return decoding and 2 * sum(map(self._is_promising, batch)) >= len(batch)

    def _reserve(self, sequence: Sequence, pages: PagePool, page_size: int) -> bool:
        while sequence.room < sequence.computed + self.count:
            if not pages.grow(sequence.pages):
                return False
            sequence.room += page_size
        return True

    def _is_promising(self, sequence: Sequence) -> bool:
        if len(sequence.tokens) < sequence.drafts_resume:
            return False
        if self._speculation.method != "ngram":
            return True
        # A hint from tokens that are a step old. The device does the real search.
        known, size = sequence.tokens.tobytes(), sequence.tokens.itemsize
        return known.rfind(known[-size * self._speculation.prompt_lookup_min :], 0, -size) >= 0
