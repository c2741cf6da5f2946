"""Compiles single products of widened weights without a GPU, and prints each kernel's resources as JSON. From `tests/`:

    python -m support.compile_widening H100 linear:int4:32:1 experts:fp4:32:2048

A case is an op, a code, a group and a number of tokens. The sizes are those of Qwen3-8B's and Qwen3-30B-A3B's MLPs.
In place of the op, a case may name a family in `MIXTURES`, whose routing and experts it then compiles.
The op `geglu` is `linear` with Gemma's activation. These cases also take the code `bf16`, and print every kernel.
"""

import json
import sys
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton

from headrace import ops
from headrace.backends.triton.backend import KERNELS
from headrace.backends.triton.launch import compile_only
from support.cards import CARDS
from support.compile_kernels import resources
from support.sass import Code, cuobjdump

# The type of the values, that of the scales, and whether there are zeros.
CODES = {
    "int4": (torch.uint8, torch.bfloat16, False),
    "awq": (torch.uint8, torch.float16, True),
    "fp4": (torch.uint8, torch.bfloat16, False),
    "int8": (torch.int8, torch.bfloat16, False),
    "fp8": (ops.FP8, torch.float32, False),
}


class Mixture(NamedTuple):
    hidden: int
    width: int
    experts: int
    gating: ops.Gating
    activation: ops.Activation = ops.SWIGLU
    has_biases: bool = False


ACTIVATIONS = {"linear": ops.SWIGLU, "geglu": ops.GEGLU}
_CLAMPED = ops.Activation(slope=1.702, limit=7.0, up_offset=1.0)
_GPT_OSS = Mixture(2880, 2880, 32, ops.Gating(4, renormalize=True), _CLAMPED, has_biases=True)
MIXTURES = {
    "gpt-oss": _GPT_OSS,
    "gpt-oss-120b-tp8": _GPT_OSS._replace(width=352, experts=128),
    "qwen3-next": Mixture(2048, 512, 512, ops.Gating(10, renormalize=True, shared=1, gates_shared=True)),
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def run_mixture(mixture, weight, tokens):
    hidden, width, experts, gating, activation, has_biases = mixture
    stacked = experts + gating.shared
    weights = ops.ExpertWeights(weight(stacked, 2 * width, hidden), weight(stacked, hidden, width))
    if has_biases:
        weights = weights._replace(gate_up_bias=empty(stacked, 2 * width), down_bias=empty(stacked, hidden))
        gating = gating._replace(logit_bias=empty(experts))
    x = empty(tokens, hidden)
    norm = ops.Norm(empty(hidden), 1e-6) if tokens == 1 else None
    step = SimpleNamespace(slots=empty(tokens, dtype=torch.int32))
    routes = KERNELS["route"](x, norm, empty(experts + gating.gates_shared, hidden), gating, step)
    KERNELS["run_experts"](x, norm, weights._replace(activation=activation), routes, 1.0, x)


def run_case(op, code, group, tokens):
    def weight(*shape):
        if code == "bf16":
            return empty(*shape)
        dtype, scale_dtype, has_zeros = CODES[code]
        *rows, columns = shape
        return ops.Quantized(
            values=empty(*rows, columns // 2 if dtype == torch.uint8 else columns, dtype=dtype),
            scales=empty(*rows, columns // group, dtype=scale_dtype),
            group=group,
            zeros=empty(*rows, columns // group, dtype=torch.int8) if has_zeros else None,
            is_fp4=code == "fp4",
        )

    if op in MIXTURES:
        return run_mixture(MIXTURES[op], weight, tokens)
    hidden = 2048 if op == "experts" else 4096
    x = empty(tokens, hidden)
    norm = ops.Norm(empty(hidden), 1e-6)
    if op in ACTIVATIONS:
        KERNELS["linear"](x, weight(24_576, hidden), norm=norm, gated=True, activation=ACTIVATIONS[op])
    else:
        weights = ops.ExpertWeights(weight(128, 1536, hidden), weight(128, hidden, 768))
        routes = ops.Routes(empty(tokens, 8, dtype=torch.int32), empty(tokens, 8, dtype=torch.float32))
        KERNELS["run_experts"](x, norm, weights, routes, 1.0, x)


def instruction_counts(kernel, constants):
    """Of a kernel for one token: what a thread runs, with its loop over K counted each time round."""
    code = Code(cuobjdump(kernel.asm["cubin"], "-sass"))
    loop = max(code.loops(), key=len, default=range(0))
    turns = -(-constants["K"] // constants["BLOCK_K"])
    in_loop = Counter(code.instructions[index].opcode for index in loop)
    once = sum(each.opcode != "NOP" for each in code.instructions)
    threads = 32 * kernel.metadata.num_warps
    weights = constants["ROWS"] * constants.get("ROUTE_BLOCK", 1) * constants["K"] / threads
    return {"instructions_per_weight": (once + (turns - 1) * len(loop)) / weights, "in_loop": in_loop}


def main(gpu, *cases):
    triton.runtime.driver.set_active(CARDS[gpu].driver())
    kernels = []

    def record(*, fn, key, **_):
        kernels.append(fn.jit_function.device_caches[0][0][key])

    triton.knobs.runtime.jit_post_compile_hook = record
    for case in cases:
        op, code, group, tokens = case.split(":")
        kernels.clear()
        with compile_only():
            run_case(op, code, int(group), int(tokens))
        for kernel in kernels:
            if op not in ("linear", "experts"):
                print(json.dumps(resources(kernel) | {"case": case}, default=str))
            elif "CODE" in kernel.src.fn.arg_names:
                found = resources(kernel) | {"case": case}
                if tokens == "1" and "cubin" in kernel.asm:
                    found |= instruction_counts(kernel, found["constants"])
                print(json.dumps(found, default=str))


if __name__ == "__main__":
    main(*sys.argv[1:])
