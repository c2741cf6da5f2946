"""A device for the scheduler's tests. It hashes what it reads in each cache group, so a wrong page is a wrong token."""

import random
from array import array

from headrace.messages import DROPPED, NO_STATE, StepResult

VOCAB = 3  # Small, so that prompts share prefixes by chance.


def next_token(state):
    return hash((state, 1)) % VOCAB


def state_after(tokens):
    state = 0
    for token in tokens:
        state = hash((state, token))
    return state


def expected_output(prompt, max_tokens, stops=()):
    state = state_after(prompt)
    output = []
    while len(output) < max_tokens and not (output and output[-1] in stops):
        output.append(next_token(state))
        state = hash((state, output[-1]))
    return output


class FakeDevice:
    def __init__(self, page_size, groups=None):
        self.page_size = page_size
        self.window = groups.window if groups else 0
        self.has_states = bool(groups and groups.num_states)
        self.slots = {}
        self.window_slots = {}
        self.window_pages = {}  # by row and logical page; a row's last owner leaves its own behind
        self.states = {}
        self.rows = {}
        self.rejected = {}
        self.counted = {}  # For each row with penalties, the length up to which they have counted its tokens.
        self.rng = random.Random(0)

    def run(self, plan, without_mask=()):
        """The rows in `without_mask` sample a token that no right output has."""
        kinds = [0 if count == 1 else 1 if start else 2 for start, count in zip(plan.starts, plan.counts)]
        assert kinds == sorted(kinds) and plan.num_decodes == kinds.count(0) and plan.num_tokens == sum(plan.counts)
        assert plan.drafting or len(set(plan.rows)) == len(plan.rows)
        for join in plan.new_requests:
            self.rows[join.row] = list(array("i", join.tokens)), dict(enumerate(join.pages))
            self.rejected[join.row] = 0
            self.counted[join.row] = len(join.tokens) // 4 if join.sampling.adjusts_logits else None
        for row, column, page in plan.grown:
            self.rows[row][1][column] = page
        self.window_pages |= {(row, logical_page): page for row, logical_page, page in plan.window_pages}
        saves = dict(plan.state_saves)
        assert len(set(saves.values())) == len(plan.state_saves)
        saved = {}
        entries, tokens = list(zip(plan.rows, plan.starts, plan.counts, plan.last_pages)), []
        if plan.rejected:
            starts = [start + known - self.rejected[row] for (row, start, *_), known in zip(entries, plan.rejected)]
            entries = [(row, start, count, None) for (row, _, count, _), start in zip(entries, starts)]
        for index, (row, start, count, last_page) in enumerate(entries):
            is_draft = index and plan.rows[index - 1] == row
            if is_draft and (tokens[-1] == DROPPED or self.rng.random() < 0.3):
                self.slots[self.rows[row][1][start // self.page_size], start % self.page_size] = "a wrong draft's"
                if self.window:
                    self.window_slots[self._window_slot(row, start)] = "a wrong draft's"
                if self.has_states:
                    saved[saves[index]] = "a wrong draft's"
                self.rejected[row] += 1
                tokens.append(DROPPED)
            else:
                tokens.append(self._entry(row, start, count, last_page))
                if self.window and not self._attend_in_window(row, start, count):
                    tokens[-1] = VOCAB
                if self.has_states:
                    if not is_draft:
                        source = plan.state_sources[index]
                        state = 0 if source == NO_STATE else self.states[source]
                    first_token = sum(plan.counts[:index])
                    assert first_token + count - 1 in saves
                    for token_index, token in enumerate(self.rows[row][0][start : start + count], first_token):
                        state = hash((state, token))
                        if token_index in saves:
                            saved[saves[token_index]] = state
                    if state != state_after(self.rows[row][0][: start + count]):
                        tokens[-1] = VOCAB
                if row in without_mask:
                    self.rows[row][0].pop()  # The next step writes that position again.
                    tokens[-1] = VOCAB
        self.states |= saved
        return StepResult(tokens)

    def _window_slot(self, row, position):
        return self.window_pages[row, position // self.page_size], position % self.page_size

    def _attend_in_window(self, row, start, count):
        """Whether every key that the new tokens see is right. As on a device, all are written before any is read."""
        tokens = self.rows[row][0]
        for position in range(start, start + count):
            self.window_slots[self._window_slot(row, position)] = state_after(tokens[: position + 1])
        seen = range(max(start - self.window + 1, 0), start + count)
        return all(self.window_slots[self._window_slot(row, at)] == state_after(tokens[: at + 1]) for at in seen)

    def _entry(self, row, start, count, last_page):
        tokens, pages = self.rows[row]
        if last_page is not None:
            pages[(start + count - 1) // self.page_size] = last_page
        state = 0
        for position in range(start + count):
            slot = pages[position // self.page_size], position % self.page_size
            if position >= start:
                self.slots[slot] = state, tokens[position]
            state = hash((state, tokens[position])) if self.slots[slot] == (state, tokens[position]) else -1
        if start + count == len(tokens):
            if self.counted[row] is not None:
                assert self.counted[row] == len(tokens), "the penalties count a token that was discarded"
                self.counted[row] += 1
            tokens.append(next_token(state))
        return next_token(state) if state != -1 else VOCAB
