"""The states of recurrent layers.

A sequence updates a state of its own in place. At some positions a step also saves a checkpoint, which is never
written again, so the prefix cache, the pool and the handoff can share it.
"""

from dataclasses import dataclass, field

from headrace.messages import NO_STATE, Plan, Tail
from headrace.scheduler.bounded_group import BoundedGroup
from headrace.scheduler.sequence import Sequence

CHECKPOINT_TOKENS = 512  # the most between two checkpoints, unless a page is longer


@dataclass
class _Held:
    """A sequence's states. A position is the number of tokens that a state includes."""

    own: list[int]  # those that steps overwrite
    for_handoff: list[int]  # set aside at admission, since that checkpoint cannot be skipped
    checkpoints: dict[int, int]  # by position
    sources: dict[int, int]  # by position: where the next step may start
    published_to: int = 0
    superseded_next: list[bytes] = field(default_factory=list)  # the hash of its latest routine checkpoint


class StateGroup(BoundedGroup):
    name = "state"
    most_tail_pages = 1

    def __init__(self, num_pages: int, *, page_size: int, prefix_caching: bool) -> None:
        super().__init__(num_pages, page_size=page_size, prefix_caching=prefix_caching)
        self._interval = max(CHECKPOINT_TOKENS // page_size, 1) * page_size
        # Admission leaves these free, or a full batch would save no checkpoints.
        self._headroom = num_pages // 4 if prefix_caching else 0
        self._held: dict[Sequence, _Held] = {}

    def has_room(self, sequence: Sequence, hit: Tail, *, will_fetch: bool) -> bool:
        needed = _num_own_states(sequence) + sequence.awaits_handoff + will_fetch
        return self.pages.has_room(hit.pages, needed + self._headroom)

    def start(self, sequence: Sequence, tail: Tail) -> None:
        checkpoints = {sequence.num_computed_tokens: tail.pages[0]} if tail.pages else {}
        self._held[sequence] = _Held(
            own=self.pages.take(_num_own_states(sequence)),
            for_handoff=self.pages.take(sequence.awaits_handoff),
            checkpoints=checkpoints,
            sources=dict(checkpoints),
        )

    def reserve_drafts(self, sequence: Sequence, num_drafts: int) -> bool:
        """Any draft may be the last that is accepted, so each needs a state of its own."""
        own = self._held[sequence].own
        return all(self.pages.grow(own) for _ in range(1 + num_drafts - len(own)))

    def add_to_plan(self, plan: Plan, batch: list[Sequence]) -> None:
        first_token = 0
        targets: list[int] = []
        for entry, (sequence, start, count) in enumerate(zip(batch, plan.starts, plan.counts)):
            held = self._held[sequence]
            source = NO_STATE
            if not entry or batch[entry - 1] is not sequence:  # A draft goes on from the entry before it.
                source = held.sources[start] if start else NO_STATE
                held.sources = {start: source}  # It starts here again if the step is deferred.
                targets = self._targets(sequence, source, drafting=plan.drafting)
            plan.state_sources.append(source)

            end = start + count
            saves = self._checkpoints_within(sequence, start, end)
            if count > 1 and sequence.request.sampling.masked:  # A chunk that is deferred repeats only its last token.
                held.sources[end - 1] = saves.setdefault(end - 1, targets.pop(0))
            held.sources[end] = saves.setdefault(end, targets.pop(0))
            plan.state_saves += [(first_token + position - start - 1, state) for position, state in saves.items()]
            first_token += count

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        held = self._held[sequence]
        for position, state in sorted(held.checkpoints.items()):
            is_new = held.published_to < position <= num_tokens
            superseded = self._publish(sequence, position, state) if is_new else []
            # The next step may start from the newest, and the handoff takes the one before.
            if position < num_tokens - 1:
                self.pages.release([held.checkpoints.pop(position)])
            for older in self.pages.find(superseded):
                self.pages.demote(older)
        held.published_to = num_tokens

    def tail_of_prompt(self, sequence: Sequence) -> Tail:
        position = sequence.num_prompt_tokens - 1
        states = [self._held[sequence].checkpoints[position]] if position else []
        return Tail(self.name, self.pages_to_resume(position).start, states)

    def free(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.pages.release([*held.own, *held.for_handoff, *held.checkpoints.values()])

    def _targets(self, sequence: Sequence, source: int, *, drafting: bool) -> list[int]:
        """The states that a sequence's entries end in, in order."""
        own = self._held[sequence].own
        own.sort(key=lambda state: state == source)  # The source is overwritten last, if at all.
        if not drafting:
            surplus = len(own) - _num_own_states(sequence)
            self.pages.release(own[:surplus])
            del own[:surplus]
        return own[:]

    def _checkpoints_within(self, sequence: Sequence, start: int, end: int) -> dict[int, int]:
        """The checkpoints that a step saves, by position. Those for which no state is free are skipped."""
        held = self._held[sequence]
        handoff_position = sequence.num_prompt_tokens - 1
        if held.for_handoff and start < handoff_position <= end:
            held.checkpoints[handoff_position] = held.for_handoff.pop()

        positions = [point for point in sequence.resume_points if start < point <= end]
        if self._prefix_caching:
            latest_first = range(end - end % self._interval, start, -self._interval)
            # All but the latest serve only prompts that branch off, so they do not crowd a cache that is half full.
            positions += latest_first[: max(self.pages.size // 2 - self.pages.in_use, 1)]
        for position in positions:
            # After a rollback the position has a state already, which this step writes again.
            if position not in held.checkpoints and self.pages.has_room([], 1):
                (held.checkpoints[position],) = self.pages.take(1)
        return {position: state for position, state in held.checkpoints.items() if start < position <= end}

    def _publish(self, sequence: Sequence, position: int, state: int) -> list[bytes]:
        """Offer the prefix cache a checkpoint. Returns the hash of the one that it supersedes, if there is one."""
        if position % self.page_size or not self._prefix_caching:
            return []
        num_pages = position // self.page_size
        (page_hash,) = sequence.page_hashes(num_pages - 1, num_pages)
        is_own_work = not self.pages.find([page_hash])
        self.pages.publish(state, page_hash)
        if position in sequence.resume_points or not is_own_work:
            return []
        held = self._held[sequence]
        superseded = held.superseded_next
        held.superseded_next = [page_hash]
        return superseded


def _num_own_states(sequence: Sequence) -> int:
    """A step under a grammar may be discarded and run again, so it must not overwrite the state that it reads."""
    return 2 if sequence.request.sampling.masked else 1
