"""One call of an op, in a form that can be copied, run again and compared."""

import copy
import inspect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from headrace import ops
from headrace.ops.dispatch import Op
from headrace.ops.step import unpack_batch

# The arguments that ops write to, by their names in the references.
_WRITTEN = ("cache", "state", "out", "lses", "found", "rows", "batch", "tokens", "sampled")
# Those that carry a step's values into an op.
ACTIVATIONS = ("x", "h", "q", "qkv", "queries", "inputs", "outs", "residual")
_WRITTEN_IN_ROWS = ("settings", "pages", "tokens", "seen")


@dataclass
class Call:
    op: Op
    arguments: dict[str, Any]
    result: Any = None

    @classmethod
    def bind(cls, op: Op, args: tuple, kwargs: dict[str, Any]) -> Self:
        bound = inspect.signature(op.reference).bind(*args, **kwargs)
        bound.apply_defaults()
        return cls(op, bound.arguments)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def snapshot(self) -> "Call":
        """The same call on copies of all that a kernel may overwrite. Weights are not copied."""
        arguments = dict(self.arguments)
        for name in arguments.keys() & {*_WRITTEN, *ACTIVATIONS}:
            arguments[name] = self._copy(arguments[name])
        return Call(self.op, arguments)

    def run_reference(self, kernels: ops.KernelTable = ops.NO_KERNELS, **changes: Any) -> "Call":
        """Run a snapshot with some arguments changed, and return it with its result."""
        call = Call(self.op, self.arguments | changes).snapshot()
        with ops.using_kernels(kernels):
            call.result = self.op(**call.arguments)
        return call

    def has_finite_inputs(self) -> bool:
        """`outs` is left out, since a part without keys may hold anything."""
        inputs = tuple(self.arguments.get(name) for name in ACTIVATIONS if name != "outs")
        return all(tensor.isfinite().all() for _, tensor in _named_tensors("inputs", inputs))

    def written(self) -> dict[str, Tensor]:
        """The tensors that the op may have written in place."""
        tensors: dict[str, Tensor] = {}
        for name in _WRITTEN:
            value = self.arguments.get(name)
            if isinstance(value, ops.RequestTable):
                used = self._used_rows()
                tensors |= {f"rows.{part}": getattr(value, part)[:used] for part in _WRITTEN_IN_ROWS}
            else:
                tensors.update(_named_tensors(name, value))
        return tensors

    def outputs(self) -> dict[str, Tensor]:
        return dict(_named_tensors("result", self.result)) | self.written()

    def _copy(self, value: Any) -> Any:
        if isinstance(value, ops.RequestTable):
            table = copy.copy(value)
            used = self._used_rows()
            for name, tensor in vars(value).items():
                if isinstance(tensor, Tensor):
                    setattr(table, name, tensor[:used].clone())
            return table
        return map_tensors(Tensor.clone, value)

    def _used_rows(self) -> int:
        row_ids, _, _, _ = unpack_batch(self["batch"])
        return int(row_ids.max()) + 1


def map_tensors(change: Any, value: Any) -> Any:
    """Apply `change` to a tensor, or to those in a tuple."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple):
        make = getattr(value, "_make", tuple)
        return make(map_tensors(change, item) for item in value)
    return value


def outline(value: Any) -> Hashable:
    """Shapes and settings, without data. Within a step, calls with one outline take the same kernels."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, ops.Quantized):
        return outline((value.values, value.scales, value.zeros, value.order)), value.group, value.is_fp4
    if isinstance(value, tuple):
        return tuple(map(outline, value))
    if isinstance(value, int | float | None):
        return value
    return type(value).__name__, getattr(value, "shape", None)


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for field, item in zip(getattr(value, "_fields", range(len(value))), value):
            yield from _named_tensors(f"{name}.{field}", item)
