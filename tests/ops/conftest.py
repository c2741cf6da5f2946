"""These tests run on the GPU if there is one, and otherwise in Triton's interpreter."""

import numpy as np
import pytest
import torch


def patch_language_once_per_launch(monkeypatch):
    """The interpreter patches `triton.language` again at every call of a helper, which is most of its time."""
    from triton.runtime.interpreter import InterpretedFunction

    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch(kernel, *args, **kwargs):
        patched.clear()
        return run(kernel, *args, **kwargs)

    def call_helper(helper, *args, **kwargs):
        if helper.fn.__module__ in patched:
            return helper.rewrite()(*args, **kwargs)
        patched.add(helper.fn.__module__)
        return call(helper, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(InterpretedFunction, "__call__", call_helper)


@pytest.fixture(autouse=True)
def kernel_environment(monkeypatch):
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        patch_language_once_per_launch(monkeypatch)
    with np.errstate(all="ignore"):  # The interpreter computes masked lanes with NumPy.
        yield
