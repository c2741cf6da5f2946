"""The Triton back end on tensors without data: launchers make their workspaces, and no kernel is compiled or run."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

import torch

from headrace.backends.base import Graphs, Work
from headrace.backends.counting import CountedGpu
from headrace.backends.triton.backend import TritonBackend
from headrace.backends.triton.launch import Hardware, skipping_launches

_H100 = Hardware(has_pdl=True, num_sms=132, shared_memory=232_448, family="hopper")


class CountedBackend(TritonBackend):
    """Workspaces are those of an H100's tiles."""

    def __init__(self, platform: CountedGpu, dtype: torch.dtype) -> None:
        super().__init__(platform.place, dtype)
        self.platform = platform

    @contextmanager
    def activate(self) -> Iterator[None]:
        with skipping_launches(_H100), super().activate():
            yield

    def capture(self, work: Mapping[Hashable, Work]) -> Graphs:
        for run in work.values():
            run()
        return dict(work)
