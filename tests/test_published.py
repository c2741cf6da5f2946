"""Checkpoints in the form in which their makers publish them: the tensors' names, and the real sizes."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import exhaustive, published, quantized_models, tiny_models
from support.reference import assert_matches, greedy, load, random_prompts

from headrace import ops
from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError
from headrace.runner.sizing import size_rank

pytestmark = pytest.mark.slow


def assert_answers_as(model, llm):
    assert_matches(model, llm.generate(random_prompts(30), greedy(2, logprobs=3)))


@pytest.mark.parametrize(
    "family, names",
    [
        ("mixtral", ["block_sparse_moe.gate.weight", "block_sparse_moe.experts.4.w1.weight"]),
        ("minimax-m2", ["block_sparse_moe.e_score_correction_bias", "block_sparse_moe.experts.6.w3.weight"]),
        ("glm-4.5", ["mlp.gate.e_score_correction_bias", "mlp.experts.6.up_proj.weight", "self_attn.k_proj.bias"]),
        ("glm-4.7-flash", ["mlp.shared_experts.up_proj.weight", "mlp.experts.6.up_proj.weight"]),
        ("gemma3", ["pre_feedforward_layernorm.weight", "self_attn.k_norm.weight"]),
    ],
)
def test_every_tensor_is_read_under_its_published_name(tiny, family, names):
    folder, _ = tiny(family)
    read = load(folder, kernels="torch").engine.ranks.runner.weights.shapes.keys()
    assert read == load_file(folder / "model.safetensors").keys()
    assert read >= {f"model.layers.1.{name}" for name in names}


@pytest.mark.parametrize(
    "save_original_format, prefix", [(True, "language_model.model."), (False, "model.language_model.")]
)
def test_gemmas_text_model_loads_and_updates_beside_its_vision_model(tiny, tmp_path, save_original_format, prefix):
    text_model = tiny("gemma3")[1]
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=tiny_models.config_of("gemma3"), vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path, save_original_format=save_original_format)
    assert f"{prefix}norm.weight" in load_file(tmp_path / "model.safetensors")
    llm = load(tmp_path, kernels="torch")
    assert_answers_as(model, llm)
    with pytest.raises(UserError, match="multi_modal_data"):
        llm.generate({"prompt_token_ids": [5], "multi_modal_data": {"image": torch.zeros(3, 8, 8)}})

    model.model.language_model.load_state_dict(text_model.model.state_dict())
    llm.update_weights(model.state_dict())
    assert_answers_as(text_model, llm)
    llm.update_weights(tmp_path)
    assert_answers_as(transformers.Gemma3ForConditionalGeneration.from_pretrained(tmp_path), llm)


def test_kimis_text_model_loads_with_only_its_routed_experts_in_4_bits(tmp_path):
    plain = tmp_path / "plain"
    folder = tmp_path / "kimi"
    tiny_models.save("deepseek-v3", plain, hidden_size=96, moe_intermediate_size=32)
    restored = quantized_models.quantize(plain, folder, "W4A16", skip=r"^(?!.*\.experts\.)")
    tensors = {f"language_model.{name}": tensor for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"mm_projector.proj.0.weight": torch.zeros(3, 3)}, folder / "model.safetensors")
    text_config = json.loads((folder / "config.json").read_text())
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text_config}
    (folder / "config.json").write_text(json.dumps(config))
    model = quantized_models.reference_model(plain, tmp_path / "restored", restored)
    assert_answers_as(model, load(folder, kernels="torch"))


def test_minimaxs_fp32_router_chooses_the_same_experts_in_a_bfloat16_model(tiny):
    folder, model = tiny("minimax-m2")
    layer = load(folder, kernels="torch", dtype="bfloat16").engine.ranks.runner.weights.decoder.sublayers[1]
    published_router = model.model.layers[0].mlp.gate.weight.data
    x = torch.randn(2000, published_router.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
    chosen = ops.route.reference(x, None, layer.router, layer.gating, step=None).experts

    def choices_of(router):
        scores = (x.float() @ router.float().T).sigmoid() + layer.gating.bias
        return scores.topk(layer.gating.top_k).indices.int()

    assert torch.equal(chosen, choices_of(published_router))
    assert not torch.equal(chosen, choices_of(published_router.bfloat16()))


@pytest.mark.parametrize(
    "config, ranks, gigabytes",
    [
        (published.GEMMA_3_4B, 1, 2 * 3.88),
        (published.MIXTRAL, 2, 2 * 46.7),
        exhaustive(published.GLM_4_7_FLASH, 1, 2 * 29.9),
        exhaustive(published.MINIMAX_M2, 4, 230 * (1 + 4 / 128)),  # Each row holds its own copy of the scales.
        exhaustive(published.QWEN3_5_35B, 1, 2 * 34.7),
        exhaustive(published.QWEN3_NEXT, 2, 2 * 79.7),
        exhaustive(published.GLM_4_7, 8, 2 * 352.8),
    ],
)
def test_the_whole_model_starts_on_tensors_without_data_and_has_its_published_size(tmp_path, config, ranks, gigabytes):
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = EngineConfig.from_options(model=tmp_path, tensor_parallel_size=ranks, max_model_len=4096, max_num_seqs=1)
    rank = size_rank(Checkpoint(options), gpu_bytes=140 * 2**30)
    assert rank.loaded_bytes * ranks == pytest.approx(gigabytes * 1e9, rel=0.03)
    assert rank.num_pages > 0
