"""A device for the scheduler's tests. It checks all that a step reads in each cache group.

The fake model's state is a hash of all the tokens so far. Every cache holds that state: a slot of the full or the
window group holds the one after its token, and so does a recurrent state.
"""

import random
from array import array
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from headrace.cache_groups import BoundedGroups
from headrace.messages import DROPPED, NO_STATE, StepResult

VOCAB = 3  # Small, so that prompts share prefixes by chance.
_WRONG_TOKEN = VOCAB  # No right output has it.
_WRONG_DRAFT = "a wrong draft's"
_REJECTION_RATE = 0.3


def _advance(state, token):
    return hash((state, token))


def next_token(state):
    return hash((state, 1)) % VOCAB


def states_of(tokens):
    """The state after each token."""
    return list(accumulate(tokens, _advance, initial=0))[1:]


def expected_output(prompt, max_tokens, stops=()):
    state = states_of(prompt)[-1]
    output = []
    while len(output) < max_tokens and not (output and output[-1] in stops):
        output.append(next_token(state))
        state = _advance(state, output[-1])
    return output


@dataclass
class _Row:
    tokens: list[int]
    pages: dict[int, int]  # by logical page
    num_counted: int | None  # With penalties, the tokens that they have counted.
    num_rejected: int = 0


class _Entry(NamedTuple):
    index: int
    row: int
    start: int
    end: int
    first_token: int  # in the step
    is_draft: bool


class FakeDevice:
    def __init__(self, page_size, groups=None):
        self.page_size = page_size
        self._groups = groups or BoundedGroups()
        self._slots = {"full": {}, "window": {}, "state": {}}  # by page and offset
        self._window_pages = {}  # by row and logical page; a row's last owner leaves its own behind
        self._rows = {}
        self._rng = random.Random(0)

    def read(self, group, page):
        size = 1 if group == "state" else self.page_size
        return [self._slots[group].get((page, offset)) for offset in range(size)]

    def write(self, group, page, values):
        for offset, value in enumerate(values):
            self._slots[group][page, offset] = value

    def run(self, plan, without_mask=()):
        """The rows in `without_mask` sample a wrong token."""
        _check_form(plan)
        self._update_rows(plan)
        self._saves = dict(plan.state_saves)
        self._saved = {}  # States change only after the step, so that no entry reads what another writes.
        tokens = []
        for entry in self._entries(plan):
            row = self._rows[entry.row]
            if entry.is_draft and (tokens[-1] == DROPPED or self._rng.random() < _REJECTION_RATE):
                self._reject_draft(entry)
                tokens.append(DROPPED)
                continue
            right_states = states_of(row.tokens[: entry.end])
            self._attend("full", entry, right_states, first_seen=0)
            if window := self._groups.window:
                self._attend("window", entry, right_states, first_seen=max(entry.start - window + 1, 0))
            if self._groups.num_states:
                assert self._recur(plan, entry) == right_states[-1], "a step starts from a wrong state"
            token = next_token(right_states[-1])
            if entry.end == len(row.tokens):
                _append(row, token)
            if entry.row in without_mask:
                row.tokens.pop()  # The next step writes that position again.
                token = _WRONG_TOKEN
            tokens.append(token)
        self._slots["state"] |= self._saved
        return StepResult(tokens)

    def _update_rows(self, plan):
        for request in plan.new_requests:
            tokens = list(array("i", request.tokens))
            num_counted = len(tokens) if request.sampling.adjusts_logits else None
            self._rows[request.row] = _Row(tokens, dict(enumerate(request.pages)), num_counted)
        for row, logical_page, page in plan.new_pages:
            self._rows[row].pages[logical_page] = page
        for row, logical_page, page in plan.window_pages:
            self._window_pages[row, logical_page] = page
        if not plan.rejected:  # With any, the entries' positions are not yet known.
            for row, start, count, page in zip(plan.rows, plan.starts, plan.counts, plan.last_pages):
                self._rows[row].pages[(start + count - 1) // self.page_size] = page

    def _entries(self, plan):
        """The plan's entries, moved back by the rejected drafts that the host did not know of."""
        entries = []
        first_token = 0
        for index, (row, start, count) in enumerate(zip(plan.rows, plan.starts, plan.counts)):
            if plan.rejected:
                start -= self._rows[row].num_rejected - plan.rejected[index]
            is_draft = index > 0 and plan.rows[index - 1] == row
            entries.append(_Entry(index, row, start, end=start + count, first_token=first_token, is_draft=is_draft))
            first_token += count
        return entries

    def _slot(self, group, row, position):
        logical_page, offset = divmod(position, self.page_size)
        if group == "window":
            return self._window_pages[row, logical_page], offset
        return self._rows[row].pages[logical_page], offset

    def _attend(self, group, entry, right_states, *, first_seen):
        """Check every key that the new tokens see. As on a device, all are written before any is read."""
        slots = self._slots[group]
        for position in range(entry.start, entry.end):
            slots[self._slot(group, entry.row, position)] = right_states[position]
        seen = [slots[self._slot(group, entry.row, position)] for position in range(first_seen, entry.end)]
        assert seen == right_states[first_seen:], f"a step reads a wrong page of the {group} group"

    def _recur(self, plan, entry):
        """Carry a recurrent state over an entry's tokens, and return it. A draft goes on from the entry before it."""
        if not entry.is_draft:
            source = plan.state_sources[entry.index]
            self._state = 0 if source == NO_STATE else self._slots["state"][source, 0]
        new_tokens = self._rows[entry.row].tokens[entry.start : entry.end]
        assert entry.first_token + len(new_tokens) - 1 in self._saves
        for place, token in enumerate(new_tokens, entry.first_token):
            self._state = _advance(self._state, token)
            if place in self._saves:
                self._saved[self._saves[place], 0] = self._state
        return self._state

    def _reject_draft(self, entry):
        self._rows[entry.row].num_rejected += 1
        self._slots["full"][self._slot("full", entry.row, entry.start)] = _WRONG_DRAFT
        if self._groups.window:
            self._slots["window"][self._slot("window", entry.row, entry.start)] = _WRONG_DRAFT
        if self._groups.num_states:
            self._saved[self._saves[entry.first_token], 0] = _WRONG_DRAFT


def _check_form(plan):
    # Decodes, then extends, then prefills.
    kinds = [(count > 1, count > 1 and start == 0) for start, count in zip(plan.starts, plan.counts)]
    assert kinds == sorted(kinds)
    assert plan.num_decodes == plan.counts.count(1)
    assert plan.num_tokens == sum(plan.counts)
    assert plan.drafting or len(set(plan.rows)) == len(plan.rows)
    assert len(set(dict(plan.state_saves).values())) == len(plan.state_saves)


def _append(row, token):
    if row.num_counted is not None:
        assert row.num_counted == len(row.tokens), "the penalties count a token that was discarded"
        row.num_counted += 1
    row.tokens.append(token)
