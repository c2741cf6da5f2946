"""The states of recurrent layers.

A sequence updates a state of its own in place. At some positions a step also saves a checkpoint, which is never
written again, so the prefix cache, the pool and the handoff can share it.
"""

from dataclasses import dataclass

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
    latest_routine: bytes | None = None  # the hash of its latest checkpoint, unless that is at a resume point


class StateGroup(BoundedGroup):
    name = "state"
    most_tail_pages = 1

    def __init__(self, num_pages: int, *, page_size: int, prefix_caching: bool) -> None:
        super().__init__(num_pages, page_size=page_size, prefix_caching=prefix_caching)
        self._interval = max(CHECKPOINT_TOKENS // page_size, 1) * page_size
        # Admission and drafts leave these free, or a full batch would save no checkpoints.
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

    def reserve_drafts(self, batch: list[Sequence], num_drafts: int) -> bool:
        """Any draft may be the last that is accepted, so each needs a state of its own."""
        if not self.pages.has_room([], len(batch) * num_drafts + self._headroom):
            return False
        for sequence in batch:
            self._held[sequence].own += self.pages.take(num_drafts)
        return True

    def release_drafts(self, sequence: Sequence) -> None:
        """Give back the states of a step with drafts, but for the one that the sequence goes on from."""
        held = self._held[sequence]
        states = _source_last(held.own, held.sources[sequence.num_computed_tokens])
        num_kept = _num_own_states(sequence)
        self.pages.release(states[:-num_kept])
        held.own = states[-num_kept:]

    def add_to_plan(self, plan: Plan, batch: list[Sequence]) -> None:
        first_token = 0
        previous = None
        targets: list[int] = []  # the states that the sequence's entries end in, in order
        for sequence, start, count in zip(batch, plan.starts, plan.counts):
            held = self._held[sequence]
            source = NO_STATE
            if sequence is not previous:  # A draft goes on from the entry before it.
                if start:
                    source = held.sources[start]
                held.sources = {start: source}  # It starts here again if the step is deferred.
                targets = _source_last(held.own, source)
            plan.state_sources.append(source)

            end = start + count
            saves = self._checkpoints_within(sequence, start, end)
            if count > 1 and sequence.request.sampling.masked:  # A chunk that is deferred repeats only its last token.
                held.sources[end - 1] = saves.setdefault(end - 1, targets.pop(0))
            held.sources[end] = saves.setdefault(end, targets.pop(0))
            for position, state in saves.items():
                plan.state_saves.append((first_token + position - start - 1, state))
            first_token += count
            previous = sequence

    def advance(self, sequence: Sequence, num_tokens: int) -> None:
        held = self._held[sequence]
        if not held.checkpoints:
            return
        for position, state in sorted(held.checkpoints.items()):
            if held.published_to < position <= num_tokens:
                self._publish(sequence, position, state)
            # The next step may start from the newest, and the handoff takes the one before.
            if position < num_tokens - 1:
                self.pages.release([held.checkpoints.pop(position)])
        held.published_to = num_tokens

    def tail_of_prompt(self, sequence: Sequence) -> Tail:
        position = sequence.num_prompt_tokens - 1
        states = [self._held[sequence].checkpoints[position]] if position else []
        return Tail(self.name, self.pages_to_resume(position).start, states)

    def free(self, sequence: Sequence) -> None:
        held = self._held.pop(sequence)
        self.pages.release([*held.own, *held.for_handoff, *held.checkpoints.values()])

    def _checkpoints_within(self, sequence: Sequence, start: int, end: int) -> dict[int, int]:
        """The checkpoints that a step saves, by position."""
        held = self._held[sequence]
        handoff_position = sequence.num_prompt_tokens - 1
        if held.for_handoff and start < handoff_position <= end:
            held.checkpoints[handoff_position] = held.for_handoff.pop()
        if self._prefix_caching and start // self.page_size < end // self.page_size:
            self._take_checkpoints(sequence, start, end)
        if not held.checkpoints:
            return {}
        return {position: state for position, state in held.checkpoints.items() if start < position <= end}

    def _take_checkpoints(self, sequence: Sequence, start: int, end: int) -> None:
        """Take states for the prefix cache's checkpoints in a step. Those for which none is free are skipped."""
        checkpoints = self._held[sequence].checkpoints
        routine = range(end - end % self._interval, start, -self._interval)  # the latest first
        wanted = [point for point in sequence.resume_points if start < point <= end]
        wanted += routine[:1]
        for position in wanted:
            # After a rollback the position has a state already, which this step writes again.
            if position not in checkpoints and self.pages.has_room([], 1):
                (checkpoints[position],) = self.pages.take(1)
        # The others serve only prompts that branch off, so they evict no checkpoint that is likelier to be wanted.
        for position in routine[1:]:
            if position not in checkpoints and self.pages.num_spare and self.pages.in_use < self.pages.size // 2:
                (checkpoints[position],) = self.pages.take(1)

    def _publish(self, sequence: Sequence, position: int, state: int) -> None:
        """Offer the prefix cache a checkpoint, and demote the routine one that it supersedes."""
        if position % self.page_size or not self._prefix_caching:
            return
        held = self._held[sequence]
        page_hash = sequence.page_hash(position // self.page_size - 1)
        self.pages.publish(state, page_hash)
        if held.latest_routine:
            for superseded in self.pages.find([held.latest_routine]):
                self.pages.demote(superseded)
        is_routine = position not in sequence.resume_points and self.pages.find([page_hash]) == [state]
        held.latest_routine = page_hash if is_routine else None


def _source_last(states: list[int], source: int) -> list[int]:
    """The order in which a step overwrites states, so that the one it reads goes last, if at all."""
    if len(states) == 1:
        return states[:]
    return sorted(states, key=lambda state: state == source)


def _num_own_states(sequence: Sequence) -> int:
    """A step under a grammar may be discarded and run again, so it must not overwrite the state that it reads."""
    return 2 if sequence.request.sampling.masked else 1
