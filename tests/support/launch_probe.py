"""Launches compiled kernels through a driver that only takes notes, and prints what it saw as JSON.

It needs a process of its own, since the suite's kernels are interpreted.
"""

import json
import sys
from contextlib import suppress
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from headrace import ops
from headrace.backends import Place
from headrace.backends.base import KernelFailure
from headrace.backends.triton.backend import TritonBackend
from headrace.backends.triton.launch import compile_only, launch

launched = []


@triton.jit
def _fill(out, value, SIZE: tl.constexpr, PDL: tl.constexpr):
    tl.store(out + tl.arange(0, SIZE), value)  # It compiles only for a power of two.


def note_launches(source, metadata):
    def run(x, y, z, stream, function, packed_metadata, launch_metadata, enter, leave, out, *rest):
        launched.append([x, y, z, stream, metadata.hash, len(out), *rest])

    return run


def driver():
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 7,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=note_launches,
        utils=SimpleNamespace(
            get_device_properties=lambda device: {"multiprocessor_count": 132, "max_shared_mem": 232_448},
            load_binary=lambda *_: ("module", "function", 0, 0, 1024),
        ),
    )


def python_calls(run):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    run()
    sys.setprofile(None)
    return events.count("call")


def repeated_launches():
    out = torch.zeros(8)
    calls = []
    for arguments in [(out, 5), (out, 6), (out[1:], 5), (out, 1), (out, 5)]:  # Triton specialises on the middle two.
        calls.append(python_calls(lambda a=arguments: launch(_fill, (3, 2), out=a[0], value=a[1], SIZE=4)))
    by_triton = python_calls(lambda: _fill[3, 2](out, 5, SIZE=4, PDL=True, launch_pdl=True))
    return {"launched": launched[:], "calls": calls[-1], "calls_by_triton": by_triton}


def dry_run():
    weights = torch.ones(8, dtype=torch.int32)
    torch.use_deterministic_algorithms(True)  # New tensors then hold the largest integer.
    with compile_only():
        fresh = weights.new_empty(8)
        calls = [
            python_calls(lambda out=out: launch(_fill, (1,), out=out, value=5, SIZE=8)) for out in (weights, fresh)
        ]
    return {"weights": weights.tolist(), "fresh": fresh.tolist(), "calls": calls}


def failures():
    backend = TritonBackend(Place(torch.device("meta")), torch.float32)
    backend.kernels = {
        "rms_norm": lambda x, norm: launch(_fill, (1,), out=x, value=5, SIZE=3),
        "take_rows": lambda table, indices: launch(_fill, (1,), out=table, value=5, SIZE=4),
        "merge_parts": lambda outs, lses: 1 / 0,
    }
    x = torch.zeros(2, 4)
    reasons = None
    try:
        backend.warm_up(lambda: [ops.rms_norm(x, None), ops.merge_parts(x, x[:, 0]), ops.take_rows(x, None)])
    except KernelFailure as failure:
        reasons = failure.reasons
    with suppress(KeyboardInterrupt), compile_only():
        raise KeyboardInterrupt
    launched.clear()
    launch(_fill, (1,), out=x, value=5, SIZE=2)
    return {"reasons": reasons, "later_launches": len(launched)}


if __name__ == "__main__":
    triton.runtime.driver.set_active(driver())
    print(json.dumps({probe.__name__: probe() for probe in (repeated_launches, dry_run, failures)}))
