"""The products that widen their weights, as each card's compiler makes them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import exhaustive
from support.cards import CARDS

pytestmark = pytest.mark.slow

# An H200's 132 SMs each issue 128 threads' instructions a cycle at 1.98 GHz, and its memory gives 4.8 TB/s.
H200_INSTRUCTIONS_PER_BYTE = 132 * 128 * 1.98e9 / 4.8e12


def compile_to_fit(gpu, *cases):
    command = [sys.executable, "-m", "support.compile_widening", gpu, *cases]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parent)
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(cases)
    for kernel in kernels:
        assert kernel["shared_bytes"] <= CARDS[gpu].shared_bytes, kernel
        assert not kernel.get("hazards"), kernel
    return kernels


def test_on_hopper_nothing_spills_and_one_token_takes_few_instructions():
    # A weight's instructions may take this share of the time in which the memory gives a bf16 weight.
    budgets = {"linear:int4:32:1": 0.32, "linear:awq:128:1": 0.33, "linear:fp4:32:1": 0.41}
    others = ["linear:int4:32:16", "linear:awq:128:2048", "experts:int4:32:1"]
    for kernel in compile_to_fit("H100", *budgets, *others):
        assert not kernel["spilled_bytes"], kernel
        if kernel["case"] in budgets:
            assert kernel["instructions_per_weight"] <= budgets[kernel["case"]] * 2 * H200_INSTRUCTIONS_PER_BYTE
            assert kernel["in_loop"]["LDG.E.EF.128"] == kernel["constants"]["ROWS"]
            assert not [opcode for opcode in kernel["in_loop"] if "FTZ" in opcode]  # It would flush the codes to 0.
        elif kernel["constants"].get("TOKENS", 1) > 1:
            assert "cp.async" in kernel["uses"]
            assert ("wgmma" in kernel["uses"]) == (kernel["constants"]["TOKENS"] >= 64)


@pytest.mark.parametrize(
    "case, tokens",
    [
        ("gpt-oss:fp4:32", [1, 2048]),
        exhaustive("gpt-oss:fp4:32", [16, 256]),
        exhaustive("gpt-oss:bf16:0", [1, 16, 256, 2048]),
        exhaustive("gpt-oss-120b-tp8:fp4:32", [1, 16, 1024, 8192]),
        exhaustive("qwen3-next:bf16:0", [1, 64, 1024, 8192]),
        exhaustive("qwen3-next:fp8:128", [1, 16, 64, 8192]),
        exhaustive("qwen3-next:int4:128", [1, 64, 8192]),
        exhaustive("geglu:bf16:0", [1, 16, 2048]),
        exhaustive("geglu:fp8:128", [2048]),
    ],
    ids=str,
)
def test_on_hopper_no_kernel_of_these_mlps_spills(case, tokens):
    for kernel in compile_to_fit("H100", *(f"{case}:{count}" for count in tokens)):
        assert not kernel["spilled_bytes"], kernel


@pytest.mark.parametrize(
    "gpu, case",
    [
        ("A100", "linear:fp8:128:2048"),
        ("L4", "linear:int8:32:32"),
        ("B200", "linear:awq:128:2048"),
        ("MI300X", "linear:fp4:32:16"),
        exhaustive("MI300X", "gpt-oss:fp4:32:16"),
        exhaustive("L4", "gpt-oss:fp4:32:2048"),
    ],
)
def test_they_compile_for_other_cards_and_fit_them(gpu, case):
    compile_to_fit(gpu, case)
