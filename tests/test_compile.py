"""The kernels as each card's compiler makes them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import exhaustive, published
from support.cards import CARDS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
TENSOR_MEMORY_COLUMNS = 512  # Blackwell's
GLM_5_HEADS = {"qk_nope_head_dim": 192, "v_head_dim": 256, "num_attention_heads": 64, "index_n_heads": 32}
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
# The first two layers, which are all that is built, then hold both kinds.
HYBRID = {"full_attention_interval": 2}
GQA_OPS = ["gqa_attention", "qk_mean_squares", "joint_qk_norm"]
GEMMA_3_HEADS = {
    "architectures": ["Gemma3ForCausalLM"],
    "num_attention_heads": 16,
    "head_dim": 256,
    "sliding_window": 1024,
    "use_sliding_window": True,
    "sliding_window_pattern": 2,
}
MINIMAX_M2_HEADS = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "rotary_dim": 64,
}
QWEN3_5_HEADS = HYBRID | {"num_attention_heads": 24, "num_key_value_heads": 4}
GQA_VARIANTS = {
    "gpt-oss": ("gpt-oss-slice", {}),
    "qwen3.5": ("qwen3-next-slice", QWEN3_5_HEADS),
    "gemma3": ("qwen3-8b", GEMMA_3_HEADS),
    "minimax-m2": ("qwen3-30b-a3b", MINIMAX_M2_HEADS),
}
DELTA_NET_KERNELS = {"_delta_decode", "_convolve_chunks", "_solve_chunks", "_scan_chunks", "_gated_norm_chunks"}


@pytest.mark.parametrize(
    "shape", ["qwen3-8b", "qwen3-30b-a3b", "deepseek-v2-lite", "deepseek-v3.2-slice", exhaustive("qwen3-0.6b")]
)
def test_every_kernel_compiles_for_hopper_at_start_up_without_spills(shape):
    compile_and_check(shape)


@pytest.mark.parametrize(
    "shape, weights, instruction",
    [
        exhaustive("qwen3-8b", {"quantization": "fp8"}, "e4m3.e4m3"),
        ("deepseek-v3.2-slice", {"config": {"quantization_config": BLOCK_FP8}}, "e4m3.e4m3"),
        ("qwen3-30b-a3b", {"config": {"quantization_config": W8A8}}, "s8.s8"),
    ],
    ids=["fp8", "fp8-block", "w8a8"],
)
def test_quantized_kernels_compile_too_and_large_steps_use_8_bit_tensor_cores(shape, weights, instruction):
    kernels = compile_and_check(shape, **weights, kv_cache_dtype="fp8")
    products = [kernel for kernel in kernels if kernel["name"] in ("_linear", "_grouped_matmul")]
    large = [kernel for kernel in products if kernel["constants"]["TOKENS"] >= 64 and "x_scales" in kernel["takes"]]
    assert large and all({"wgmma", instruction} <= set(kernel["uses"]) for kernel in large)


@pytest.mark.parametrize("shape, method", [exhaustive("qwen3-30b-a3b", "ngram"), ("deepseek-v3.2-slice", "mtp")])
def test_sharded_and_drafting_kernels_compile_too(shape, method):
    kernels = compile_and_check(
        shape,
        speculative_config={"method": method, "num_speculative_tokens": 3},
        tensor_parallel_size=8,
        decode_context_parallel_size=2,
        prefill_context_parallel_size=2,
    )
    assert {"_merge_ranks", "_accept_drafts"} <= {kernel["name"] for kernel in kernels}


@pytest.mark.parametrize(
    "gpu, shape, config",
    [
        *((gpu, "deepseek-v3.2-slice", GLM_5_HEADS) for gpu in ("A100", "L4", "B200", "MI300X")),
        *((gpu, "qwen3-30b-a3b", {}) for gpu in ("A100", "L4", "B200")),
        exhaustive("MI300X", "qwen3-30b-a3b", {}),
    ],
)
def test_the_kernels_compile_for_other_cards_and_fit_them(gpu, shape, config):
    compile_to_fit(shape, gpu, config=config)


@pytest.mark.parametrize("gpu", ["L4", exhaustive("B200")])
def test_fp8_kernels_fit_the_other_cards_that_have_fp8(gpu):
    compile_to_fit("qwen3-30b-a3b", gpu, quantization="fp8", kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    "shape, options",
    [("qwen3-30b-a3b", {}), exhaustive("deepseek-v3.2-slice", {"config": {"quantization_config": BLOCK_FP8}})],
)
def test_no_candidate_for_tuning_has_a_hazard(shape, options):
    """Tuning compares its winners with the references, but a hazard may spoil only one run in many."""
    candidates = [kernel for kernel in compiled(shape, "H100", candidates=True, **options) if not kernel["at_start"]]
    assert len(candidates) > 10
    assert not [kernel for kernel in candidates if kernel["hazards"]]


@pytest.mark.parametrize("gpu", ["H100", *map(exhaustive, ["A100", "L4", "B200", "MI300X"])])
def test_gated_delta_net_compiles_for_every_card_and_prefills_on_tensor_cores(gpu):
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    kernels = compiled("qwen3-next-slice", gpu, config=HYBRID, ops=["gated_delta_net"], speculative_config=drafts)
    assert {kernel["name"] for kernel in kernels} >= DELTA_NET_KERNELS
    assert_fit(kernels, gpu)
    if gpu == "H100":
        assert_no_spills(kernels)
        assert {kernel["name"] for kernel in kernels if "wgmma" in kernel["uses"]} == {"_solve_chunks", "_scan_chunks"}


@pytest.mark.parametrize("value_heads, ranks", [exhaustive(16, 1), exhaustive(48, 1), exhaustive(64, 8)])
def test_gated_delta_net_compiles_at_the_other_sizes_of_qwen3_5_with_every_candidate(value_heads, ranks):
    config = HYBRID | {"linear_num_value_heads": value_heads}
    options = {"ops": ["gated_delta_net"], "candidates": True, "tensor_parallel_size": ranks}
    kernels = compiled("qwen3-next-slice", "H100", config=config, **options)
    assert not [kernel for kernel in kernels if kernel["hazards"]]
    assert_no_spills([kernel for kernel in kernels if kernel["at_start"]])


@pytest.mark.parametrize("shape, config", [exhaustive("qwen3-next-slice", HYBRID), exhaustive("gpt-oss-slice", {})])
def test_the_models_with_state_or_windows_compile_whole(shape, config):
    compile_and_check(shape, config=config)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model, ranks", [("GEMMA_3_4B", 1), ("GLM_4_7", 8), ("GLM_4_7_FLASH", 1), ("MINIMAX_M2", 4)])
def test_other_published_shapes_compile_for_hopper(tmp_path, model, ranks):
    (tmp_path / "config.json").write_text(json.dumps(getattr(published, model)))
    every_kind_of_layer = {"sliding_window_pattern": 2, "first_k_dense_replace": 1}
    compile_and_check(tmp_path, tensor_parallel_size=ranks, config=every_kind_of_layer)


@pytest.mark.parametrize(
    "family, gpu, cache",
    [
        ("gpt-oss", "H100", "auto"),
        exhaustive("qwen3.5", "H100", "auto"),
        *(exhaustive(family, "H100", "fp8") for family in GQA_VARIANTS),
        *(exhaustive("gemma3", gpu, "auto") for gpu in ("A100", "L4", "B200", "MI300X")),
    ],
)
def test_attention_compiles_with_windows_sinks_gates_and_wide_heads(family, gpu, cache):
    shape, overrides = GQA_VARIANTS[family]
    kernels = compiled(shape, gpu, hf_overrides=overrides, ops=GQA_OPS, kv_cache_dtype=cache)
    attention = [kernel for kernel in kernels if kernel["name"] == "_gqa_attention"]
    assert len(attention) == (4 if family in ("gpt-oss", "gemma3") else 2)  # decode and prefill, of each kind of layer
    assert_fit(kernels, gpu)
    if gpu == "H100":
        assert_no_spills(kernels)
        assert all("wgmma" in kernel["uses"] for kernel in attention if not kernel["constants"]["DECODE"])


def compiled(shape, gpu, **options):
    settings = [f"{name}={json.dumps(value)}" for name, value in options.items()]
    command = [sys.executable, "-m", "support.compile_kernels", ROOT / "benchmarks/shapes" / shape, f"gpu={gpu}"]
    printed = subprocess.check_output([*command, *settings], text=True, cwd=ROOT / "tests")
    kernels = [json.loads(line) for line in printed.splitlines()]
    assert len(kernels) > (0 if "ops" in options else 20)
    return kernels


def compile_to_fit(shape, gpu, **options):
    kernels = compiled(shape, gpu, **options)
    assert {"_build_step", "_linear", "_plan_work", "_choose"} <= {kernel["name"] for kernel in kernels}
    assert_fit(kernels, gpu)
    return kernels


def assert_fit(kernels, gpu):
    for kernel in kernels:
        assert kernel["shared_bytes"] <= CARDS[gpu].shared_bytes, kernel
        assert kernel.get("tensor_memory_columns", 0) <= TENSOR_MEMORY_COLUMNS, kernel
        assert not kernel.get("hazards"), kernel
        assert kernel["at_start"], kernel


def assert_no_spills(kernels):
    """The tiles are chosen for Hopper, so there no kernel may spill."""
    assert not [kernel for kernel in kernels if kernel["spilled_bytes"]]


def compile_and_check(shape, **options):
    kernels = compile_to_fit(shape, "H100", **options)
    assert_no_spills(kernels)
    return kernels
