"""Wrong kernels for the self-check to find.

Set `supervisor_thread.RANK_MAIN` to `RANK_MAIN` to plant one in rank 1 alone.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch.distributed as dist

from headrace import ops
from headrace.runner import runner
from headrace.workers import rank

RANK_MAIN = f"{__name__}:run"


@contextmanager
def planting(**wrappers):
    """New back ends run `wrapper(kernel, *args, **kwargs)` for each op that is named."""
    create_backend = runner.create_backend

    def create(*args):
        backend = create_backend(*args)
        backend.kernels = dict(backend.kernels)
        for name, wrapper in wrappers.items():
            backend.kernels[name] = partial(wrapper, backend.kernels.get(name, getattr(ops, name).reference))
        return backend

    with patch.object(runner, "create_backend", create):
        yield


def wrong_scale(kernel, qkv, cache, spec, step):
    return kernel(qkv, cache, spec._replace(scale=1.5 * spec.scale), step)


def wrong_scale_on_rank_1(kernel, *args):
    if dist.get_rank() == 1:
        return wrong_scale(kernel, *args)
    return kernel(*args)


def run(connection):
    with planting(gqa_attention=wrong_scale_on_rank_1):
        rank.run_rank(connection)
