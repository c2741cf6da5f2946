"""Makes Triton's interpreter as unforgiving as a GPU, so that a kernel's tests mean something without one.

Within `strict_interpreter()`:
- bf16, FP8 and TF32 round as they do on the card (`numbers`);
- a launch's programs run in shuffled order (`launches`);
- new tensors, and masked lanes that name no `other`, hold poison (`poison`);
- a `KernelFault` is raised for an access that is out of bounds or misaligned, for anything but a read of weights
  before `wait_for_inputs` (`memory`), and for a race (`races`).

It patches the internals of Triton 3.6, and `tests/ops/test_interpreter.py` plants a fault of each kind.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pytest

from support.interpreter import launches, numbers, poison, shortcuts
from support.interpreter.memory import KernelFault

__all__ = ["KernelFault", "strict_interpreter"]


@contextmanager
def strict_interpreter() -> Iterator[None]:
    # The interpreter computes masked lanes too, and NumPy would warn about them.
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setenv("TRITON_INTERPRET", "1")
        shortcuts.install(patch)
        numbers.install(patch)
        poison.install(patch)
        with launches.checked(patch):
            yield
