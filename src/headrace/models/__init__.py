"""Builds a checkpoint's model from the shared layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from headrace.backends import Backend
from headrace.checkpoint import Checkpoint
from headrace.errors import UserError
from headrace.layers.rope import rope_table
from headrace.layers.weights import Weights
from headrace.models import deepseek, llama
from headrace.models.decoder import Decoder
from headrace.models.mtp import MultiTokenPredictor
from headrace.models.schemes import choose_scheme
from headrace.models.sources import open_weights
from headrace.parallel import Mesh
from headrace.progress import progress_bar

FAMILIES: dict[str, Callable[[Weights, Any, Tensor], Decoder]] = {
    "LlamaForCausalLM": llama.build,
    "MistralForCausalLM": llama.build,
    "Qwen2ForCausalLM": partial(llama.build, qkv_bias=True),
    "Qwen3ForCausalLM": partial(llama.build, qk_norm=True),
    "GraniteForCausalLM": partial(llama.build, granite=True),
    "Qwen3MoeForCausalLM": partial(llama.build, qk_norm=True, mlp=llama.qwen_experts),
    "GraniteMoeForCausalLM": partial(llama.build, granite=True, mlp=llama.granite_experts),
    "DeepseekV2ForCausalLM": partial(deepseek.build, v2=True),
    "DeepseekV3ForCausalLM": deepseek.build,
    "DeepseekV32ForCausalLM": partial(deepseek.build, sparse=True),
    "GlmMoeDsaForCausalLM": partial(deepseek.build, sparse=True, glm=True),
}


def load_model(checkpoint: Checkpoint, backend: Backend, max_len: int, mesh: Mesh) -> Decoder:
    config = checkpoint.config
    device = backend.device
    if config.hidden_act not in ("silu", "swish"):
        raise UserError(f"hidden_act {config.hidden_act!r} is not supported; only silu is")
    window = getattr(config, "sliding_window", None)
    if (
        window
        and window < max_len
        and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    ):
        raise UserError(
            f"sliding_window attention is not supported; with max_model_len={window} or less the window never slides"
        )
    speculation = checkpoint.options.speculative_config
    predicts = speculation is not None and speculation.method != "ngram"
    if predicts and not getattr(config, "kv_lora_rank", None):
        raise UserError("the method mtp needs a DeepSeek or GLM checkpoint with its prediction layer; try ngram")
    rope, scheme = rope_table(config, max_len, device), choose_scheme(checkpoint)
    fp8_cache = checkpoint.options.kv_cache_dtype != "auto"
    with (
        open_weights(checkpoint, device) as source,
        progress_bar("Loading", config.num_hidden_layers, mesh.world.rank == 0) as advance,
    ):
        weights = Weights(source, backend, mesh, advance, scheme=scheme, fp8_cache=fp8_cache)
        decoder = FAMILIES[checkpoint.architecture](weights, config, rope)
        if predicts:
            decoder.predictor = MultiTokenPredictor(weights, config, decoder)
        return decoder
