"""Compiles a model's kernels without a GPU, and prints each one's resources and hazards as JSON. From `tests/`:

    python -m support.compile_kernels ../benchmarks/shapes/qwen3-8b [option=JSON ...] [config=JSON] [gpu=L4]

With `candidates=true`, it also compiles the other options in the tile tables. With `ops=[NAME, ...]`, it compiles
only the kernels of those ops.
It runs the engine's own start-up on tensors without data, so these are the very variants that a GPU gets.
Such tensors also raise if anything in a step reads a device value on the host.
"""

import json
import re
import sys
from contextlib import suppress
from itertools import zip_longest

import torch.distributed as dist
import triton
from torch.testing._internal.distributed.fake_pg import FakeStore

from headrace.backends.triton.launch import compile_only, hardware, skipping_launches
from headrace.backends.triton.tiles.tunable import watching_entries
from headrace.messages import Request
from headrace.parallel import Mesh
from headrace.parallel_config import ParallelConfig
from headrace.runner import Runner
from headrace.scheduler import Scheduler
from support import hazards
from support.cards import CARDS, checkpoint_without_data
from support.sass import Code, cuobjdump

NOTABLE_INSTRUCTIONS = ("wgmma", "mma.sync", "cp.async", "prefetch", "e4m3.e4m3", "s8.s8")


def resources(kernel):
    if "cubin" not in kernel.asm:
        return {"name": kernel.name, "shared_bytes": kernel.metadata.shared}
    usage = re.search(r"REG:(\d+) STACK:(\d+)", cuobjdump(kernel.asm["cubin"], "-res-usage"))
    names = kernel.src.fn.arg_names
    return {
        "name": kernel.name,
        "registers": int(usage[1]),
        "spilled_bytes": int(usage[2]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_memory_columns": kernel.metadata.tmem_size or 0,
        "warps": kernel.metadata.num_warps,
        "hazards": hazards_of(kernel),
        "uses": [word for word in NOTABLE_INSTRUCTIONS if word in kernel.asm["ptx"]],
        "takes": [name for name, kind in kernel.src.signature.items() if kind != "constexpr"],
        "constants": {names[path[0]]: value for path, value in kernel.src.constants.items() if value is not None},
    }


def hazards_of(kernel):
    ptx = kernel.asm["ptx"]
    found = []
    if hardware().has_pdl:
        found += hazards.around_the_wait(ptx)
    if "wgmma.mma_async" in ptx:
        code = Code(cuobjdump(kernel.asm["cubin"], "-sass"))
        found += hazards.of_wgmma(ptx, code, kernel.metadata.num_warps)
    return found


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


def compile_candidates(runner, entries):
    """What `headrace tune` may choose. Entries are independent, so each round takes the next option of them all."""
    others = {entry.name: [key for key in entry.options if key != repr(entry.default)] for entry in entries}
    for keys in zip_longest(*others.values(), fillvalue=""):
        runner.backend.tile_choices = dict(zip(others, keys))
        runner.warm_up()


def skip_other_ops(runner, ops):
    card = hardware()
    backend = runner.backend
    others = {op: skipping_launches(card)(kernel) for op, kernel in backend.kernels.items() if op not in ops}
    backend.kernels = {**backend.kernels, **others}


def parsed(text):
    with suppress(ValueError):
        return json.loads(text)
    return text


def main(shape, *settings):
    options = {name: parsed(value) for name, value in (setting.split("=") for setting in settings)}
    triton.runtime.driver.set_active(CARDS[options.pop("gpu", "H100")].driver())
    with_candidates = options.pop("candidates", False)
    only_ops = options.pop("ops", None)
    kernels = {}

    def record(*, fn, key, **_):
        kernels[fn.name, key] = fn.jit_function.device_caches[0][0][key]

    triton.knobs.runtime.jit_post_compile_hook = record
    checkpoint = checkpoint_without_data(shape, **options)
    layout = ParallelConfig.of(checkpoint.options)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.world_size)
    runner = Runner(checkpoint, Mesh.connect(layout))
    if only_ops:
        skip_other_ops(runner, only_ops)
    with watching_entries() as entries:
        runner.warm_up()
    at_start = set(kernels)
    if with_candidates:
        compile_candidates(runner, entries)
    else:
        serve_odd_sizes(runner)
    for key, kernel in kernels.items():
        print(json.dumps(resources(kernel) | {"at_start": key in at_start}, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
