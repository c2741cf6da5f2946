"""What the engine and a grammar's process say to each other."""

from msgspec import Struct

from headrace.messages import Grammar, Reasoning


class Budget(Struct, frozen=True):
    """What one grammar may use. Times are CPU time, so a busy machine refuses nothing more."""

    compile_seconds: float = 4.0
    trial_seconds: float = 0.05  # for a first try at compiling, which waits for no costly grammar
    mask_seconds: float = 1.0  # for any one mask
    mean_mask_seconds: float = 0.05
    memory_bytes: int = 192 * 2**20  # for compiling, and as much again for the masks


class VocabularySource(Struct, frozen=True):
    """Sent to the fork server, with the socket for each new worker."""

    folder: str
    size: int
    eos_token_ids: tuple[int, ...]


class Compile(Struct, tag=True):
    """A worker's first command."""

    grammar: Grammar
    budget: Budget


class Advance(Struct, tag=True):
    """What has happened to a grammar's sequences."""

    started: dict[int, Reasoning | None] = {}
    histories: dict[int, list[int]] = {}  # the tokens of those that began in another process
    tokens: dict[int, list[int]] = {}  # Each of these is owed a mask, even if it has no new token.
    ended: list[int] = []


class Forked(Struct, tag=True):
    """The worker exists. If it vanishes from now on, it has passed its budget."""


class Compiled(Struct, tag=True):
    memory_bytes: int


class NextMasks(Struct, tag=True):
    masks: dict[int, bytes]  # by request
    refusals: dict[int, str]  # why a request's grammar cannot be followed further
    seconds_per_mask: float
    memory_bytes: int


class Ended(Struct, tag=True):
    """A worker's last words."""

    cause: str
    is_user_error: bool


Command = Compile | Advance
Reply = Forked | Compiled | NextMasks | Ended
