"""Steps of random tokens that really run, for the self-check and for tuning. Every rank makes the same ones."""

import random
from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, cycle, islice
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from headrace.messages import NO_STATE, Masks, NewRequest, Plan, Sampling, StepResult

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

_FILL_TOKENS = 2048  # in one step
_REPETITIVE_VOCAB = 8  # so that n-gram drafts find matches
_EVERY_OTHER_TOKEN = b"\x55"
_CONTEXT_STATE = 0
_GREEDY = (Sampling(),)
EVERY_SAMPLING = (
    Sampling(),
    Sampling(temperature=1.0),
    Sampling(temperature=0.7, top_k=2),
    Sampling(temperature=1.0, top_p=0.8),
    Sampling(temperature=1.3, min_p=0.1),
    Sampling(temperature=1.0, repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=0.5),
    Sampling(logit_bias={0: 90.0, 1: 100.0}, min_tokens=2**20),  # Token 1 is the stop token.
    Sampling(temperature=1.0, masked=True),
)


class Entry(NamedTuple):
    """One request's part in a step, in tokens."""

    cached: int
    new: int


class SyntheticSteps:
    """Plans on the cache's first `num_pages`. Some are filled once, and then serve every request as its context.

    A plan that is too large for the engine's limits, or for these pages, is cut down. The window group has the
    same pages as the full one. State 0 is the context's, and no step writes over its source, so each can run again.
    """

    def __init__(self, runner: "Runner", *, num_pages: int, context_tokens: int) -> None:
        self._runner = runner
        self._num_pages = num_pages
        self._page_size = runner.rows.page_size
        self._num_context_pages = min(self._pages_for(context_tokens), 2 * num_pages // 3)
        self._context_pages = cycle(range(self._num_context_pages))
        self._most_tokens = min(runner.max_tokens, max(runner.max_len - 1, 1))  # of one entry
        self._groups = runner.kv_cache.bounded_groups
        self._vocab_size = runner.checkpoint.num_real_tokens
        self._random = random.Random(0)

    def filling_plans(self) -> list[Plan]:
        """Clear the pages, and return the prefills that fill the context."""
        with self._runner.backend.activate():
            for group, cache in self._runner.caches.items():
                cache[: 1 if group == "state" else self._num_pages].zero_()
        tokens = min(_FILL_TOKENS, self._most_tokens)
        pages_at_once = self._pages_for(tokens)
        plans = []
        for first in range(0, self._num_context_pages, pages_at_once):
            pages = list(range(first, self._num_context_pages)[:pages_at_once])
            entry = Entry(cached=0, new=min(tokens, len(pages) * self._page_size))
            plans.append(self._plan([entry], [pages], _GREEDY, self._vocab_size))
            plans[-1].state_saves = [(token, _CONTEXT_STATE) for token, _ in plans[-1].state_saves]
        return plans

    def plans(self, batches: Iterable[Sequence[Entry]], samplings: Sequence[Sampling] = _GREEDY) -> list[Plan]:
        """A plan for each batch, except for those that come out the same size as an earlier one."""
        plans: dict[tuple[int, ...], Plan] = {}
        for batch in batches:
            entries, pages = self._fit(batch)
            size = (*(entry.new for entry in entries), max(entry.cached for entry in entries).bit_length())
            if size not in plans:
                plans[size] = self._plan(entries, pages, samplings, self._vocab_size)
        return list(plans.values())

    def drafting_plans(self, cached: int) -> list[Plan]:
        """A step in which two sequences have drafts, if the engine drafts and has room for them."""
        speculation = self._runner.options.speculative_config
        if speculation is None:
            return []
        width = speculation.num_speculative_tokens + 1
        entries, pages = self._fit([Entry(cached, width)] * min(2, speculation.disable_by_batch_size))
        if any(entry.new < width for entry in entries):
            return []
        newest_tokens = [entry._replace(new=1) for entry in entries]
        plan = self._plan(newest_tokens, pages, _GREEDY, min(_REPETITIVE_VOCAB, self._vocab_size))
        plan.rows = [row for row in plan.rows for _ in range(width)]
        plan.starts = [start + offset for start in plan.starts for offset in range(width)]
        plan.last_pages = [pages[row][start // self._page_size] for row, start in zip(plan.rows, plan.starts)]
        size = len(plan.rows)
        if size > len(self._runner.rows.tokens):
            return []
        plan = replace(plan, counts=[1] * size, num_decodes=size, num_tokens=size, drafting=True, rejected=[0] * size)
        return [self._with_states(plan)]

    def _fit(self, batch: Sequence[Entry]) -> tuple[list[Entry], list[list[int]]]:
        """As much of a batch as there is room for, in a step's order, and each entry's pages."""
        runner = self._runner
        free_pages = list(range(self._num_context_pages, self._num_pages))
        free_tokens = runner.max_tokens
        fitted = []
        for wanted in batch[: runner.max_seqs]:
            if not free_pages or not free_tokens:
                break
            room = len(free_pages) * self._page_size
            new = min(wanted.new, self._most_tokens, free_tokens, room)
            cached = min(wanted.cached, self._num_context_pages * self._page_size, max(runner.max_len - 1 - new, 0))
            if cached % self._page_size + new > room:
                cached -= cached % self._page_size
            # Only whole pages are shared, so that no request reads what another writes.
            pages = list(islice(self._context_pages, cached // self._page_size))
            pages += [free_pages.pop() for _ in range(self._pages_for(cached + new) - len(pages))]
            free_tokens -= new
            fitted.append((Entry(cached, new), pages))
        fitted.sort(key=lambda pair: (pair[0].new > 1, pair[0].cached == 0))
        return [entry for entry, _ in fitted], [pages for _, pages in fitted]

    def _plan(
        self, entries: list[Entry], pages: list[list[int]], samplings: Sequence[Sampling], vocab_size: int
    ) -> Plan:
        requests = []
        for row, (entry, sampling) in enumerate(zip(entries, cycle(samplings))):
            tokens = array("i", self._random.choices(range(vocab_size), k=entry.cached + entry.new))
            request = NewRequest(
                row=row,
                tokens=tokens.tobytes(),
                prompt_length=(len(tokens) + 1) // 2,  # The rest is output, for the penalties to count.
                pages=pages[row],
                sampling=replace(sampling, seed=self._random.getrandbits(63)),
                stop_token_ids=frozenset({1}),
            )
            requests.append(request)
        counts = [entry.new for entry in entries]
        plan = Plan(
            rows=list(range(len(entries))),
            starts=[entry.cached for entry in entries],
            counts=counts,
            last_pages=[own[-1] for own in pages],
            num_decodes=counts.count(1),
            num_tokens=sum(counts),
            new_requests=requests,
            all_argmax=all(request.sampling.is_argmax for request in requests),
        )
        if self._groups.window:
            plan.window_pages = [(row, *place) for row, own in enumerate(pages) for place in enumerate(own)]
        return self._with_states(plan)

    def _with_states(self, plan: Plan) -> Plan:
        if self._groups.num_states:
            plan.state_sources = [_CONTEXT_STATE if start else NO_STATE for start in plan.starts]
            last_tokens = [end - 1 for end in accumulate(plan.counts)]
            # The entries for which there is no state left save none.
            plan.state_saves = list(zip(last_tokens, range(_CONTEXT_STATE + 1, self._groups.num_states)))
        return plan

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


def run_step(runner: "Runner", plan: Plan) -> StepResult:
    """Run one of these plans to its end."""
    masks = None
    if masked_rows := [request.row for request in plan.new_requests if request.sampling.masked]:
        row_bytes = runner.rows.allowed[0].nbytes
        masks = Masks(masked_rows, bytearray(_EVERY_OTHER_TOKEN * row_bytes * len(masked_rows)))
    step = runner.execute(plan)
    step.sample(masks)
    return step.result()
