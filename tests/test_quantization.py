"""Quantized checkpoints against transformers' logprobs on their dequantized weights, and the FP8 cache."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import exhaustive, quantized_models, tiny_models
from support.reference import CRAMPED, assert_idle, assert_matches, greedy, load, random_prompts, reference_logprobs

from headrace import ops

pytestmark = pytest.mark.slow

# Two ranks hold 192 columns each of o_proj, the MLP and every expert, and the latent's projection has 576 rows.
OFF_BLOCK = {"intermediate_size": 384, "moe_intermediate_size": 384, "v_head_dim": 64, "n_shared_experts": 2}
OFF_BLOCK |= {"hidden_size": 144, "kv_lora_rank": 564}
# Every matrix has whole groups of 64 columns.
IN_GROUPS = {"hidden_size": 192, "intermediate_size": 192, "moe_intermediate_size": 128}
IN_GROUPS |= {"q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32}
ALL_BUT_ROUTED_EXPERTS = r"^(?!.*\.experts\.)"


@pytest.fixture
def quantized(tmp_path):
    """The folder of a quantized tiny model, and its reference. Blocks of 32 give each matrix several, some short."""

    def make(family, name, block=32, skip="^$", **overrides):
        tiny_models.save(family, tmp_path / "plain", **overrides)
        tensors = quantized_models.quantize(tmp_path / "plain", tmp_path / "model", name, block, skip)
        return tmp_path / "model", quantized_models.reference_model(tmp_path / "plain", tmp_path / "wide", tensors)

    return make


def assert_equals_reference(folder, model, **options):
    with load(folder, **CRAMPED | options) as llm:
        assert_matches(model, llm.generate(random_prompts(40, 3), greedy(4, logprobs=3, prompt_logprobs=1)))


def scores(llm, prompt):
    entries = llm.generate(prompt, greedy(1, prompt_logprobs=0))[0].prompt_logprobs[1:]
    return torch.tensor([each[token].logprob for token, each in zip(prompt["prompt_token_ids"][1:], entries)])


def mean_error(llm, model):
    (prompt,) = random_prompts(80)
    tokens = prompt["prompt_token_ids"]
    return (scores(llm, prompt) - reference_logprobs(model, tokens)[range(79), tokens[1:]]).abs().mean()


@pytest.mark.parametrize("name", quantized_models.FORMATS)
@pytest.mark.parametrize("family", ["llama3", "granite-moe", "deepseek-v3", "glm-5"])
def test_a_checkpoint_equals_its_dequantized_reference(quantized, family, name):
    assert_equals_reference(*quantized(family, name, attention_bias=family != "glm-5"))


@pytest.mark.parametrize("skip", ["indexer", "kv_a_proj", "q_a_proj", "up_proj.weight$|experts", r"layers\.1\."])
def test_layers_that_a_checkpoint_leaves_unquantized(quantized, skip):
    assert_equals_reference(*quantized("deepseek-v3.2", "FP8_DYNAMIC", skip=skip))


@pytest.mark.parametrize("name, layout", [("fp8-block", {}), ("W8A8", {"enable_expert_parallel": True})])
def test_ranks_that_cut_through_blocks(quantized, name, layout):
    folder, model = quantized("deepseek-v3.2", name, block=128, **OFF_BLOCK)
    assert_equals_reference(folder, model, tensor_parallel_size=2, **layout)


@pytest.mark.parametrize(
    "family, name",
    [
        ("llama3", "awq"),
        ("qwen3-moe", "W4A16_ASYM"),
        ("granite-moe", "MXFP4A16"),
        ("granite-moe", "FP8"),
        ("deepseek-v2-lite", "NVFP4"),
        ("deepseek-v3.2", "gptq-ordered"),
    ],
)
def test_a_packed_checkpoint_equals_its_dequantized_reference(quantized, family, name):
    assert_equals_reference(*quantized(family, name, **IN_GROUPS))


@pytest.mark.parametrize("family, name", [("deepseek-v3", "W4A16"), ("glm-5", "modelopt-nvfp4")])
def test_routed_experts_stay_packed_beside_unquantized_shared_ones(quantized, family, name):
    folder, model = quantized(family, name, skip=ALL_BUT_ROUTED_EXPERTS, **IN_GROUPS)
    with load(folder, **CRAMPED) as llm:
        assert_matches(model, llm.generate(random_prompts(40, 3), greedy(4, logprobs=3)))
        gate_up = llm.engine.ranks.runner.model.sublayers[-1].weights.gate_up
        assert (gate_up if isinstance(gate_up, ops.Quantized) else gate_up.unpack()).bits == 4


@pytest.mark.parametrize(
    "family, name, skip",
    [("llama3", "gptq-ordered", "^$"), ("llama", "NVFP4", "^$"), ("deepseek-v3", "awq", "shared_experts")],
)
def test_a_16_bit_model_decodes_packed_weights_close_to_their_reference(quantized, family, name, skip):
    folder, model = quantized(family, name, skip=skip, **IN_GROUPS)
    (prompt,) = random_prompts(20)
    with load(folder, dtype="bfloat16", **CRAMPED) as llm:
        choice = llm.generate(prompt, greedy(20, logprobs=0))[0].outputs[0]
    ours = torch.tensor([each[token].logprob for token, each in zip(choice.token_ids, choice.logprobs)])
    expected = reference_logprobs(model, prompt["prompt_token_ids"] + choice.token_ids)[range(19, 39), choice.token_ids]
    assert (ours - expected).abs().median() < 0.08


@pytest.mark.parametrize("skip, expert_parallel", [("^$", False), ("shared_experts", True)])
def test_ranks_that_cut_through_an_activation_order(quantized, skip, expert_parallel):
    folder, model = quantized("deepseek-v2-lite", "gptq-ordered", skip=skip, **IN_GROUPS | {"q_lora_rank": None})
    assert_equals_reference(folder, model, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)


def test_a_cut_that_no_group_can_follow_is_refused(quantized):
    with pytest.raises(ValueError, match=r"blocks of .*o_proj.weight cannot be cut at column 36"):
        load(quantized("llama", "fp8-block")[0], tensor_parallel_size=2)


@pytest.mark.parametrize("name", ["fp8-block", "W8A8"])
def test_a_cpu_rounds_no_activations_in_a_large_step(quantized, name):
    folder, model = quantized("granite-moe", name)
    assert mean_error(load(folder), model) < 1e-4


@pytest.mark.parametrize("family", ["qwen3-moe", "llama"])
def test_fp8_at_load_rounds_the_linear_layers_and_leaves_the_head_alone(tmp_path, family):
    tiny_models.save(family, tmp_path / "plain")
    tensors = load_file(tmp_path / "plain/model.safetensors")
    for key, tensor in tensors.items():
        if key.endswith("_proj.weight"):
            scales = (tensor.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
            tensors[key] = (tensor / scales).to(ops.FP8).float() * scales
    model = quantized_models.reference_model(tmp_path / "plain", tmp_path / "wide", tensors)
    assert_equals_reference(tmp_path / "plain", model, quantization="fp8")


@pytest.mark.parametrize(
    "family, bits",
    [
        ("llama", 8),
        ("llama3", 4),
        ("granite-moe", 4),
        ("deepseek-v3", 4),
        ("gemma3", 4),
        ("minimax-m2", 8),
        exhaustive("glm-4.5", 4),
        exhaustive("glm-4.7-flash", 8),
        exhaustive("mixtral", 4),
    ],
)
def test_integers_at_load_round_the_linear_layers_and_give_the_vocabulary_8_bits(tmp_path, family, bits):
    tiny_models.save(family, tmp_path / "plain")
    tensors = load_file(tmp_path / "plain/model.safetensors")
    for key, tensor in tensors.items():
        is_vocabulary = key in ("model.embed_tokens.weight", "lm_head.weight")
        if is_vocabulary or (quantized_models.LINEAR.search(key) and "kv_b_proj" not in key):
            tensors[key] = ops.dequantize(ops.quantize_weights(tensor, 8 if is_vocabulary else bits), tensor.dtype)
    model = quantized_models.reference_model(tmp_path / "plain", tmp_path / "wide", tensors)
    assert_equals_reference(tmp_path / "plain", model, quantization=f"int{bits}")


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3", "glm-5"])
def test_an_fp8_cache_is_close_and_survives_chunks_and_preemption(tiny, family):
    folder, model = tiny(family)
    roomy, cramped = load(folder, kv_cache_dtype="fp8"), load(folder, kv_cache_dtype="fp8", **CRAMPED)
    with torch.inference_mode():
        cramped.engine.ranks.runner.cache.fill_(255)  # NaN, as a value and as a scale
    assert 1e-3 < mean_error(cramped, model) < (0.6 if family == "glm-5" else 0.2)  # Top-k choices flip.
    assert_same_scores(cramped, roomy)
    cramped.generate(random_prompts(18, 35, 60), greedy(25))
    assert cramped.engine.stats.preemptions > 0
    assert_idle(cramped)


def assert_same_scores(one, other):
    """A last-bit difference can tip a rounding, and so move the tokens that follow."""
    (prompt,) = random_prompts(60, seed=1)
    difference = (scores(one, prompt) - scores(other, prompt)).abs()
    assert difference.median() < 1e-3 and difference.mean() < 0.02


@pytest.mark.parametrize("family", ["qwen3", "deepseek-v3.2"])
def test_an_fp8_cache_under_context_parallelism(tiny, family):
    options = {"kv_cache_dtype": "fp8", **CRAMPED}
    with load(tiny(family)[0], prefill_context_parallel_size=2, **options) as llm:
        alone, prompts = load(tiny(family)[0], **options), random_prompts(20)
        assert_same_scores(llm, alone)
        ours, theirs = (each.generate(prompts, greedy(6))[0].outputs[0].token_ids for each in (llm, alone))
        assert ours == theirs


def test_dummy_weights_take_the_configs_scheme(quantized):
    folder, _ = quantized("llama", "W8A8")
    (folder / "model.safetensors").unlink()
    llm = load(folder, load_format="dummy")
    assert llm.engine.ranks.runner.model.sublayers[0].qkv.weight.values.dtype == torch.int8
    assert scores(llm, random_prompts(40)[0]).isfinite().all()


def groups(config):
    (group,) = config["config_groups"].values()
    return group


@pytest.mark.parametrize(
    "name, change, cause",
    [
        ("fp8-block", lambda config: config.update(quant_method="bitsandbytes"), "bitsandbytes"),
        ("fp8-block", lambda config: config.pop("weight_block_size"), "implies one scale for a matrix"),
        ("fp8-block", lambda config: config.update(weight_block_size=[64, 64]), r"_scale_inv has shape \[3, 3\]"),
        ("W8A8", lambda config: config.update(format="marlin-24"), "marlin-24"),
        ("W8A8", lambda config: config.update(transform_config={"config_groups": {}}), "transform_config"),
        ("W8A8", lambda config: groups(config)["weights"].update(num_bits=4), "num_bits"),
        ("W8A8", lambda config: groups(config)["weights"].update(strategy="group"), "'group'"),
        ("W8A8", lambda config: groups(config)["weights"].update(symmetric=False), "asymmetric"),
        ("W8A8", lambda config: groups(config)["weights"].update(type="float"), "is torch.int8"),
    ],
)
def test_other_schemes_are_refused_by_name(quantized, name, change, cause):
    file = quantized("llama", name)[0] / "config.json"
    settings = json.loads(file.read_text())
    change(settings["quantization_config"])
    file.write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=cause):
        load(file.parent)


@pytest.mark.parametrize(
    "layer", ["0.mlp.up_proj", "0.self_attn.kv_b_proj", "1.mlp.experts.0.down_proj", "1.mlp.experts.7.up_proj"]
)
def test_a_missing_scale_stops_the_start(quantized, layer):
    file = quantized("deepseek-v3", "fp8-block")[0] / "model.safetensors"
    missing = f"model.layers.{layer}.weight_scale_inv"
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if key != missing}, file)
    with pytest.raises(ValueError, match=missing):
        load(file.parent)


def test_options_that_the_checkpoint_contradicts_are_refused(quantized, tiny):
    with pytest.raises(ValueError, match="is quantized as compressed-tensors"):
        load(quantized("llama", "W8A8")[0], quantization="fp8")
    for option, value in (
        ("quantization", "compressed-tensors"),
        ("quantization", "awq"),
        ("kv_cache_dtype", "fp8_e5m2"),
    ):
        with pytest.raises(ValueError, match=value):
            load(tiny("llama")[0], **{option: value})
