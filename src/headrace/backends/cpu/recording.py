"""Steps that are recorded once and then replayed with no Python between launches, as a GPU's graphs are."""

from array import array
from collections.abc import Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from headrace import ops
from headrace.backends.cpu.arguments import Bytes
from headrace.backends.cpu.launcher import Launcher
from headrace.backends.platform import Work


class NotRecordable(Exception):
    """The work does something that a replay would skip."""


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
        self.replays: dict[Hashable, Work] = {}

    def get(self, key: Hashable, /) -> Work | None:
        if key in self._work:
            with suppress(NotRecordable):  # It then runs eagerly, now and later.
                self.replays[key] = record(self._launcher, self._kernels, self._work[key])
            del self._work[key]
        return self.replays.get(key)


def record(launcher: Launcher, kernels: ops.KernelTable, work: Work) -> Work:
    """Returns a function that repeats the launches of `work`. Nothing runs until it is called."""

    def write_tape() -> array:
        with launcher.recording() as tape, torch.inference_mode():
            with ops.using_kernels(_NoReferences(kernels)), _OnlyViews(launcher):
                work()
            return tape

    # Ctrl-C does not reach another thread, so it cannot leave the launcher or PyTorch in the middle of a recording.
    with ThreadPoolExecutor(1) as thread:
        return partial(launcher.team.run, thread.submit(write_tape).result())


class _NoReferences(dict):
    """A reference may read a tensor on the host before it runs any PyTorch op, and nothing has been written yet."""

    def get(self, name: str, reference: Any = None) -> Any:
        if name not in self:
            raise NotRecordable(f"{name} has no CPU kernel")
        return self[name]


class _OnlyViews(TorchDispatchMode):
    """Lets views through, records plain copies, and refuses every other PyTorch op before it runs."""

    def __init__(self, launcher: Launcher) -> None:
        super().__init__()
        self._launcher = launcher

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise PyTorch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.copy_.default and _is_plain_copy(args[0], args[1]):
            destination = args[0].view(-1).view(torch.uint8)
            source = args[1].view(-1).view(torch.uint8)
            self._launcher.launch(Copy(destination, source, len(source)))
            return args[0]
        if op.is_view:
            result = op(*args, **(kwargs or {}))
            # Some, such as `reshape`, copy when they must.
            if not isinstance(result, Tensor) or _storage(result) == _storage(args[0]):
                return result
        raise NotRecordable(f"{op} is a PyTorch op")


def _is_plain_copy(destination: Tensor, source: Tensor) -> bool:
    alike = destination.shape == source.shape and destination.dtype is source.dtype
    return alike and destination.is_contiguous() and source.is_contiguous()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
