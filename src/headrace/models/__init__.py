"""Builds a checkpoint's model from the shared layers."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from headrace.backends import Backend
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.layers.mlp import activation_of
from headrace.layers.rope import rope_table
from headrace.layers.weights import Weights
from headrace.model_config import ARCHITECTURES, ModelConfig
from headrace.models import deepseek, gemma, glm, gpt_oss, granite, llama, minimax, mlps, qwen3_next
from headrace.models.decoder import Decoder
from headrace.models.mtp import predictor_names
from headrace.models.reload import ModelWeights
from headrace.models.sources import LoggedSource, open_weights
from headrace.parallel import Mesh
from headrace.progress import progress_bar
from headrace.quantization import WeightSource, choose_format

FAMILIES: dict[str, Callable[[Weights, ModelConfig, Tensor], Decoder]] = {
    "LlamaForCausalLM": llama.build,
    "MistralForCausalLM": llama.build,
    "MixtralForCausalLM": partial(llama.build, mlp=mlps.mixtral_experts),
    "Qwen2ForCausalLM": partial(llama.build, qkv_bias=True),
    "Qwen3ForCausalLM": partial(llama.build, qk_norm=True),
    "Qwen3MoeForCausalLM": partial(llama.build, qk_norm=True, mlp=mlps.qwen_experts),
    "Qwen3NextForCausalLM": partial(qwen3_next.build, interleaved=True),
    "Qwen3_5ForCausalLM": qwen3_next.build,
    "Qwen3_5MoeForCausalLM": qwen3_next.build,
    "GraniteForCausalLM": granite.build,
    "GraniteMoeForCausalLM": partial(granite.build, mlp=granite.experts),
    "Gemma3ForCausalLM": gemma.build,
    "GptOssForCausalLM": gpt_oss.build,
    "MiniMaxM2ForCausalLM": minimax.build,
    "Glm4MoeForCausalLM": glm.build,
    "Glm4MoeLiteForCausalLM": partial(deepseek.build, glm=True),
    "GlmMoeDsaForCausalLM": partial(deepseek.build, sparse=True, glm=True),
    "DeepseekV2ForCausalLM": partial(deepseek.build, gating=deepseek.v2_gating),
    "DeepseekV3ForCausalLM": deepseek.build,
    "DeepseekV32ForCausalLM": partial(deepseek.build, sparse=True),
}


def load_model(checkpoint: Checkpoint, backend: Backend, *, max_len: int, mesh: Mesh) -> Decoder:
    """This rank's shard of the model, for sequences of up to `max_len` tokens."""
    return load_weights(checkpoint, backend, max_len=max_len, mesh=mesh).decoder


def load_weights(checkpoint: Checkpoint, backend: Backend, *, max_len: int, mesh: Mesh) -> ModelWeights:
    """As `load_model`, with the means to update it."""
    config = checkpoint.config
    options = checkpoint.options
    needs_predictor = options.speculative_config is not None and options.speculative_config.method != "ngram"
    _check_supported(checkpoint, dtype=backend.dtype, max_len=max_len, needs_predictor=needs_predictor)
    make_format = choose_format(checkpoint)  # A format is refused before any weights are downloaded.
    source = LoggedSource(open_weights(checkpoint, backend.device))
    if needs_predictor and options.load_format != "dummy":
        _check_has_predictor(source, config)
    rope = rope_table(config, max_len, backend.device)

    def open_source(source: WeightSource, backend: Backend) -> Weights:
        return Weights(
            format=make_format(source, backend),
            backend=backend,
            mesh=mesh,
            fp8_cache=options.kv_cache_dtype != "auto",
            on_layer_loaded=lambda: None,
            norm_weight_offset=config.norm_weight_offset,
        )

    with progress_bar("Loading", config.num_hidden_layers, mesh.world.rank == 0) as advance:
        weights = replace(open_source(source, backend), on_layer_loaded=advance)
        decoder = FAMILIES[checkpoint.architecture](weights, config, rope)
        if needs_predictor:
            decoder.load_predictor(weights, config)
    backend.platform.release_memory()
    return ModelWeights(decoder, source=source, open_source=open_source, backend=backend, rope=rope)


def _check_has_predictor(source: WeightSource, config: ModelConfig) -> None:
    names = predictor_names(config)
    name = f"{names.prefix}.{names.projection}.weight"
    if name not in source:
        raise UserError(
            f"the method mtp needs a prediction layer, and the checkpoint lacks the tensor {name}; "
            "transformers leaves that layer out when it saves a model, so try ngram"
        )


def _check_supported(checkpoint: Checkpoint, *, dtype: torch.dtype, max_len: int, needs_predictor: bool) -> None:
    config = checkpoint.config
    defaults = ARCHITECTURES[checkpoint.architecture]
    activation_of(config)  # It refuses the others before any weights are downloaded.
    if config.slides_within(max_len) and "sliding_window" not in defaults:
        raise UserError(
            f"sliding_window attention is not supported for {checkpoint.architecture}; "
            f"with max_model_len={config.window} or less the window never slides"
        )
    if config.overflows_float16 and dtype is torch.float16:
        raise UserError(f"the activations of {checkpoint.architecture} overflow float16; use bfloat16 or float32")
    may_predict = config.kv_lora_rank or config.linear_num_key_heads or checkpoint.architecture == "Glm4MoeForCausalLM"
    if needs_predictor and not may_predict:
        raise UserError(
            "the method mtp needs a DeepSeek or GLM checkpoint, or one of Qwen3-Next or Qwen3.5, "
            "with its prediction layer; try ngram"
        )
