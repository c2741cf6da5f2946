"""The architectures that are served, each with its defaults."""

from typing import Any

from headrace.errors import UserError

_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
_QWEN = {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN_DENSE = _QWEN | {"num_key_value_heads": 32, "max_window_layers": 28}
_MLA = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V3 = _MLA | {
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid",
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
}
_DEEPSEEK_V32 = _DEEPSEEK_V3 | {
    "max_position_embeddings": 163_840,
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}
_GLM_4 = {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "scoring_func": "sigmoid",
    "first_k_dense_replace": 1,
}
_QWEN3_5 = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "norm_weight_offset": 1.0,
    "qkv_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN3_NEXT = _QWEN3_5 | {
    "intermediate_size": 5632,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "norm_topk_prob": True,
}

# What each architecture assumes for a key that the file leaves out.
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": {
        **_LLAMA,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
    "MixtralForCausalLM": {
        **_LLAMA,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1_000_000,
        "num_key_value_heads": 8,
        "sliding_window": None,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "Qwen2ForCausalLM": _QWEN_DENSE,
    "Qwen3ForCausalLM": _QWEN_DENSE | {"head_dim": 128},
    "Qwen3MoeForCausalLM": {
        **_QWEN,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "GptOssForCausalLM": {
        "dtype": "bfloat16",  # Its published files name none, and neither do MiniMax's.
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rope_theta": 150_000.0,
        "rope_parameters": {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
        "sliding_window": 128,
        "sliding_window_pattern": 2,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    },
    "Qwen3NextForCausalLM": _QWEN3_NEXT,
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForCausalLM": _QWEN3_NEXT | {"num_experts": 256, "num_experts_per_tok": 8},
    "GraniteForCausalLM": _LLAMA,
    "GraniteMoeForCausalLM": _LLAMA | {"num_experts": 8, "num_experts_per_tok": 2},
    # Google's files leave out even the sizes that have these values.
    "Gemma3ForCausalLM": {
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131_072,
        "hidden_act": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "eos_token_id": 1,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "norm_weight_offset": 1.0,
        "overflows_float16": True,
    },
    "MiniMaxM2ForCausalLM": {
        "dtype": "bfloat16",
        "max_position_embeddings": 196_608,
        "eos_token_id": 200_020,
        "rope_theta": 5_000_000,
        "partial_rotary_factor": 1.0,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "Glm4MoeForCausalLM": {
        **_GLM_4,
        "max_position_embeddings": 131_072,
        "partial_rotary_factor": 0.5,
        "num_key_value_heads": 8,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1408,
    },
    "Glm4MoeLiteForCausalLM": {
        **_GLM_4,
        **_MLA,
        "max_position_embeddings": 202_752,
        "eos_token_id": 1,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "num_experts": 64,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "routed_scaling_factor": 1.8,
    },
    "DeepseekV2ForCausalLM": {
        **_LLAMA,
        **_MLA,
        "num_experts": 64,
        "moe_intermediate_size": 1407,
        "n_shared_experts": 2,
        "scoring_func": "softmax",
    },
    "DeepseekV3ForCausalLM": _DEEPSEEK_V3,
    "DeepseekV32ForCausalLM": _DEEPSEEK_V32,
    "GlmMoeDsaForCausalLM": {
        **_DEEPSEEK_V32,
        "max_position_embeddings": 202_752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
        "indexer_rope_interleave": True,
    },
}

# Models that also take images, with the architecture of the text model that is served from each.
TEXT_MODELS: dict[str, str] = {
    "Gemma3ForConditionalGeneration": "Gemma3ForCausalLM",
    "KimiK25ForConditionalGeneration": "DeepseekV3ForCausalLM",
    "Qwen3_5ForConditionalGeneration": "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeForCausalLM",
}


def find_architecture(raw: dict[str, Any]) -> str:
    """Trainers can leave the name out, or write that of the class that wrapped the model."""
    named = raw.get("architectures")
    if named and isinstance(named, list):
        given = str(named[0])
        wanted = [given.removeprefix("FSDP")]
    else:
        given = str(raw.get("model_type") or "(none given)")
        wanted = [given.removesuffix("_text") + "ForCausalLM", given + "ForConditionalGeneration"]
    served = {name: name for name in ARCHITECTURES} | TEXT_MODELS
    for name, architecture in served.items():
        if _letters(name) in map(_letters, wanted):
            return architecture
    raise UserError(f"the architecture {given} is not supported; these are: {', '.join(served)}")


def _letters(name: str) -> str:
    return name.replace("_", "").lower()
