"""What the frontend, the scheduler and the runner say to each other. None of it holds a tensor."""

from typing import Literal

from msgspec import Struct

from headrace.cache_groups import BoundedGroups, Group

FinishReason = Literal["stop", "length", "error"]
FAILED = -1  # Sampled in place of a token when a row's logits are not finite.
DROPPED = -2  # Sampled for an entry that follows a wrong draft.
NO_STATE = -1  # In place of a state: zeros are read, and nothing is saved.
NOT_FINITE = "the model's logits were not finite; check its weights, or use a wider dtype"
# On DeepSeek's sizes, expanding one of MLA's cached keys costs as much as absorption adds for this many queries.
_QUERIES_PER_EXPANSION = 171


class Sampling(Struct, frozen=True):
    """The checked settings that the device samples one sequence with."""

    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    allowed_tokens: bytes = b""  # a bit for each token that may be sampled at all; empty if any may
    bad_words: tuple[tuple[int, ...], ...] = ()  # those of several tokens
    masked: bool = False  # The host supplies a mask for each token, for a grammar or for `bad_words`.

    @property
    def adjusts_logits(self) -> bool:
        penalized = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalized or self.logit_bias or self.min_tokens or self.allowed_tokens)

    @property
    def is_argmax(self) -> bool:
        return self.temperature == 0 and not self.adjusts_logits and not self.masked


class ReasoningTags(Struct, frozen=True):
    """The text that a model writes before and after its reasoning."""

    start: str
    end: str


THINK_TAGS = ReasoningTags("<think>", "</think>")
MISTRAL_THINK_TAGS = ReasoningTags("[THINK]", "[/THINK]")


class Reasoning(Struct, frozen=True):
    """How a reply's reasoning begins and ends."""

    opener: int | None  # None if the start tag is not one token
    is_open: bool  # The prompt has opened it already.
    is_continued: bool = False  # The prompt holds some of it, so whitespace that follows is part of it.
    tags: ReasoningTags = THINK_TAGS
    is_answering: bool = False  # The prompt has begun the answer, in a format where other messages may follow it.


class Grammar(Struct, frozen=True):
    """What an output must match, once any reasoning has ended."""

    definition: str  # in llguidance's form
    is_json: bool = False
    reasoning: Reasoning | None = None
    call_openers: tuple[str, ...] = ()  # A tool call that begins with one of these also ends reasoning.
    is_raw: bool = False  # `definition` is a user's Lark or GBNF, which is converted as it is compiled.
    frame: str = ""  # Lark for the whole output, if `definition` is for only a part of it


class Source(Struct, frozen=True):
    """A prefill instance that holds a prompt's pages."""

    host: str
    port: int
    lease: str


class Request(Struct, frozen=True):
    """One sequence to generate. The frontend has checked it and fitted it to the context limit."""

    id: int
    prompt: bytes  # int32 token ids
    max_tokens: int  # 0 only scores the prompt
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    cache_salt: str = ""
    priority: int = 0  # Lower is served first.
    grammar: Grammar | None = None
    lease: str = ""  # Hold the prompt's pages under this name, for a decode instance.
    source: Source | None = None


class TokenLogprobs(Struct, array_like=True, gc=False):
    """One position's token with its logprob and rank, and the likeliest tokens there, best first.

    A server can hold millions, so they and their tuples are of kinds that the garbage collector does not walk.
    """

    token: int
    logprob: float
    rank: int
    top_tokens: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class Update(Struct, array_like=True):
    """What one step added to one sequence."""

    id: int
    tokens: list[int]
    num_cached_tokens: int
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    error: str | None = None  # why it finished with "error"
    started_at: float | None = None  # When it left the queue, by `time.monotonic`; sent as its prompt ends.
    is_user_error: bool = False  # The request caused `error`, as a grammar can.


class SchedulerStats(Struct, array_like=True):
    """How busy an engine is."""

    running: int = 0
    waiting: int = 0
    cache_usage: float = 0.0  # share of the pages that sequences hold
    preemptions: int = 0  # since it started
    drafts: int = 0  # verified so far, with their tokens and how many of those were right
    draft_tokens: int = 0
    accepted_tokens: int = 0
    transfers: dict[str, float] = {}  # the pool's and the handoff's counters


class Tail(Struct):
    """Pages of the window or state group, for a sequence's logical pages from `first` on."""

    group: Group
    first: int
    pages: list[int]


class Fetch(Struct):
    """A scheduler's order: fill `pages[first:]`, up to `tokens` tokens of the sequence, then call `fetched`.

    `tails` are blank pages. Wherever the fetch ends, they must hold that point's `pages_to_resume`, in order.
    """

    request: int
    hashes: list[bytes]  # of the whole pages among those tokens
    pages: list[int]
    first: int
    tokens: int
    tails: dict[Group, list[int]] = {}


