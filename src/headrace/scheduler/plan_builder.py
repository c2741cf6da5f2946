"""Writes the scheduler's decisions into a `Plan`, and keeps track of what the device's rows have been told."""

from headrace.messages import NewRequest, Plan, PromptScoring
from headrace.scheduler.sequence import Sequence


class PlanBuilder:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._new_requests: list[NewRequest] = []
        # Most batches have none of these, and then planning looks at no request's settings.
        self._not_argmax: set[Sequence] = set()
        self._want_logprobs: set[Sequence] = set()
        self._masked: set[Sequence] = set()

    def add(self, sequence: Sequence) -> None:
        """Have the next plan write a sequence's whole row."""
        request = sequence.request
        new_request = NewRequest(
            row=sequence.row,
            tokens=sequence.tokens.tobytes(),
            prompt_length=sequence.num_prompt_tokens,
            pages=sequence.pages[:],
            sampling=request.sampling,
            stop_token_ids=request.stop_token_ids,
        )
        self._new_requests.append(new_request)
        sequence.num_sent_pages = len(sequence.pages)
        sequence.num_rejected_drafts = 0
        if not request.sampling.is_argmax:
            self._not_argmax.add(sequence)
        if request.logprobs is not None or request.prompt_logprobs is not None:
            self._want_logprobs.add(sequence)
        if request.sampling.masked:
            self._masked.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        # Another sequence may get its row in the same plan.
        self._new_requests = [each for each in self._new_requests if each.row != sequence.row]
        self._not_argmax.discard(sequence)
        self._want_logprobs.discard(sequence)
        self._masked.discard(sequence)

    def build(self, step: int, batch: list[Sequence], counts: list[int]) -> Plan:
        """The plan in which each sequence computes its count of tokens. They advance as if it had run."""
        plan = Plan(
            rows=[sequence.row for sequence in batch],
            starts=[sequence.num_computed_tokens for sequence in batch],
            counts=counts,
            num_decodes=counts.count(1),
            num_tokens=sum(counts),
            new_requests=self._new_requests,
            all_argmax=not self._not_argmax,
        )
        self._new_requests = []

        for sequence, count in zip(batch, counts):
            end = sequence.num_computed_tokens + count
            plan.last_pages.append(sequence.pages[(end - 1) // self._page_size])
            sequence.last_step = step
            sequence.num_computed_tokens = end
            if end == sequence.num_tokens:  # The step samples its next token.
                sequence.num_tokens += 1
                if sequence in self._masked:
                    plan.masked[sequence.row] = sequence.request.id

        if self._want_logprobs:
            for entry, sequence in enumerate(batch):
                _ask_for_logprobs(plan, entry, sequence)
        return plan


def _ask_for_logprobs(plan: Plan, entry: int, sequence: Sequence) -> None:
    request = sequence.request
    if request.logprobs is not None:
        plan.logprobs[entry] = request.logprobs
    # The last token of a chunk predicts the first of the next.
    end = min(sequence.num_computed_tokens + 1, sequence.num_prompt_tokens)
    if sequence.first_unscored < end:
        scoring = PromptScoring(index=entry, first=sequence.first_unscored, end=end, top=request.prompt_logprobs or 0)
        plan.scorings.append(scoring)
        sequence.first_unscored = end
