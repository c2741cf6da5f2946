"""Headrace's reading of config.json, against that of transformers."""

import copy

import pytest
import torch
import transformers
from msgspec.structs import replace
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.backends import Place, platform_of
from headrace.errors import UserError
from headrace.layers.rope import rope_table
from headrace.model_config import ARCHITECTURES, ModelConfig, read_model_config, with_overrides

SIZES = {
    "vocab_size": 99,
    "hidden_size": 256,
    "intermediate_size": 80,
    "num_hidden_layers": 9,
    "num_attention_heads": 4,
}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}


def both(architecture, **settings):
    _, ours = read_model_config(SIZES | settings | {"architectures": [architecture]}, "a model")
    family = architecture.removesuffix("ForCausalLM")
    config_class = getattr(transformers, f"{family}TextConfig", None) or getattr(transformers, f"{family}Config")
    return ours, config_class(**copy.deepcopy(SIZES | settings))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_key_that_is_left_out_has_its_familys_default(architecture):
    ours, theirs = both(architecture)
    derived = {"layer_types", "mlp_layer_types", "indexer_types"}  # Ours are methods.
    if ours.kv_lora_rank:
        derived.add("num_key_value_heads")  # Latent attention has no use for it.
    for name in set(ModelConfig.__struct_fields__) - derived:
        if getattr(theirs, name, None) is not None:
            assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.window == getattr(theirs, "sliding_window", None)
    assert ours.num_experts == getattr(theirs, "num_local_experts", getattr(theirs, "num_experts", 0))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"index_topk_freq": 4, "index_skip_topk_offset": 3, "first_k_dense_replace": 1},
        {"index_topk_pattern": "FFSSFSSSF"},
        {"indexer_types": ["full", "shared", "shared"] * 3, "mlp_layer_types": ["sparse", "dense", "sparse"] * 3},
    ],
)
def test_which_layers_have_an_indexer_and_experts(settings):
    ours, theirs = both("GlmMoeDsaForCausalLM", **settings)
    assert [ours.has_indexer(layer) for layer in range(9)] == [kind == "full" for kind in theirs.indexer_types]
    assert [ours.has_experts(layer) for layer in range(9)] == [kind == "sparse" for kind in theirs.mlp_layer_types]


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4},
        {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2.0, "high_freq_factor": 5.0},
        YARN,
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.707, "beta_fast": 1, "beta_slow": 1},
        YARN | {"truncate": False, "attention_factor": 1.2},
        YARN | {"factor": None},
    ],
)
def test_rope_scaling(scaling):
    ours, theirs = both("LlamaForCausalLM", rope_scaling=scaling, rope_theta=50_000, max_position_embeddings=16_384)
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[ours.rope.rope_type](theirs)
    angles = torch.arange(16_384)[:, None] * frequencies
    expected = torch.cat([angles.cos(), angles.sin()], 1) * magnitude
    torch.testing.assert_close(rope_table(ours, 16_384, torch.device("cpu")), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"vocab_size": None}, "vocab_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope_parameters"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 10}}}, "rope_parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"indexer_types": ["full"]}, "indexer_types has 1 entries for 9 layers"),
        ({"layer_types": ["sliding_attention"]}, "layer_types has 1 entries for 9 layers"),
        ({"text_config": "small"}, "text_config"),
        ({"index_topk_pattern": "FXXXXXXXX"}, "'X'"),
    ],
)
def test_a_bad_value_is_refused_by_name(settings, cause):
    with pytest.raises(UserError, match=cause):
        read_model_config(SIZES | settings | {"architectures": ["GlmMoeDsaForCausalLM"]}, "a model")


@pytest.mark.parametrize(
    "architecture, key, served, other",
    [
        ("LlamaForCausalLM", "is_causal", True, False),
        ("LlamaForCausalLM", "logit_scale", 1.0, 0.25),
        ("MistralForCausalLM", "llama_4_scaling", None, {"beta": 0.1}),
        ("DeepseekV2ForCausalLM", "scoring_func", "softmax", "sigmoid"),
        ("DeepseekV3ForCausalLM", "scoring_func", "sigmoid", "softmax"),
        ("Glm4MoeLiteForCausalLM", "scoring_func", "sigmoid", "softmax"),
        ("MiniMaxM2ForCausalLM", "scoring_func", "sigmoid", "softmax"),
        ("MiniMaxM2ForCausalLM", "use_routing_bias", True, False),
        ("Qwen3NextForCausalLM", "qkv_bias", False, True),
        ("Qwen3_5ForCausalLM", "linear_allow_neg_eigval", False, True),
    ],
)
def test_a_key_that_changes_the_arithmetic_in_vllm_is_not_ignored(architecture, key, served, other):
    raw = SIZES | {"architectures": [architecture]}
    assert read_model_config(raw | {key: served}, "a model") == read_model_config(raw, "a model")
    with pytest.raises(UserError, match=f"{key} is not supported"):
        read_model_config(raw | {key: other}, "a model")


