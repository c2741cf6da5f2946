import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
HOPPER_SHARED_BYTES = 232_448
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT8 = {"num_bits": 8, "type": "int"}
W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {
        "all": {
            "weights": INT8 | {"strategy": "channel"},
            "input_activations": INT8 | {"strategy": "token", "dynamic": True},
        }
    },
}


@pytest.mark.parametrize("shape", sorted(path.name for path in (ROOT / "benchmarks/shapes").iterdir()))
def test_every_kernel_compiles_for_hopper_at_start_up_without_spills(shape):
    compile_and_check(shape)


@pytest.mark.parametrize(
    "shape, weights, instruction",
    [
        ("qwen3-8b", "quantization=fp8", "e4m3.e4m3"),
        ("deepseek-v3.2-slice", f"quantization_config={json.dumps(BLOCK_FP8)}", "e4m3.e4m3"),
        ("qwen3-30b-a3b", f"quantization_config={json.dumps(W8A8)}", "s8.s8"),
    ],
    ids=["fp8", "fp8-block", "w8a8"],
)
def test_quantized_kernels_compile_too_and_large_steps_use_8_bit_tensor_cores(shape, weights, instruction):
    kernels = compile_and_check(shape, weights, "kv_cache_dtype=fp8")
    products = [kernel for kernel in kernels if kernel["name"] in ("_linear", "_grouped_matmul")]
    large = [kernel for kernel in products if kernel["constants"]["TOKENS"] >= 64 and "x_scales" in kernel["takes"]]
    assert large and all({"wgmma", instruction} <= set(kernel["uses"]) for kernel in large)


@pytest.mark.parametrize("shape, method", [("qwen3-30b-a3b", "ngram"), ("deepseek-v3.2-slice", "mtp")])
def test_sharded_and_drafting_kernels_compile_too(shape, method):
    speculation = json.dumps({"method": method, "num_speculative_tokens": 3})
    layout = "tensor_parallel_size=8", "decode_context_parallel_size=2", "prefill_context_parallel_size=2"
    kernels = compile_and_check(shape, f"speculative_config={speculation}", *layout)
    assert {"_merge_ranks", "_accept_drafts"} <= {kernel["name"] for kernel in kernels}


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "deepseek-v3.2-slice"])
def test_the_kernels_compile_for_amd_and_fit_its_shared_memory(shape):
    kernels = compiled(shape, "gpu=MI300X")
    assert len(kernels) > 20 and not [kernel for kernel in kernels if kernel["shared_bytes"] > 2**16]


def compiled(shape, *settings):
    command = [sys.executable, ROOT / "tests/support/compile_kernels.py", ROOT / "benchmarks/shapes" / shape, *settings]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def compile_and_check(shape, *settings):
    kernels = compiled(shape, *settings)
    assert {"_build_step", "_linear", "_plan_work", "_choose"} <= {kernel["name"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_bytes"] <= HOPPER_SHARED_BYTES, kernel
        assert kernel["waits_for_inputs"] and kernel["at_start"], kernel
    return kernels