class Save(Struct):
    """A scheduler's order: put these pages in the pool, then call `unpin`."""

    hashes: list[bytes]
    pages: list[int]
    tails: list[Tail] = []  # for each point at which a later prompt is likely to resume


class Hold(Struct):
    """A scheduler's order: offer a prompt's pages under the request's lease, and call `unpin` when that ends."""

    request: Request
    pages: list[int]
    tails: list[Tail] = []  # one for each group, to resume at the prompt's last token


class NewRequest(Struct):
    """A sequence takes a row on the device, on arrival or after a preemption."""

    row: int
    tokens: bytes  # int32: the prompt, then any output so far
    prompt_length: int
    pages: list[int]
    sampling: Sampling
    stop_token_ids: frozenset[int]


class PromptScoring(Struct):
    """Prompt positions `first` to `end`, exclusive, of the plan's entry `index` need logprobs."""

    index: int
    first: int
    end: int
    top: int


class BatchSize(Struct, array_like=True):
    """All that replicas know of each other's plans: enough to take the same path through a step."""

    tokens: int
    decodes: int
    prefills: int
    eager: bool
    drafting: bool
    excess_pairs: int = 0  # the queries times keys by which MLA's absorbed form would cost more than its expanded one


class Capacity(Struct):
    """What a started runner can take."""

    num_pages: int  # of the full group, on each rank; without full layers they have no memory
    group_sizes: dict[Group, int]  # the pages of each group that has memory, on each rank
    max_seqs: int
    max_tokens: int
    max_len: int
    on_cpu: bool
    steps_in_flight: int
    description: str
    page_format: str
    groups: BoundedGroups = BoundedGroups()


class Plan(Struct):
    """One step. Entry i computes `counts[i]` tokens of `rows[i]`, from position `starts[i]`.

    Entries are ordered decode (one token), extend (more, after cached ones), prefill (from position 0).
    """

    rows: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    last_pages: list[int] = []  # The page of each entry's last token: a row grows by no other.
    num_decodes: int = 0
    num_tokens: int = 0
    new_requests: list[NewRequest] = []
    all_argmax: bool = True
    logprobs: dict[int, int] = {}  # entry -> how many of the likeliest tokens it wants
    scorings: list[PromptScoring] = []
    masked: dict[int, int] = {}  # row -> request, for the entries that sample under a grammar
    window_pages: list[tuple[int, int, int]] = []  # row, logical page and id of the window group's new pages
    state_sources: list[int] = []  # for each entry, the state that it starts from, or NO_STATE
    state_saves: list[tuple[int, int]] = []  # a token's place in the step, and where the state after it goes
    # The rest is for speculation. While drafts are in flight, `starts` assumes that they are all accepted.
    drafting: bool = False  # Each sequence has an entry for its newest token, then one for each draft.
    rejected: list[int] = []  # each entry's rejected drafts so far, as the host knows; empty if `starts` are exact
    new_pages: list[tuple[int, int, int]] = []  # row, logical page and id, since `last_pages` may miss some

    @property
    def batch_size(self) -> BatchSize:
        prefills = zip(self.starts[self.num_decodes :], self.counts[self.num_decodes :])
        excesses = [(count - _QUERIES_PER_EXPANSION) * start + count * count // 2 for start, count in prefills]
        return BatchSize(
            tokens=self.num_tokens,
            decodes=self.num_decodes,
            prefills=len(self.rows) - self.num_decodes,
            eager=bool(self.scorings),
            drafting=self.drafting,
            excess_pairs=sum(excess for excess in excesses if excess > 0),
        )

    def part(self, entries: slice) -> "Plan":
        """The forward pass of some of the entries."""
        counts = self.counts[entries]
        return Plan(
            rows=self.rows[entries],
            starts=self.starts[entries],
            counts=counts,
            last_pages=self.last_pages[entries],
            num_decodes=counts.count(1),
            num_tokens=sum(counts),
            drafting=self.drafting,
            rejected=self.rejected[entries],
            scorings=self.scorings,  # They need every token's hidden state, so every part must run eagerly.
        )


class Masks(Struct):
    """For each row, a bit per token that is set if the token may come next, in whole 32-bit words."""

    rows: list[int]
    bits: bytearray


class StepResult(Struct):
    """A token for every entry of a plan, and the logprobs that it asked for, by entry."""

    tokens: list[int]
    logprobs: dict[int, TokenLogprobs] = {}
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
