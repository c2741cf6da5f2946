"""vLLM's configuration as Headrace's, refusing by name whatever would otherwise be ignored."""

from operator import attrgetter
from typing import Any

from vllm import envs
from vllm.config import VllmConfig

from headrace.checkpoint import Checkpoint
from headrace.config import EngineConfig
from headrace.errors import UserError

# vLLM's argument -> where its value is kept, and the one value that we serve.
_SERVED: dict[str, tuple[str, Any]] = {
    "runner": ("model_config.runner_type", "generate"),
    "quantization_config": ("model_config.quantization_config", None),
    "hf_config_path": ("model_config.hf_config_path", None),
    "enable_prompt_embeds": ("model_config.enable_prompt_embeds", False),
    "enable_sleep_mode": ("model_config.enable_sleep_mode", False),
    "download_dir": ("load_config.download_dir", None),
    "kv_cache_dtype_skip_layers": ("cache_config.kv_cache_dtype_skip_layers", []),
    "attention_backend": ("attention_config.backend", None),
    "pipeline_parallel_size": ("parallel_config.pipeline_parallel_size", 1),
    "data_parallel_size": ("parallel_config.data_parallel_size", 1),
    "decode_context_parallel_size": ("parallel_config.decode_context_parallel_size", 1),
    "prefill_context_parallel_size": ("parallel_config.prefill_context_parallel_size", 1),
    "enable_eplb": ("parallel_config.enable_eplb", False),
    "enable_dbo": ("parallel_config.use_ubatching", False),
    "cpu_offload_gb": ("offload_config.uva.cpu_offload_gb", 0),
    "offload_group_size": ("offload_config.prefetch.offload_group_size", 0),
    "enable_lora": ("lora_config", None),
    "speculative_config": ("speculative_config", None),
    "kv_transfer_config": ("kv_transfer_config", None),
    "weight_transfer_config": ("weight_transfer_config", None),
}
_REFUSED_VARIABLES = "VLLM_USE_BREAKABLE_CUDAGRAPH", "VLLM_BATCH_INVARIANT"
# These need no more than one table of pages for all their layers, unless they have a window.
_ARCHITECTURES = {
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "GraniteForCausalLM",
    "GraniteMoeForCausalLM",
    "MiniMaxM2ForCausalLM",
    "Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM",
    "DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM",
    "DeepseekV32ForCausalLM",
    "GlmMoeDsaForCausalLM",
}


def check_model(checkpoint: Checkpoint, config: VllmConfig) -> None:
    """Refuse a model that only Headrace's own engine serves."""
    model = config.model_config
    if checkpoint.architecture not in _ARCHITECTURES:
        refused = checkpoint.architecture
    elif model.hf_text_config is not model.hf_config:
        refused = "a checkpoint with a vision model"
    elif checkpoint.config.slides_within(model.max_model_len):
        refused = f"a sliding_window of {checkpoint.config.window} tokens, unless max_model_len is within it"
    else:
        return
    raise UserError(f"inside vLLM, Headrace does not support {refused}; use vLLM's own model, or headrace serve")


def check_tokenizer_mode(checkpoint: Checkpoint, config: VllmConfig) -> None:
    """vLLM chooses DeepSeek-V3.2's tokenizer by the architecture's name, which the plugin's has replaced."""
    model = config.model_config
    is_left_to_vllm = model.tokenizer_mode == "auto" and not model.skip_tokenizer_init
    if is_left_to_vllm and checkpoint.architecture == "DeepseekV32ForCausalLM":
        raise UserError("inside vLLM, Headrace needs --tokenizer-mode deepseek_v32 for DeepSeek-V3.2")


def engine_options(config: VllmConfig) -> EngineConfig:
    model = config.model_config
    parallel = config.parallel_config
    refused = [name for name, (path, served) in _SERVED.items() if attrgetter(path)(config) != served]
    refused += [name for name in _REFUSED_VARIABLES if getattr(envs, name)]
    if getattr(config, "aux_output_config", model).enable_return_routed_experts:  # It moved between releases.
        refused.append("enable_return_routed_experts")
    # Headrace reads config.json itself.
    if callable(model.hf_overrides):
        refused.append("a function as hf_overrides")
    else:
        refused += [f"{key} in hf_overrides" for key in model.hf_overrides if key != "architectures"]
    if refused:
        raise UserError(f"inside vLLM, Headrace does not support {', '.join(refused)}")
    return EngineConfig.from_options(
        model=model.model,
        revision=model.revision,
        seed=model.seed,
        quantization=model.quantization,
        kv_cache_dtype=config.cache_config.cache_dtype,
        load_format=config.load_config.load_format,
        tensor_parallel_size=parallel.tensor_parallel_size,
        enable_expert_parallel=parallel.enable_expert_parallel,
    )
