"""A request's progress: how many tokens it has, and how many of those are computed."""

from array import array
from collections.abc import Iterator
from hashlib import sha256

from headrace.cache_groups import Group
from headrace.messages import Request

_BRIEF_WAIT_S = 0.1  # Any grammar's masks can be this late.


class Sequence:
    def __init__(self, request: Request, page_size: int) -> None:
        self.request = request
        self.page_size = page_size
        self.tokens = array("i", request.prompt)  # the prompt, and the output that the host has seen
        self.num_prompt_tokens = len(self.tokens)
        # A prompt that is only scored still ends in a sampled token, which is dropped.
        self.final_length = self.num_prompt_tokens + max(request.max_tokens, 1)
        # Both counts include the steps in flight, and assume that their drafts are accepted.
        self.num_tokens = self.num_prompt_tokens
        self.num_computed_tokens = 0
        # The first prompt position that still needs a logprob.
        self.first_unscored = self.num_prompt_tokens if request.prompt_logprobs is None else 1

        self.arrival = 0  # its place in the order in which requests came
        self.started_at: float | None = None  # when it first left the queue
        self.num_cached_tokens = 0  # what a cache supplied then
        self.last_step = -1
        self.is_deferred = False  # It waits for its grammar's mask.
        self.deferred_at = 0.0
        self.seconds_deferred = 0.0  # in the waits that have ended
        self.has_yielded_row = False
        self.is_finished = False

        self.row = -1  # in the device's request table
        self.pages: list[int] = []
        self.num_slots = 0  # tokens that its pages can hold, in every group
        self.num_published_pages = 0  # leading pages that the prefix cache has been offered
        self.num_saved_pages = 0  # leading pages that the pool has been offered
        self.num_sent_pages = 0  # leading pages that its row has been told of
        # For the window and state groups:
        self.resume_points: list[int] = []  # the positions whose tails are worth keeping
        self.blank_tails: dict[Group, list[int]] = {}  # while a fetch fills them

        self.num_rejected_drafts = 0  # since its row was last written
        self.draft_pause = 0  # tokens for which a poor round of drafts stops the next
        self.drafts_resume_at = 0  # the length at which that pause ends

        self._hashes: list[bytes] = []

    @property
    def num_uncomputed_tokens(self) -> int:
        return self.num_tokens - self.num_computed_tokens

    @property
    def num_reusable_tokens(self) -> int:
        """The most that a cache may supply: any position whose logits are needed must be computed."""
        if self.first_unscored < self.num_prompt_tokens:
            return self.first_unscored - 1
        return self.num_tokens - 1

    @property
    def awaits_handoff(self) -> bool:
        """Whether a decode instance will take its prompt. That happens once, and not again after a preemption."""
        return bool(self.request.lease) and len(self.tokens) == self.num_prompt_tokens

    def mostly_waits_for_masks(self, now: float) -> bool:
        """Whether it is deferred, and has been for most of its time."""
        if not self.is_deferred or self.started_at is None:
            return False
        seconds = self.seconds_deferred + now - self.deferred_at
        return seconds > max(_BRIEF_WAIT_S, (now - self.started_at) / 2)

    def take_back_token(self) -> None:
        """Undo the planning of one token that the sequence will not get."""
        self.num_tokens -= 1
        self.num_computed_tokens -= 1

    def page_hashes(self, start: int, stop: int) -> list[bytes]:
        """The hashes of a range of full pages. Each covers the salt and every token up to its page's end."""
        while len(self._hashes) < stop:
            self._hash_next_page()
        return self._hashes[start:stop]

    def page_hash(self, logical_page: int) -> bytes:
        return self.page_hashes(logical_page, logical_page + 1)[0]

    def iter_page_hashes(self, stop: int) -> Iterator[bytes]:
        """The same from the first page, hashing no further than the caller reads."""
        yield from self._hashes[:stop]
        while len(self._hashes) < stop:
            yield self._hash_next_page()

    def _hash_next_page(self) -> bytes:
        # The tag bytes keep a salt from posing as a page; every other field has a fixed length.
        parent = self._hashes[-1] if self._hashes else sha256(b"s" + self.request.cache_salt.encode()).digest()
        start = len(self._hashes) * self.page_size
        tokens = self.tokens[start : start + self.page_size]
        self._hashes.append(sha256(b"p" + parent + tokens.tobytes()).digest())
        return self._hashes[-1]
