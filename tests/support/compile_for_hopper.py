"""Compiles a model's kernels for sm_90 without a GPU, and prints each one's resources as JSON.

    python tests/support/compile_for_hopper.py benchmarks/shapes/qwen3-8b [option=value ...] [quantization_config=JSON]

It runs the engine's own start-up on tensors without data, so these are the very variants that a GPU gets.
Such tensors also raise if anything in a step reads a device value on the host.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.messages import Request
from headrace.ops.kernels.launch import compile_only
from headrace.runner import Runner, device
from headrace.scheduler import Scheduler

H200 = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    utils=SimpleNamespace(get_device_properties=lambda _: {"multiprocessor_count": 132, "max_shared_mem": 232448}),
)


def resources(kernel):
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
    scheduler = Scheduler(num_pages=4096, page_size=64, max_seqs=runner.max_seqs, max_tokens=runner.max_tokens)
    device.download = lambda tensors, _: None
    for index, lengths in enumerate([[1], [37], [700], [3000], [3, 1, 1100], [20_001], [5] * 37, [1] * 7]):
        for offset, length in enumerate(lengths):
            scheduler.add(Request(100 * index + offset, bytes([index, offset, 0, 0]) * length, max_tokens=2))
        with compile_only():
            while plan := scheduler.plan():
                runner.launch(plan)


def main(shape, *settings):
    triton.runtime.driver.set_active(H200)
    kernels = {}

    def record(*, fn, key, **_):
        kernels[fn.name, key] = fn.jit_function.device_caches[0][0][key]

    triton.knobs.runtime.jit_post_compile_hook = record
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 33_792}
    options |= dict(setting.split("=") for setting in settings)
    declared = json.loads(options.pop("quantization_config", "null"))
    checkpoint = Checkpoint(EngineConfig(model=shape, device="meta", **options))
    # Every kind of layer appears among the first two, and their strides differ only in value.
    checkpoint.config.num_hidden_layers = 2
    checkpoint.config.quantization_config = declared
    runner = Runner(checkpoint)
    runner.compile()
    at_start = set(kernels)
    serve_odd_sizes(runner)
    for key, kernel in kernels.items():
        print(json.dumps(resources(kernel) | {"at_start": key in at_start}))


if __name__ == "__main__":
    main(*sys.argv[1:])