@pytest.mark.parametrize(
    "architecture, settings, width",
    [
        ("Glm4MoeForCausalLM", {"head_dim": 128}, 64),
        ("Glm4MoeForCausalLM", {"rope_parameters": {"partial_rotary_factor": 0.25}}, 16),
        ("MiniMaxM2ForCausalLM", {}, 128),
        ("MiniMaxM2ForCausalLM", {"rotary_dim": 48}, 48),
    ],
)
def test_the_table_is_as_wide_as_the_rotated_part_of_a_head(architecture, settings, width):
    ours, theirs = both(architecture, **settings)
    assert theirs.rope_parameters.get("partial_rotary_factor", 1) * ours.head_dim == width
    assert rope_table(ours, 3, torch.device("cpu")).shape == (3, width)


@pytest.mark.parametrize("rotary_dim", [7, 130])
def test_a_rotated_part_that_a_head_cannot_have_is_refused(rotary_dim):
    with pytest.raises(UserError, match=f"rotary_dim gives RoPE {rotary_dim} of a head's 128"):
        read_model_config(SIZES | {"model_type": "minimax_m2", "rotary_dim": rotary_dim}, "a model")


OLD_GEMMA = {"rope_theta": 5e5, "rope_local_base_freq": 500, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}


@pytest.mark.parametrize(
    "architecture, settings",
    [
        ("Gemma3ForCausalLM", OLD_GEMMA | {"sliding_window_pattern": 4}),
        ("MistralForCausalLM", {}),
        ("Qwen2ForCausalLM", {"sliding_window": 100}),
        ("Qwen3ForCausalLM", {"sliding_window": 100, "use_sliding_window": True, "max_window_layers": 4}),
        ("MiniMaxM2ForCausalLM", {"rotary_dim": 64}),
        ("Glm4MoeLiteForCausalLM", {"num_key_value_heads": 4}),
        ("GlmMoeDsaForCausalLM", {"num_key_value_heads": 4, "index_topk_freq": 4}),
    ],
)
def test_a_config_that_transformers_saves_again_describes_the_same_model(architecture, settings):
    ours, theirs = both(architecture, **settings)
    _, saved = read_model_config(theirs.to_dict(), "a model")
    assert ours.differences(saved) == []
    alternating = ["sliding_attention", "full_attention"] * 5
    other = replace(ours, layer_types=alternating, sliding_window=9, use_sliding_window=True)
    assert ours.differences(other) == ["sliding_window", "layer_types"]


def test_a_window_counts_only_where_a_sequence_can_pass_it():
    config, _ = both("Gemma3ForCausalLM", sliding_window=100, sliding_window_pattern=3)
    assert [config.layer_window(layer, 101) for layer in range(4)] == [100, 100, 0, 100]
    assert [config.layer_window(layer, 100) for layer in range(4)] == [0, 0, 0, 0]


@pytest.mark.parametrize("overrides", [{"num_hidden_layers": 3}, {"text_config": {"num_hidden_layers": 3}}])
def test_a_nested_text_model_takes_the_outer_settings_and_overrides(overrides):
    outer = {"eos_token_id": [1, 106], "tie_word_embeddings": False, "quantization_config": {"quant_method": "fp8"}}
    nested = SIZES | OLD_GEMMA | {"dtype": "float16", "eos_token_id": 1}
    raw = outer | {"model_type": "gemma3", "torch_dtype": "float32", "hidden_size": 1, "text_config": nested}
    architecture, config = read_model_config(with_overrides(raw, overrides), "a model")
    assert architecture == "Gemma3ForCausalLM"
    assert {name: getattr(config, name) for name in outer} == outer
    assert (config.num_hidden_layers, config.hidden_size, config.dtype) == (3, 256, "float32")
    assert config.context_length == 131_072  # Gemma's files state the stretched length.


def test_a_new_scaling_keeps_each_layer_types_base():
    _, theirs = both("Gemma3ForCausalLM", **OLD_GEMMA)
    raw = with_overrides(theirs.to_dict(), {"rope_scaling": {"rope_type": "linear", "factor": 2}})
    _, config = read_model_config(raw, "a model")
    assert (config.rope.rope_theta, config.rope.factor) == (5e5, 2)
    assert (config.local_rope.rope_theta, config.local_rope.factor) == (500, 1)


@pytest.mark.parametrize("architecture", ["GptOssForCausalLM", "MiniMaxM2ForCausalLM"])
def test_a_family_that_is_published_without_a_dtype_runs_in_bfloat16_on_a_cpu(architecture):
    cpu = platform_of(Place(torch.device("cpu")))
    assert cpu.pick_dtype("auto", both(architecture)[0].dtype) is torch.bfloat16
    assert cpu.pick_dtype("auto", both(architecture, torch_dtype="float32")[0].dtype) is torch.float32


def test_gemma_saved_in_float16_runs_in_bfloat16():
    assert both("Gemma3ForCausalLM", dtype="float16")[0].dtype == "bfloat16"


@pytest.mark.parametrize("architecture", ["KimiK3ForConditionalGeneration", "Gemma4ForConditionalGeneration"])
def test_a_later_generation_is_not_taken_for_one_that_is_served(architecture):
    nested = SIZES | {"architectures": ["DeepseekV3ForCausalLM"]}
    with pytest.raises(UserError, match=f"{architecture} is not supported"):
        read_model_config(with_overrides({"architectures": [architecture], "text_config": nested}, {}), "a model")
