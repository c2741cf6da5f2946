"""Each op's kernels against its reference.

Triton's run on the GPU if there is one, and otherwise in its interpreter. A test that takes `kernels` runs on the
CPU back end too, once for each instruction set and dtype.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.backends import every_backend


@pytest.fixture(params=every_backend())
def kernels(request):
    return request.param()


def pytest_collection_modifyitems(items):
    """The interpreter is slow, and it runs every test here that does not choose a back end."""
    for item in items:
        if item.path.parent == Path(__file__).parent and "kernels" not in item.fixturenames:
            item.add_marker(pytest.mark.slow)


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
