"""What the runner and the layers ask of a device. The base class runs every op's reference, on any device."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace import ops
from headrace.backends.platform import Place, Work, platform_of
from headrace.ops.dispatch import Op


class GraphSizes(NamedTuple):
    """The sizes that steps are padded to, so that a few graphs serve them all. Each ladder ascends."""

    requests: Sequence[int]  # of a step that only decodes; a larger one runs eagerly
    tokens: Sequence[int]  # of a step with prefills; a larger one runs eagerly
    max_prefills: int  # in one graph


class Graphs(Protocol):
    def get(self, key: Hashable, /) -> Work | None:
        """The replay of that piece of work, or None if it could not be captured and must run eagerly."""


class KernelFailure(RuntimeError):
    """Some ops' kernels cannot be compiled, or cannot be loaded on this device."""

    def __init__(self, errors: Mapping[str, Exception]) -> None:
        self.reasons = {op: describe_error(error) for op, error in errors.items()}
        super().__init__("; ".join(f"{op}: {reason}" for op, reason in self.reasons.items()))


def describe_error(error: BaseException) -> str:
    """One line for the log. Triton's errors quote the kernel's source, and name the cause last."""
    while error.__cause__:
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[-1]}"


class Backend:
    name = "PyTorch ops"
    kernels: ops.KernelTable = ops.NO_KERNELS  # An op that is not here runs its reference.
    graph_sizes: GraphSizes | None = None  # None if it captures no graphs
    has_tile_tables = False  # whether `tile_choices` has any effect
    moves_packed_weights = False  # whether an update gives them new addresses, so that graphs must be made again
    expands_latents = True  # whether latent attention may take its expanded form

    def __init__(self, place: Place, dtype: torch.dtype) -> None:
        self.place = place
        self.device = place.device
        self.dtype = dtype
        self.platform = platform_of(place)
        self.tile_choices: Mapping[str, str] = {}  # what a saved table prefers to the default tiles
        self.host_threads = torch.get_num_threads()  # for all the machine's ranks together
        if place.local_ranks > 1:
            torch.set_num_threads(max(self.host_threads // place.local_ranks, 1))

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Within this, ops run this back end's kernels on its device."""
        with torch.inference_mode(), ops.using_kernels(self.kernels), self.platform.select():
            yield

    @contextmanager
    def wrapping_kernels(self, wrapper: Callable[..., Any]) -> Iterator[None]:
        """Within this, each op that has a kernel calls `wrapper(kernel, op, *args, **kwargs)`."""
        kernels = self.kernels
        self.kernels = {name: partial(wrapper, kernel, getattr(ops, name)) for name, kernel in kernels.items()}
        try:
            with self.activate():
                yield
        finally:
            self.kernels = kernels

    def new_weight(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory to read a tensor into, before it is packed."""
        return self.platform.allocate(shape, dtype)

    def pack_weight(self, weight: ops.Matrix, *, gated: bool = False) -> ops.Matrix:
        """Lay out a matrix, or a stack of them, for the ops. `gated` is as `ops.linear` will be given it."""
        return weight

    def new_cache(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory for the KV cache. Nothing is written, so on a CPU a page takes memory only once it is used."""
        if self.platform.regions:
            return self.platform.regions.empty(shape, dtype)
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def expect(self, op: Op) -> None:
        """A layer says, as it loads, that it will call an op that few models have. Its kernel can then be compiled."""

    def warm_up(self, dry_run: Work) -> None:
        """Get every kernel ready, once the weights are loaded. `dry_run` launches each that a step can.

        It raises `KernelFailure` only after the whole of `dry_run`, so that ranks stay in step.
        """

    def environment(self) -> dict[str, str]:
        """All that bears on whether the kernels work here, beside the model. One item is the `card`."""
        return {"card": self.device.type, "torch": str(torch.__version__), "kernels": self.name}

    def capture(self, work: Mapping[Hashable, Work]) -> Graphs:
        """Make each function a graph, now or on first use. Results must go to buffers that outlive the call."""
        return {}

    def close(self) -> None:
        """Give back the threads and memory that the back end holds."""
        self.platform.release_memory()
