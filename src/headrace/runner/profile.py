"""Made-up steps that take as much working memory as any real one. All their pages are page 0."""

from headrace.messages import NewRequest, Plan, PromptScoring, Sampling
from headrace.sampling_params import MAX_LOGPROBS

_CONTEXT = 16_384  # Past this, no op's workspace grows.
_SAMPLING = Sampling(temperature=1.0)


def heaviest_plans(tokens: int, max_seqs: int, max_len: int, page_size: int) -> list[Plan]:
    """Between them they take every path: long extends, the widest batch of short ones, and a fresh prompt."""
    longest, widest = max(max_len - 1, 1), min(max_seqs, tokens)
    long_extends = sorted(min(longest, tokens - first) for first in range(0, tokens, longest)[:max_seqs])
    batches = (
        (long_extends, _CONTEXT),
        ([min(tokens // widest, longest)] * widest, 4096),
        ([min(tokens, longest, 512)], 0),
        *(([min(tokens, longest, few)], 0) for few in (2, 6)),  # Context parallelism cuts these very small.
    )
    return [
        _plan(counts, [min(context, longest - count) for count in counts], page_size) for counts, context in batches
    ]


def _plan(counts: list[int], starts: list[int], page_size: int) -> Plan:
    rows = list(range(len(counts)))
    plan = Plan(rows, starts, counts, [0] * len(rows), counts.count(1), sum(counts), all_argmax=False)
    for row, start, count in zip(rows, starts, counts):
        end = start + count
        plan.new_requests.append(
            NewRequest(row, bytes(4 * end), end, [0] * -(-end // page_size), _SAMPLING, frozenset())
        )
        plan.logprobs[row] = MAX_LOGPROBS
    plan.scorings.append(PromptScoring(rows[-1], starts[-1] + 1, starts[-1] + min(counts[-1], 512), MAX_LOGPROBS))
    return plan
