"""Graphs without a GPU, under CUDA's rules.

Python runs once, so addresses, grids and scalars are frozen. Nothing runs until a replay. The host can neither read
nor upload a value. All that a capture allocated holds garbage when a replay begins, as in a pool that graphs share.
"""

import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest.mock import patch

import torch

from headrace.backends.counting import QuickMode, storage_of, tensors_in
from headrace.parallel import Group

aten = torch.ops.aten
_HOST_ACCESSES = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten._unique2,
    aten.unique_consecutive,
    aten.repeat_interleave,
    aten.bincount,
    aten.lift_fresh,  # a tensor made from Python's values
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


class HostAccess(AssertionError):
    """A capture has read or uploaded a value."""


@contextmanager
def launching_with(launch):
    """Within this, Triton's kernels are given to this function, and not run."""
    from headrace.backends.triton import backend, launch as launcher  # noqa: F401, I001

    real = launcher.launch
    with ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("headrace.backends.triton.") and getattr(module, "launch", None) is real:
                patches.enter_context(patch.object(module, "launch", partial(launch, real)))
        yield


class NoHostAccess(QuickMode):
    """Raises on all that would make the host wait for the device, or send it a value."""

    def dispatch(self, op, args, kwargs):
        if op.overloadpacket in _HOST_ACCESSES:
            raise HostAccess(f"{op} in a capture")
        if op.overloadpacket in _INDEXING and any(index.dtype == torch.bool for index in tensors_in(args[1])):
            raise HostAccess("indexing by a mask in a capture")
        return self.run(op, args, kwargs)

    def run(self, op, args, kwargs):
        return op(*args, **kwargs)


class Graph(NoHostAccess):
    def __init__(self, work):
        super().__init__()
        self._nodes = []
        self._pool = []
        with ExitStack() as stack:
            stack.enter_context(launching_with(self._add_node))
            stack.enter_context(patch.object(Group, "_communicate", self._add_node))
            for method in ("tolist", "numpy"):  # On a CPU, no op shows these.
                stack.enter_context(patch.object(torch.Tensor, method, _refuse_read))
            with self:
                work()

    def replay(self):
        for tensor in self._pool:
            tensor.untyped_storage().fill_(0x7F if tensor.dtype in (torch.int32, torch.int64) else 0xFF)
        for node in self._nodes:
            node()

    def _add_node(self, function, /, *args, **kwargs):
        self._nodes.append(partial(function, *args, **kwargs))

    def run(self, op, args, kwargs):
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            self._add_node(op, *args, **kwargs)
            return kwargs.get("out", args[0])
        result = op(*args, **kwargs)
        given = set(map(storage_of, tensors_in(args, kwargs)))
        outputs = tensors_in(result)
        if given & set(map(storage_of, outputs)):  # a view that is not declared as one
            return result
        for output in outputs:
            output.zero_()  # Later ops of the capture may index by it.
        self._pool += outputs
        if "empty" not in op.__name__:
            self._add_node(_run_into, outputs, op, args, kwargs)
        return result


def _run_into(outputs, op, args, kwargs):
    for output, result in zip(outputs, tensors_in(op(*args, **kwargs))):
        output.copy_(result)


def _refuse_read(*_):
    raise HostAccess("a read of a tensor in a capture")


def record_graphs(work):
    """As a back end's `capture`."""
    return {key: Graph(run).replay for key, run in work.items()}
