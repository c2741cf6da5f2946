"""What every op's launcher uses: buffers, and a way to run a kernel now or to record it for later."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from headrace.backends.cpu.arguments import Packer
from headrace.backends.cpu.library import Library, PendingLibrary
from headrace.backends.cpu.memory import BufferPool
from headrace.backends.cpu.target import Target
from headrace.backends.cpu.team import HEADER_WORDS, LAUNCH_HEADER, Team
from headrace.ops.dispatch import Op

P = ParamSpec("P")
R = TypeVar("R")


class NotRecordable(Exception):
    """The work does something that a replay could not repeat."""


class Launcher:
    def __init__(self, target: Target, library: PendingLibrary, threads: int) -> None:
        self.target = target
        self.library = library
        self.threads = threads
        self.tape: array | None = None  # the recording under way
        self._required: dict[tuple[str, ...], PendingLibrary] = {}
        self._kernels: dict[type, tuple[int, Packer]] = {}
        self._buffers = BufferPool()
        # A replay writes to buffers that were free when it was recorded, so no eager result may live in those.
        self._recorded_buffers = BufferPool()

    @cached_property
    def team(self) -> Team:
        return Team(self.library.wait(), self.target, self.threads)

    def require(self, units: tuple[str, ...]) -> None:
        """Add kernels that only some models need. If they must be compiled, that starts now, in the background."""
        if units not in self._required:
            self._required[units] = PendingLibrary(self.target, self.threads, units)

    def wait_for_libraries(self) -> list[Library]:
        return [pending.wait(show_progress=True) for pending in (self.library, *self._required.values())]

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """An unwritten buffer, of the model's dtype unless another is given."""
        pool = self._buffers if self.tape is None else self._recorded_buffers
        return pool.empty(*shape, dtype=dtype or self.target.dtype)

    def is_recorded_buffer(self, tensor: Tensor) -> bool:
        """Whether this is in memory that recordings share, which stays mapped as long as the launcher lives."""
        return self._recorded_buffers.holds(tensor)

    def reads(self, *tensors: Tensor | None) -> bool:
        """Whether kernels can take these: they are of the model's dtype, and each row is contiguous."""
        dtype = self.target.dtype
        return all(each is None or (each.dtype is dtype and each.stride(-1) == 1) for each in tensors)

    def fall_back(self, op: Op[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run an op's reference, for arguments that its kernel does not take."""
        if self.tape is not None:
            raise NotRecordable(f"the CPU kernel of {op.name} does not take these arguments")
        return op.reference(*args, **kwargs)

    def launch(self, arguments: tuple, items: int = 1, *, times: Tensor | None = None) -> None:
        """Run the kernel that takes these arguments, once for each item, on all the team's threads.

        `times` is an int32 that multiplies `items`. It is read at the launch, so an earlier kernel can set it.
        """
        address, packer = self._kernels.get(type(arguments)) or self._look_up(type(arguments))
        packed = packer.pack(arguments)
        factor = 0 if times is None else times.data_ptr()
        launch = LAUNCH_HEADER.pack(address, items, factor, HEADER_WORDS + len(packed) // 8) + packed
        if self.tape is None:
            self.team.run(array("q", launch))
        else:
            self.tape.frombytes(launch)

    @contextmanager
    def recording(self) -> Iterator[array]:
        """Within this, launches go on the tape that it yields, and do not run."""
        self.tape = array("q")
        try:
            yield self.tape
        finally:
            self.tape = None

    def close(self) -> None:
        """Stop the threads. A later launch would start new ones."""
        if team := vars(self).pop("team", None):
            team.close()

    def _look_up(self, arguments: type) -> tuple[int, Packer]:
        name = arguments.__name__
        for library in self.wait_for_libraries():
            if address := library.address(name):
                self._kernels[arguments] = (address, Packer(arguments, self.target))
                return self._kernels[arguments]
        raise LookupError(f"no kernel takes {name}")
