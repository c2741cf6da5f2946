"""A request's progress: how many tokens are known, and how many of those are computed."""

from array import array
from hashlib import sha256

from headrace.messages import Request


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = array("i", request.prompt)  # Confirmed: the host has seen them.
        self.prompt_length = len(self.tokens)
        # A prompt that is only scored still ends in a sampled token, which is dropped.
        self.final_length = self.prompt_length + max(request.max_tokens, 1)
        # Both counts include the steps in flight, and assume that their drafts are accepted.
        self.known = self.prompt_length
        self.computed = 0
        # The first prompt position that still needs a logprob.
        self.unscored = self.prompt_length if request.prompt_logprobs is None else 1
        self.row = -1
        self.pages: list[int] = []
        self.room = 0  # tokens that `pages` hold
        self.published = 0  # leading pages that the prefix cache has been offered
        self.saved = 0  # leading pages that the pool has been offered
        self.num_cached_tokens = -1  # Set on first admission, as is the next.
        self.started_at = 0.0
        self.last_step = -1
        self.rejected = 0  # draft tokens, since it took its row
        self.pages_sent = 0  # how many of its pages that row has been told of
        self.draft_pause = self.drafts_resume = 0  # in tokens
        self.finished = False
        self._hashes: list[bytes] = []

    def page_hashes(self, count: int, page_size: int) -> list[bytes]:
        """At least `count` hashes, each covering the salt and every token up to its page's end."""
        hashes = self._hashes
        # The tag bytes keep a salt from posing as a page; every other field has a fixed length.
        previous = hashes[-1] if hashes else sha256(b"s" + self.request.cache_salt.encode()).digest()
        for start in range(len(hashes) * page_size, count * page_size, page_size):
            previous = sha256(b"p" + previous + self.tokens[start : start + page_size].tobytes()).digest()
            hashes.append(previous)
        return hashes

    def roll_back(self) -> None:
        """One draft token was wrong."""
        self.known, self.computed, self.rejected = self.known - 1, self.computed - 1, self.rejected + 1

    @property
    def reusable_tokens(self) -> int:
        """The most that a cache may supply: any position whose logits are needed must be computed."""
        return (self.unscored if self.unscored < self.prompt_length else self.known) - 1
