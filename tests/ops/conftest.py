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


@pytest.fixture(params=every_backend(triton_dtypes=[None]))
def kernels_in(request):
    """For cases that are too slow to interpret twice. Triton takes the dtype given, and a CPU target keeps its own."""

    def choose(dtype):
        kernels = request.param()
        return kernels._replace(dtype=kernels.dtype or dtype)

    return choose


def pytest_collection_modifyitems(items):
    """The interpreter is slow, and it runs every test here that does not choose a back end."""
    for item in items:
        if item.path.parent == Path(__file__).parent and not {"kernels", "kernels_in"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def kernel_environment():
    torch.manual_seed(0)
    with nullcontext() if torch.cuda.is_available() else strict_interpreter():
        yield
