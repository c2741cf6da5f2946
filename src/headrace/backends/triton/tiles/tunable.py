"""An entry of a tile table: a default, and a few candidates that `headrace tune` may prefer to it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Generic, TypeVar

from headrace.backends.triton.launch import Family, hardware

T = TypeVar("T")

# From an entry's name to the `repr` of the value that replaces its default.
Choices = Mapping[str, str]
NO_CHOICES: Choices = MappingProxyType({})

_choices = ContextVar("choices", default=NO_CHOICES)
_entries_read: ContextVar[list["Tunable[Any]"] | None] = ContextVar("entries_read", default=None)


class Tunable(Generic[T]):
    """A value that only timing can settle. Read it with `get` at each launch.

    Any candidate must give the right answer wherever the entry is read, whatever the other entries are.
    `families` replaces the default on the cards of a family.
    """

    def __init__(
        self,
        name: str,
        default: T,
        *,
        candidates: Sequence[T] = (),
        families: Mapping[Family, T] | None = None,
    ) -> None:
        self.name = name
        self._default = default
        self._families = families or {}
        values = (default, *self._families.values(), *candidates)
        self.options = {repr(value): value for value in values}

    @property
    def default(self) -> T:
        return self._families.get(hardware().family, self._default)

    def get(self) -> T:
        """The chosen value. A choice that is no longer among the options leaves the default."""
        entries_read = _entries_read.get()
        if entries_read is not None and self not in entries_read:
            entries_read.append(self)
        choice = _choices.get().get(self.name, "")
        return self.options.get(choice, self.default)


@contextmanager
def using_choices(choices: Choices) -> Iterator[None]:
    """Within this, these choices replace the defaults."""
    token = _choices.set(choices)
    try:
        yield
    finally:
        _choices.reset(token)


@contextmanager
def watching_entries() -> Iterator[list[Tunable[Any]]]:
    """Yield a list, which collects the entries that are read within this."""
    entries: list[Tunable[Any]] = []
    token = _entries_read.set(entries)
    try:
        yield entries
    finally:
        _entries_read.reset(token)
