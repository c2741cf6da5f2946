"""Each op's kernels against its reference.

Triton's run on the GPU if there is one, and otherwise in the strict interpreter. A test that takes `kernels` runs on
the CPU back end too, once for each instruction set and dtype.
"""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from support.backends import every_backend
from support.interpreter import strict_interpreter


@pytest.fixture(params=every_backend())
def kernels(request):
    return request.param()


def pytest_collection_modifyitems(items):
    """The interpreter is slow, and it runs every test here that does not choose a back end."""
    for item in items:
        if item.path.parent == Path(__file__).parent and "kernels" not in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def kernel_environment():
    torch.manual_seed(0)
    with nullcontext() if torch.cuda.is_available() else strict_interpreter():
        yield
