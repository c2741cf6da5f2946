"""Chunked prefill: shares a step's token budget among the prompts that are running or waiting.

Half of the budget goes to the prompts that arrived first, and the rest to those with the least left to compute.
So a short request passes a long prompt, and the oldest prompt never runs at less than half speed. Prompts of one
length are served strictly in order, and no budget goes unused.

All this holds among prompts of one priority. Those that are less urgent share what the more urgent leave.
"""

from collections.abc import Callable
from enum import Enum, auto
from itertools import groupby

from headrace.scheduler.kv_cache_manager import KVCacheManager
from headrace.scheduler.sequence import Sequence


class Admission(Enum):
    """What came of trying to start a waiting sequence."""

    STARTED = auto()
    NOT_READY = auto()  # It waits for something other than room, and others may pass it.
    NO_ROOM = auto()  # No other may start in this step, or a stream of small requests could starve it.


def share_budget(
    budget: int,
    *,
    running: list[Sequence],
    waiting: list[Sequence],
    admit: Callable[[Sequence], Admission],
    kv_cache: KVCacheManager,
) -> dict[Sequence, int]:
    """How many tokens each sequence computes. A waiting one is admitted only when its turn comes."""
    counts = dict.fromkeys(running, 0)
    admissible = set(waiting)

    def tokens_left(sequence: Sequence) -> int:
        if sequence in admissible:
            return kv_cache.num_uncached_tokens(sequence)
        return sequence.num_uncomputed_tokens - counts[sequence]

    def serve(queue: list[Sequence], share: int) -> None:
        for sequence in queue:
            if share == 0:
                return
            if sequence in admissible:
                admissible.remove(sequence)
                admission = admit(sequence)
                if admission is Admission.STARTED:
                    counts[sequence] = 0
                elif admission is Admission.NO_ROOM:
                    admissible.clear()
            if sequence in counts:
                count = min(tokens_left(sequence), share)
                counts[sequence] += count
                share -= count

    in_order = sorted(running + waiting, key=lambda sequence: (sequence.request.priority, sequence.arrival))
    for _, peers in groupby(in_order, key=lambda sequence: sequence.request.priority):
        unspent = budget - sum(counts.values())
        if unspent == 0:
            break
        oldest_first = list(peers)
        serve(oldest_first, share=(unspent + 1) // 2)

        candidates = [sequence for sequence in oldest_first if sequence in counts or sequence in admissible]
        serve(sorted(candidates, key=tokens_left), share=budget - sum(counts.values()))
    return {sequence: count for sequence, count in counts.items() if count}
