"""Qwen3-Next and Qwen3.5, beyond what every family is tested for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import exhaustive, mtp, quantized_models, tiny_models
from support.layouts import name_of, start
from support.reference import CRAMPED, assert_matches, greedy, load, random_prompts, reference_logprobs

from headrace import ops
from headrace.errors import UserError

pytestmark = pytest.mark.slow

# Every matrix has whole groups of 32 columns, on two ranks too.
IN_GROUPS = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "linear_value_head_dim": 32}
IN_GROUPS |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}


def assert_answers_as(model, llm):
    assert_matches(model, llm.generate(random_prompts(40, 3), greedy(4, logprobs=3, prompt_logprobs=1)))


def test_the_small_models_remember_for_long_enough_that_a_wrong_state_would_show(tmp_path):
    model = tiny_models.save("qwen3.5", tmp_path)
    model.model.layers[1].self_attn.o_proj.weight.data.zero_()  # Only the states now carry the past.
    tokens = random_prompts(50)[0]["prompt_token_ids"]
    whole, without_the_start = (reference_logprobs(model, each)[-1] for each in (tokens, tokens[10:]))
    assert (whole - without_the_start).abs().max() > 0.05


def test_the_published_form_with_a_vision_model_fused_experts_and_a_prediction_layer(tiny, tmp_path):
    _, model = tiny("qwen3.5-moe")
    text = model.config.to_dict() | {"architectures": None}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 1]}
    config = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": text, "vision_config": {"depth": 1}}))
    tensors = {name.replace("model.", "model.language_model."): each for name, each in model.state_dict().items()}
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    tensors |= {"model.visual.pos_embed.weight": torch.zeros(2, 2), "mtp.fc.weight": torch.zeros(2, 2)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_answers_as(model, load(tmp_path, **CRAMPED))


@pytest.mark.parametrize(
    "family, name, layout",
    [
        ("qwen3-next", "fp8-block", {}),
        ("qwen3.5", "W4A16", {}),
        ("qwen3.5-moe", "fp8-block", {"tp": 2}),
        exhaustive("qwen3.5", "gptq-ordered", {"tp": 2}),
        exhaustive("qwen3-next", "awq", {"tp": 2, "ep": True}),
    ],
    ids=name_of,
)
def test_a_quantized_checkpoint_equals_its_dequantized_reference(tmp_path, family, name, layout):
    plain = tmp_path / "plain"
    tiny_models.save(family, plain, **IN_GROUPS)
    tensors = quantized_models.quantize(plain, tmp_path / "model", name, block=32)
    with start(tmp_path / "model", layout) as llm:
        assert_answers_as(quantized_models.reference_model(plain, tmp_path / "wide", tensors), llm)


@pytest.mark.parametrize("family", ["qwen3-next", "qwen3.5"])
def test_quantizing_at_load_leaves_the_gates_alone(tmp_path, family):
    tiny_models.save(family, tmp_path, **IN_GROUPS)
    layer = load(tmp_path, quantization="int4", kernels="torch", **CRAMPED).engine.ranks.runner.model.sublayers[0]
    assert isinstance(layer.qkvz.weight, ops.Quantized) and isinstance(layer.out.weight, ops.Quantized)
    assert isinstance(layer.ba.weight, torch.Tensor)


@pytest.mark.parametrize(
    "family, layout", [exhaustive("qwen3-next", {"tp": 2, "ep": True}), exhaustive("qwen3.5", {"tp": 2})], ids=name_of
)
def test_tensor_ranks_split_the_key_heads(tmp_path, family, layout):
    model = tiny_models.save(family, tmp_path, linear_num_key_heads=4, linear_num_value_heads=8)
    with start(tmp_path, layout) as llm:
        assert_answers_as(model, llm)


def test_an_update_of_some_tensors_and_then_the_rest(tiny):
    folder, model = tiny("qwen3.5")
    tensors = load_file(folder / "model.safetensors")
    names = sorted(tensors)
    with load(folder, **CRAMPED) as llm:
        llm.update_weights({name: tensor / 2 for name, tensor in tensors.items()})
        for half in (names[::2], names[1::2]):
            llm.update_weights({name: tensors[name] for name in half})
        assert_answers_as(model, llm)


def test_a_16_bit_model_drafts_under_vllms_name_for_the_method(tmp_path):
    model, _ = mtp.save("qwen3.5", tmp_path)
    speculation = {"method": "qwen3_next_mtp", "num_speculative_tokens": 2}
    with load(tmp_path, dtype="bfloat16", speculative_config=speculation, **CRAMPED) as llm:
        assert_matches(model, llm.generate(random_prompts(20), greedy(6, logprobs=0)), tolerance=0.4)
        assert llm.engine.stats.drafts > 0


@pytest.mark.parametrize(
    "overrides, options, cause",
    [
        ({"linear_num_value_heads": 5}, {}, r"linear_num_key_heads \(2\) does not divide linear_num_value_heads \(5\)"),
        ({"linear_conv_kernel_dim": 1}, {}, "linear_conv_kernel_dim"),
        ({"output_gate_type": "sigmoid"}, {}, "output_gate_type 'sigmoid' is not supported"),
        ({"hidden_act": "gelu_new"}, {}, "hidden_act 'gelu_new' is not supported"),
        ({"layer_scale": True}, {}, "layer_scale is not supported"),
        ({"layer_types": ["linear_attention", "mamba", "full_attention"]}, {}, "layer_types .* not mamba"),
        ({"linear_num_key_heads": 3}, {"tensor_parallel_size": 2}, "3 linear attention key heads do not divide by 2"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tiny, overrides, options, cause):
    with pytest.raises(UserError, match=cause):
        load(tiny("qwen3.5")[0], hf_overrides=overrides, **options)
