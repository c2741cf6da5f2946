"""Headrace's reading of config.json, against that of transformers."""

import copy

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from headrace.errors import UserError
from headrace.layers.rope import rope_table
from headrace.model_config import ARCHITECTURES, ModelConfig, read_model_config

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
    config_class = getattr(transformers, architecture.replace("ForCausalLM", "Config"))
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
        ({"index_topk_pattern": "FXXXXXXXX"}, "'X'"),
    ],
)
def test_a_bad_value_is_refused_by_name(settings, cause):
    with pytest.raises(UserError, match=cause):
        read_model_config(SIZES | settings | {"architectures": ["GlmMoeDsaForCausalLM"]}, "a model")
