"""The profile run: made-up steps that take as much working memory as any real one. All their pages are page 0."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from headrace.backends import Work
from headrace.backends.platform import GIB
from headrace.cache_groups import Group
from headrace.errors import UserError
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
        layout = runner.kv_cache.layout
        self.page_bytes = layout.page_bytes[layout.leading]
        context_bytes = layout.total_bytes(layout.sizes(-(-layout.pages_for_one_context // context_ranks)))
        self.context_pages = -(-context_bytes // self.page_bytes)
        self.step_bytes = 0
        self.scratch_bytes = 0
        if context_ranks > 1:  # A prefill may gather every rank's pages of one layer, and of its indexer.
            field_bytes = max(field.pages[0].nbytes for field in runner.model.cache_fields)
            self.scratch_bytes = 2 * (context_ranks + 1) * field_bytes

    def group_sizes(self, room: int, *, on_cpu: bool) -> dict[Group, int]:
        """Each group's pages, in the room that a platform has counted."""
        layout = self._runner.kv_cache.layout
        room_bytes = room * self.page_bytes
        least_bytes = layout.total_bytes(layout.sizes(1))
        if on_cpu:
            # Its room is only a cautious share of the memory, so the least states must not crowd out the context.
            room_bytes = max(room_bytes, least_bytes + room // 2 * self.page_bytes)
        elif room_bytes < least_bytes:
            raise UserError(
                f"too little GPU memory is left for the cache: this model needs {least_bytes / GIB:.2f} GiB, and "
                f"{room_bytes / GIB:.2f} are spare; raise gpu_memory_utilization or lower max_num_batched_tokens"
            )
        return layout.sizes_within(room_bytes)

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

    def plan_of(counts: list[int], context: int) -> Plan:
        starts = [min(context, longest - count) for count in counts]
        return _plan(starts, counts, page_size=page_size, top=max_logprobs)

    first_tokens = range(0, tokens, longest)[:max_seqs]
    long_extends = sorted(min(longest, tokens - first) for first in first_tokens)
    widest = min(max_seqs, tokens)
    short_extends = [min(tokens // widest, longest)] * widest
    plans = [plan_of(long_extends, _LONG_CONTEXT), plan_of(short_extends, _WIDE_BATCH_CONTEXT)]
    for length in (_PROMPT_TOKENS, *_TINY_PROMPTS):
        plans.append(plan_of([min(tokens, longest, length)], context=0))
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
