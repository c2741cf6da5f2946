"""What a trainer does with an idle engine between rollouts: sleep, wake, new weights and an empty cache."""

import os
from collections.abc import Iterable
from hashlib import sha256
from typing import TYPE_CHECKING, Any, get_args

from headrace.control import Memory, Sleep, Wake
from headrace.engine.core import Engine
from headrace.errors import UserError

if TYPE_CHECKING:
    from headrace.engine.weight_updates import WeightUpdates

_MEMORIES: tuple[Memory, ...] = get_args(Memory)
_SCHEDULING = "scheduling"
_TAGS = (*_MEMORIES, _SCHEDULING)


class TrainingControls:
    """Call `prepare` before adding a request, and the other methods only while none is unfinished."""

    def __init__(self, engine: Engine) -> None:
        assert not engine.checkpoint.options.kv_role, "a handoff's peers hold the first weights' fingerprint"
        self._engine = engine
        self._asleep: set[str] = set()
        self._updates: WeightUpdates | None = None
        self._first_fingerprint = engine.transfers.fingerprint if engine.transfers else None
        self._pool_salt = b""
        self._has_changed = False  # since `prepare`

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def prepare(self) -> None:
        """Make the engine ready for requests, or raise a UserError that says why it cannot take any."""
        if self._asleep:
            raise UserError("the engine is asleep; call wake_up() first")
        if not self._has_changed:
            return
        fingerprint = self._first_fingerprint
        if self._updates:
            self._updates.finish()
            fingerprint = self._updates.fingerprint
        if self._engine.transfers and fingerprint:
            if self._pool_salt:
                fingerprint = sha256(fingerprint + self._pool_salt).digest()
            self._engine.transfers.fingerprint = fingerprint
        self._has_changed = False

    def reset_prefix_cache(self, reset_connector: bool = False) -> None:
        """The pool is not this engine's to empty, so `reset_connector` gives it keys of its own there."""
        self._begin_change()
        if reset_connector:
            self._pool_salt = os.urandom(16)

    def sleep(self, level: int) -> None:
        if level not in (0, 1, 2):
            raise UserError(f"the level of sleep must be 0, 1 or 2, not {level!r}")
        if level == 0:
            self._asleep.add(_SCHEDULING)
            return
        ranks = self._engine.ranks
        if not ranks.capacity.on_cpu and not self._engine.checkpoint.options.enable_sleep_mode:
            raise UserError("on a GPU, sleep needs an engine that was made with enable_sleep_mode=True")
        self._begin_change()
        if level == 2:
            self._weight_updates().discard()
        self._asleep.update(_MEMORIES)
        ranks.control(Sleep("kv_cache", keep_values=False))
        ranks.control(Sleep("weights", keep_values=level == 1))

    def wake_up(self, tags: Iterable[str] | None) -> None:
        wanted = set(_TAGS if tags is None else tags)
        if isinstance(tags, str) or wanted.difference(_TAGS):
            raise UserError(f"tags must be a list of some of {', '.join(_TAGS)}, not {tags!r}")
        for memory in _MEMORIES:
            if memory in wanted & self._asleep:
                self._engine.ranks.control(Wake(memory))
                self._asleep.remove(memory)
        self._asleep.discard(_SCHEDULING)

    def update_weights(self, weights: Any) -> None:
        if "weights" in self._asleep:
            raise UserError('the weights are asleep; call wake_up(tags=["weights"]) first')
        self._begin_change()
        if isinstance(weights, str | os.PathLike):
            self._weight_updates().from_folder(weights)
        else:
            self._weight_updates().from_tensors(weights)

    def _begin_change(self) -> None:
        if not self._has_changed:  # Otherwise nothing has run since the last time.
            self._engine.forget_prefixes()
            self._has_changed = True

    def _weight_updates(self) -> "WeightUpdates":
        from headrace.engine.weight_updates import WeightUpdates  # It imports PyTorch.

        if self._updates is None:
            self._updates = WeightUpdates(self._engine.checkpoint, self._engine.ranks, self._first_fingerprint)
        return self._updates
