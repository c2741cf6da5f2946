"""Compiles a model's kernels without a GPU, and prints each one's resources as JSON.

    python tests/support/compile_kernels.py benchmarks/shapes/qwen3-8b [option=JSON ...] [gpu=MI300X]

It runs the engine's own start-up on tensors without data, so these are the very variants that a GPU gets.
Such tensors also raise if anything in a step reads a device value on the host.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from types import SimpleNamespace

import torch.distributed as dist
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.backends.compiler import GPUTarget

from headrace.backends.triton.launch import compile_only
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.messages import Request
from headrace.parallel import Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner import Runner
from headrace.scheduler import Scheduler

GPUS = {"H200": (GPUTarget("cuda", 90, 32), 132, 232_448), "MI300X": (GPUTarget("hip", "gfx942", 64), 304, 65_536)}


def driver_for(target, processors, shared_bytes):
    properties = {"multiprocessor_count": processors, "max_shared_mem": shared_bytes}
    return SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        utils=SimpleNamespace(get_device_properties=lambda _: properties),
    )


def resources(kernel):
    if "cubin" not in kernel.asm:
        return {"name": kernel.name, "shared_bytes": kernel.metadata.shared}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    names = kernel.src.fn.arg_names
    return {
        "name": kernel.name,
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": kernel.metadata.shared,
        "warps": kernel.metadata.num_warps,
        "waits_for_inputs": "griddepcontrol.wait" in kernel.asm["ptx"],
        "uses": [word for word in ("wgmma", "mma.sync", "cp.async", "e4m3.e4m3", "s8.s8") if word in kernel.asm["ptx"]],
        "takes": [name for name, kind in kernel.src.signature.items() if kind != "constexpr"],
        "constants": {names[path[0]]: value for path, value in kernel.src.constants.items() if value is not None},
    }


def serve_odd_sizes(runner):
    """Steps of sizes that start-up never saw, run eagerly."""
    limits = {"max_num_seqs": runner.max_seqs, "max_num_batched_tokens": runner.max_tokens}
    scheduler = Scheduler(num_pages=4096, page_size=64, context_ranks=runner.mesh.context.size, **limits)
    for index, lengths in enumerate([[1], [37], [700], [3000], [3, 1, 1100], [20_001], [5] * 37, [1] * 7]):
        for offset, length in enumerate(lengths):
            scheduler.add_request(Request(100 * index + offset, bytes([index, offset, 0, 0]) * length, max_tokens=2))
        with compile_only():
            while plan := scheduler.schedule():
                runner.execute(plan).sample()


def parsed(text):
    with suppress(ValueError):
        return json.loads(text)
    return text


def main(shape, *settings):
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 33_792, "device": "meta"}
    options |= {name: parsed(value) for name, value in (setting.split("=") for setting in settings)}
    triton.runtime.driver.set_active(driver_for(*GPUS[options.pop("gpu", "H200")]))
    kernels = {}

    def record(*, fn, key, **_):
        kernels[fn.name, key] = fn.jit_function.device_caches[0][0][key]

    triton.knobs.runtime.jit_post_compile_hook = record
    declared = options.pop("quantization_config", None)
    checkpoint = Checkpoint(EngineConfig.from_options(model=shape, **options))
    layout = ParallelConfig.of(checkpoint.options)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.world_size)
    # Every kind of layer appears among the first two, and their strides differ only in value.
    checkpoint.config.num_hidden_layers = 2
    checkpoint.config.quantization_config = declared
    runner = Runner(checkpoint, Mesh.connect(layout))
    runner.warm_up()
    at_start = set(kernels)
    serve_odd_sizes(runner)
    for key, kernel in kernels.items():
        print(json.dumps(resources(kernel) | {"at_start": key in at_start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
