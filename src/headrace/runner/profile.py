"""The profile run: made-up steps that take as much working memory as any real one. All their pages are page 0."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.backends import Work
from headrace.messages import NewRequest, Plan, PromptScoring, Sampling
from headrace.sampling_params import DEFAULT_MAX_LOGPROBS

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

_LONG_CONTEXT = 16_384  # Past this, no op's workspace grows.
_WIDE_BATCH_CONTEXT = 4096
_PROMPT_TOKENS = 512
_TINY_PROMPTS = (2, 6)  # Context parallelism cuts these very small.
_SAMPLING = Sampling(temperature=1.0)


class CacheProfile:
    """Tells a platform what it needs to know to size a runner's cache."""

    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        context_ranks = runner.mesh.context.size
        self.gpu_memory_utilization = runner.options.gpu_memory_utilization
        # A platform counts the room for all the groups in pages of the leading one.
        self.page_bytes = runner.cache[0].nbytes
        context_bytes = runner.layout.total_bytes(-(-runner.layout.pages_for_one_context // context_ranks))
        self.context_pages = -(-context_bytes // self.page_bytes)
        self.step_bytes = 0
        self.scratch_bytes = 0
        if context_ranks > 1:  # A prefill may gather every rank's pages of one layer, and of its indexer.
            field_bytes = max(field.pages[0].nbytes for field in runner.model.cache_fields)
            self.scratch_bytes = 2 * (context_ranks + 1) * field_bytes

    def leading_pages(self, room: int) -> int:
        """The leading group's share of the pages that a platform has counted."""
        return self._runner.layout.pages_within(room * self.page_bytes)

    def working_bytes(self, peak_bytes: Callable[[Work], int]) -> int:
        """Room for the heaviest eager step, and for the memory that the graphs keep."""
        runner = self._runner
        # These steps' tokens are all alike, so under expert parallelism a few ranks get every replica's.
        # Any rank can be so crowded.
        self.step_bytes = max(runner.mesh.world.gather_counts(peak_bytes(self._run_heaviest), runner.device))
        if runner.options.enforce_eager:
            return self.step_bytes
        return self.step_bytes + peak_bytes(self._capture_largest)

    def _capture_largest(self) -> None:
        runner = self._runner
        with runner.backend.activate():
            runner.backend.capture(runner.graph_work(runner.buckets.largest_keys()))

    def _run_heaviest(self) -> None:
        runner = self._runner
        for plan in heaviest_plans(
            runner.max_tokens,
            max_seqs=runner.max_seqs,
            max_len=runner.max_len,
            page_size=runner.rows.page_size,
            max_logprobs=runner.checkpoint.max_logprobs,
        ):
            step = runner.execute(plan)
            step.sample()
            step.result()


def heaviest_plans(
    tokens: int, *, max_seqs: int, max_len: int, page_size: int, max_logprobs: int = DEFAULT_MAX_LOGPROBS
) -> list[Plan]:
    """Steps of up to `tokens` that take every path: long extends, the widest batch of short ones, and new prompts."""
    longest = max(max_len - 1, 1)
    widest = min(max_seqs, tokens)
    long_extends = sorted(min(longest, tokens - first) for first in range(0, tokens, longest)[:max_seqs])
    short_extends = [min(tokens // widest, longest)] * widest
    batches = [(long_extends, _LONG_CONTEXT), (short_extends, _WIDE_BATCH_CONTEXT)]
    batches += [([min(tokens, longest, length)], 0) for length in (_PROMPT_TOKENS, *_TINY_PROMPTS)]
    plans = []
    for counts, context in batches:
        starts = [min(context, longest - count) for count in counts]
        plans.append(_plan(starts, counts, page_size=page_size, top=max_logprobs))
    return plans


def _plan(starts: list[int], counts: list[int], *, page_size: int, top: int) -> Plan:
    rows = list(range(len(counts)))
    last_prompt = PromptScoring(
        index=rows[-1], first=starts[-1] + 1, end=starts[-1] + min(counts[-1], _PROMPT_TOKENS), top=top
    )
    requests = [_request(row, starts[row] + counts[row], page_size) for row in rows]
    return Plan(
        rows=rows,
        starts=starts,
        counts=counts,
        last_pages=[0] * len(rows),
        num_decodes=counts.count(1),
        num_tokens=sum(counts),
        new_requests=requests,
        all_argmax=False,
        logprobs=dict.fromkeys(rows, top),
        scorings=[last_prompt],
        window_pages=[(each.row, *place) for each in requests for place in enumerate(each.pages)],
    )


def _request(row: int, length: int, page_size: int) -> NewRequest:
    return NewRequest(
        row=row,
        tokens=bytes(4 * length),
        prompt_length=length,
        pages=[0] * -(-length // page_size),
        sampling=_SAMPLING,
        stop_token_ids=frozenset(),
    )
