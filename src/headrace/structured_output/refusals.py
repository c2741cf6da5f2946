"""Remembers the grammars that did not compile, so that a client's retries cost nothing."""

import time
from hashlib import sha256

import msgspec

from headrace.messages import Grammar
from headrace.structured_output.protocol import Ended

_MAX_REFUSALS = 1024
_LIFETIME_S = 60  # A process can also be ended from outside, which says nothing about its grammar.


class Refusals:
    def __init__(self) -> None:
        self._by_digest: dict[bytes, tuple[Ended, float]] = {}  # with the time at which each expires

    def add(self, grammar: Grammar, ending: Ended) -> None:
        self._by_digest[_digest(grammar)] = (ending, time.monotonic() + _LIFETIME_S)
        if len(self._by_digest) > _MAX_REFUSALS:
            del self._by_digest[next(iter(self._by_digest))]

    def get(self, grammar: Grammar) -> Ended | None:
        ending, expires_at = self._by_digest.get(_digest(grammar), (None, 0.0))
        return ending if time.monotonic() < expires_at else None


def _digest(grammar: Grammar) -> bytes:
    return sha256(msgspec.msgpack.encode(grammar)).digest()
