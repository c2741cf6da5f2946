"""Steps that are recorded once and then replayed, as a GPU's graphs are.

Kernels replay in native code, with no Python between them. A step that communicates, or that drafts with a model's
own layer, also has collectives and a few small PyTorch ops. Those are called again between runs of kernels.
"""

from array import array
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from headrace import ops
from headrace.backends.cpu.arguments import Bytes
from headrace.backends.cpu.launcher import Launcher, NotRecordable
from headrace.backends.cpu.memory import unowned
from headrace.backends.platform import Work

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty.memory_format, _aten.empty_like.default, _aten.new_empty.default)
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Copy(NamedTuple):
    destination: Bytes
    source: Bytes
    size: int


class RecordedSteps:
    """Records each piece of work when it is first wanted. That takes about as long as one step."""

    def __init__(self, launcher: Launcher, kernels: ops.KernelTable, work: Mapping[Hashable, Work]) -> None:
        self._launcher = launcher
        self._kernels = kernels
        self._work = dict(work)
        self.replays: dict[Hashable, Replay] = {}

    def get(self, key: Hashable, /) -> Work | None:
        if key in self._work:
            with suppress(NotRecordable):  # It then runs eagerly, now and later.
                self.replays[key] = record(self._launcher, self._kernels, self._work[key])
            del self._work[key]
        return self.replays.get(key)


class Replay:
    def __init__(self) -> None:
        self.calls: list[Work] = []  # just one, if the work is all kernels

    def __call__(self) -> None:
        for call in self.calls:
            call()


def record(launcher: Launcher, kernels: ops.KernelTable, work: Work) -> Replay:
    """Returns a function that repeats what `work` does. Nothing runs until it is called."""

    def write_down() -> Replay:
        with launcher.recording() as tape, torch.inference_mode():
            recorder = _Recorder(launcher, tape)
            table = _NoReferences({**kernels, ops.communicate.name: recorder.communicate})
            with ops.using_kernels(table), recorder:
                work()
            recorder.cut_tape()
            return recorder.replay

    # Ctrl-C does not reach another thread, so it cannot leave the launcher or PyTorch in the middle of a recording.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(write_down).result()


class _NoReferences(dict):
    """A reference may read a tensor on the host, and nothing has been written yet."""

    def get(self, name: str, reference: Any = None) -> Any:
        if name not in self:
            raise NotRecordable(f"{name} has no CPU kernel")
        return self[name]


class _Recorder(TorchDispatchMode):
    """Lets views through, and writes down every other PyTorch op. It refuses one whose result the host would read."""

    def __init__(self, launcher: Launcher, tape: array) -> None:
        super().__init__()
        self.replay = Replay()
        self._launcher = launcher
        self._tape = tape

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def cut_tape(self) -> None:
        if self._tape:
            self.replay.calls.append(partial(self._launcher.team.run, self._tape[:]))
            del self._tape[:]

    def communicate(self, collective: partial) -> None:
        self._defer(collective.func, *collective.args, **collective.keywords)

    def _defer(self, function: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Have the replay call this, after the kernels so far."""
        self.cut_tape()
        args, kwargs = tree_map_only(Tensor, self._for_replay, (args, kwargs))
        self.replay.calls.append(partial(function, *args, **kwargs))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            result = op(*args, **kwargs)
            # Some, such as `reshape`, copy when they must.
            if not isinstance(result, Tensor) or _storage(result) == _storage(args[0]):
                return result
        if op is _aten.copy_.default and _is_plain_copy(args[0], args[1]):
            self._launcher.launch(Copy(args[0], args[1], args[0].nbytes))
            return args[0]
        if _depends_on_values(op, args):
            raise NotRecordable(f"the result of {op} depends on values that are not yet known")
        if op._schema.is_mutable:
            self._defer(op, *args, **kwargs)
            return kwargs.get("out", args[0])

        # Zeros stand in for the inputs, since they are valid indices too.
        zero_args, zero_kwargs = tree_map_only(Tensor, torch.zeros_like, (args, kwargs))
        example = op(*zero_args, **zero_kwargs)
        if not all(isinstance(each, Tensor) for each in tree_leaves(example)):
            raise NotRecordable(f"{op} gives the host a value")
        results = tree_map_only(Tensor, lambda each: self._launcher.empty(*each.shape, dtype=each.dtype), example)
        if op not in _ALLOCATIONS:
            self._defer(_call_into, tree_leaves(results), op, *args, **kwargs)
        return results

    def _for_replay(self, tensor: Tensor) -> Tensor:
        return unowned(tensor) if self._launcher.is_recorded_buffer(tensor) else tensor


def _call_into(outs: list[Tensor], op: Any, /, *args: Any, **kwargs: Any) -> None:
    results = op(*args, **kwargs)
    for out, result in zip(outs, [results] if isinstance(results, Tensor) else results):
        out.copy_(result)


def _depends_on_values(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return not _DEPENDS_ON_VALUES.isdisjoint(op.tags)


def _is_plain_copy(destination: Tensor, source: Tensor) -> bool:
    alike = destination.shape == source.shape and destination.dtype is source.dtype
    return alike and destination.is_contiguous() and source.is_contiguous()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
