"""Runs steps in which each op's kernel is compared with its reference, on the very same arguments."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from headrace import ops
from headrace.backends.base import describe_error
from headrace.messages import Plan
from headrace.ops.dispatch import Op
from headrace.runner.self_check import rounding
from headrace.runner.self_check.calls import Call, outline
from headrace.runner.self_check.choices import JUDGES
from headrace.runner.synthetic import run_step

if TYPE_CHECKING:
    from headrace.runner.runner import Runner

logger = logging.getLogger(__name__)

# Layers repeat each other, so one call of each kind is compared. If rounding excused an error as large as this,
# the comparison has shown little, and the next layer's call is compared too.
_INCONCLUSIVE_ERROR = 0.15
_MOST_COMPARISONS = 3


def run_reference(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op without any kernel, even for the ops that it is made of."""
    with ops.using_kernels(ops.NO_KERNELS):
        return op(*args, **kwargs)


class KernelCheck:
    """Once a kernel is at fault its reference takes over, so later ops still get right inputs."""

    def __init__(self, runner: "Runner") -> None:
        self.faults: dict[str, str] = {}  # what is wrong, by op
        self._runner = runner
        self._comparisons: Counter[Hashable] = Counter()  # in this step
        self._too_large: set[str] = set()  # the ops with a call that there was no room to compare

    def run(self, plans: Iterable[Plan]) -> None:
        """The runner must have no graphs."""
        with self._runner.backend.wrapping_kernels(self._call):
            for plan in plans:
                self._comparisons.clear()
                run_step(self._runner, plan)

    def _call(self, kernel: Callable[..., Any], op: Op, /, *args: Any, **kwargs: Any) -> Any:
        if op.name in self.faults:
            return run_reference(op, *args, **kwargs)
        kind = (op.name, outline(args), outline(tuple(kwargs.values())))
        if self._comparisons[kind] >= _MOST_COMPARISONS:
            return kernel(*args, **kwargs)

        actual = Call.bind(op, args, kwargs)
        expected = None
        with self._if_it_fits(op, kind):
            if actual.has_finite_inputs():  # If not, the weights are to blame, and no choice among NaNs is right.
                before = actual.snapshot()
                expected = before.run_reference()
        if expected is None:
            return kernel(*args, **kwargs)
        self._runner.synchronize()  # An error on the device after this is the kernel's own.
        try:
            actual.result = kernel(*args, **kwargs)
            self._runner.synchronize()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.faults[op.name] = f"failed with {describe_error(error)}"
        else:
            with self._if_it_fits(op, kind):
                self._judge(kind, before=before, actual=actual, expected=expected)
        if op.name not in self.faults:
            return actual.result
        right = expected.written()
        for name, tensor in actual.written().items():
            tensor.copy_(right[name])
        return expected.result

    @contextmanager
    def _if_it_fits(self, op: Op, kind: Hashable) -> Iterator[None]:
        """A reference can take gigabytes that its kernel does not, as when it dequantizes the output head."""
        try:
            yield
        except torch.OutOfMemoryError:
            self._comparisons[kind] = _MOST_COMPARISONS
            if op.name not in self._too_large:
                self._too_large.add(op.name)
                logger.warning("The largest calls of %s go unchecked, since its reference needs more memory.", op.name)

    def _judge(self, kind: Hashable, *, before: Call, actual: Call, expected: Call) -> None:
        name = actual.op.name
        error = 0.0
        if judge := JUDGES.get(name):
            fault = judge(before, actual, expected)
        else:
            fault, error = rounding.compare(before, actual, expected)
        if fault:
            self.faults[name] = f"disagrees with its reference: {fault}"
        self._comparisons[kind] += 1 if error > _INCONCLUSIVE_ERROR else _MOST_COMPARISONS
