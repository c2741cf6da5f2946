"""Which graphs exist, and which of them a step can replay."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from headrace.backends import GraphSizes
from headrace.messages import BatchSize, Plan
from headrace.ops import StepShape
from headrace.parallel_config import ParallelConfig

NO_GRAPHS = GraphSizes(requests=(), tokens=(), max_prefills=0)
# In a graph MLA is always absorbed. Past this excess, over all of a rank's heads, an eager step is worth its launches.
_MAX_EXCESS_PAIRS = 2**26


class ForwardKey(NamedTuple):
    shape: StepShape
    drafting: bool
    peers_draft: bool = False  # This replica has no drafts, and runs its experts for those of others.

    @property
    def kind(self) -> tuple[bool, ...]:
        """Graphs of one kind differ only in size."""
        return self.shape.decodes > 0, self.shape.prefills > 0, self.drafting, self.peers_draft


class SamplingKey(NamedTuple):
    entries: int
    all_argmax: bool
    drafting: bool

    @property
    def kind(self) -> tuple[bool, ...]:
        return self.all_argmax, self.drafting


GraphKey = ForwardKey | SamplingKey


class Buckets:
    """A back end's graph sizes, cut down to an engine's limits."""

    def __init__(
        self,
        sizes: GraphSizes,
        *,
        max_seqs: int,
        max_tokens: int,
        max_drafting_seqs: int,
        draft_width: int,
        parallel_config: ParallelConfig,
        dense_mla_heads: int,
    ) -> None:
        """In a step with drafts, each of up to `max_drafting_seqs` sequences has `draft_width` entries.

        `dense_mla_heads` are this rank's, and are 0 for a model with another kind of attention.
        """
        self._dense_mla_heads = dense_mla_heads
        self._has_peers = parallel_config.exchanges_between_replicas
        self._max_seqs = max_seqs
        self._max_prefills = sizes.max_prefills
        self._tokens = _cut_ladder(sizes.tokens, max_tokens)
        if parallel_config.context_size > 1:
            self._tokens = []  # The host builds the steps with prefills.
        with_drafts = [count * draft_width for count in _cut_ladder(sizes.requests, max_drafting_seqs)]
        # The numbers of entries, by whether the step has drafts.
        self._entries = {
            False: _cut_ladder(sizes.requests, max_seqs),
            True: [entries for entries in with_drafts if entries <= sizes.requests[-1]],
        }

    def keys(self) -> list[GraphKey]:
        return [*self.forward_keys(), *self.sampling_keys()]

    def largest_keys(self) -> list[GraphKey]:
        """The largest graph of each kind. The others fit in the memory that these take."""
        largest: dict[tuple[bool, ...], GraphKey] = {}
        for key in self.keys():
            largest.setdefault(key.kind, key)
        return list(largest.values())

    def forward_keys(self) -> list[ForwardKey]:
        """Largest first, so that later graphs reuse the memory of earlier ones."""
        keys = set()
        for drafting, ladder in self._entries.items():
            keys |= {ForwardKey(StepShape.of_decodes(entries), drafting) for entries in ladder}
        if self._has_peers:  # NCCL wants a collective to be in a graph on all its ranks, or on none.
            keys |= {key._replace(drafting=False, peers_draft=True) for key in keys if key.drafting}
        for mixed in (False, True):
            keys |= {ForwardKey(self._shape_with_prefills(tokens, mixed), False) for tokens in self._tokens}
        return sorted(keys, reverse=True)

    def sampling_keys(self) -> list[SamplingKey]:
        """Largest first."""
        keys = []
        for drafting, ladder in self._entries.items():
            for all_argmax in (False, True):
                keys += [SamplingKey(entries, all_argmax, drafting) for entries in ladder]
        return sorted(keys, reverse=True)

    def fit_forward(self, size: BatchSize, drafting: bool) -> ForwardKey | None:
        """The smallest forward graph that holds a batch, or None if it must run eagerly.

        `size` covers the other replicas' batches too, and `drafting` is about this replica's alone.
        """
        if size.eager or size.excess_pairs * self._dense_mla_heads > _MAX_EXCESS_PAIRS:
            return None
        if not size.prefills:
            entries = _round_up(size.decodes, self._entries[size.drafting])
            if entries is None:
                return None
            return ForwardKey(StepShape.of_decodes(entries), drafting, peers_draft=size.drafting and not drafting)
        tokens = _round_up(size.tokens, self._tokens)
        if tokens is None or size.prefills > self._max_prefills or size.drafting:
            return None
        return ForwardKey(self._shape_with_prefills(tokens, mixed=size.decodes > 0), drafting=False)

    def fit_sampling(self, plan: Plan) -> SamplingKey | None:
        """The smallest sampling graph that holds a plan's entries, or None if it must run eagerly."""
        entries = _round_up(len(plan.rows), self._entries[plan.drafting])
        if entries is None:
            return None
        return SamplingKey(entries, plan.all_argmax, plan.drafting)

    def _shape_with_prefills(self, tokens: int, mixed: bool) -> StepShape:
        requests = min(tokens, self._max_seqs)
        prefills = min(tokens // 2, requests, self._max_prefills)  # Each has two tokens or more.
        return StepShape(tokens=tokens, decodes=requests if mixed else 0, prefills=prefills)


def covering(size: BatchSize, peers: Sequence[BatchSize]) -> BatchSize:
    """A size that holds every replica's batch, so that replicas that exchange tokens all take the same path."""
    if not peers:
        return size
    sizes = [size, *peers]
    return BatchSize(
        tokens=max(each.tokens for each in sizes),
        decodes=max(each.decodes for each in sizes),
        prefills=max(each.prefills for each in sizes),
        eager=any(each.eager for each in sizes),
        drafting=any(each.drafting for each in sizes),
        excess_pairs=max(each.excess_pairs for each in sizes),
    )


def _cut_ladder(ladder: Sequence[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in ladder} - {0})


def _round_up(count: int, ladder: list[int]) -> int | None:
    index = bisect_left(ladder, count)
    return ladder[index] if index < len(ladder) else None
