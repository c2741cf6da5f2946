"""Small random checkpoints of every family, written by transformers. No size is a power of two."""

import torch
import transformers

VOCAB = 203
_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


_LLAMA3 = _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}

_EXPERTS = {"num_experts_per_tok": 3, "moe_intermediate_size": 20}
_DEEPSEEK = _EXPERTS | {
    "num_key_value_heads": 6,
    "q_lora_rank": 28,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 12,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    **_rope("yarn", factor=16.0, original_max_position_embeddings=32, mscale=0.9, mscale_all_dim=0.7),
}
# With few index heads, scores tie at zero, and transformers breaks ties arbitrarily.
_SPARSE = _DEEPSEEK | {"index_topk": 10, "index_n_heads": 30, "index_head_dim": 20}
_GLM = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"], "n_group": 1, "topk_group": 1}
_GLM_4 = _EXPERTS | {"n_routed_experts": 7, "routed_scaling_factor": 2.5}
_GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 20,
    "query_pre_attn_scalar": 200,
    "sliding_window": 13,
    "sliding_window_pattern": 2,
    "rope_theta": 3000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GPT_OSS = {
    "head_dim": 20,
    "sliding_window": 11,
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,  # so that the clamps act
    **_rope("yarn", factor=16.0, original_max_position_embeddings=32, truncate=False),
}
_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 48,
}
_GATED_EXPERTS = _EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 20}

FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama3": ("Llama", {"attention_bias": True, "mlp_bias": True, **_LLAMA3}),
    "mistral": ("Mistral", {"sliding_window": None, "num_key_value_heads": 6, **_rope("linear", factor=2.0)}),
    "mistral-window": ("Mistral", {"sliding_window": 13}),
    "mixtral": ("Mixtral", {"num_local_experts": 5}),
    "gemma3": ("Gemma3Text", _GEMMA),
    "qwen2": ("Qwen2", _rope("yarn", factor=16.0, original_max_position_embeddings=32)),
    "qwen3": ("Qwen3", {"head_dim": 24}),
    "granite": ("Granite", _GRANITE),
    "qwen3-moe": ("Qwen3Moe", _EXPERTS | {"num_experts": 7, "norm_topk_prob": True, "mlp_only_layers": [0]}),
    "qwen3-next": ("Qwen3Next", _DELTA_NET | _GATED_EXPERTS | {"linear_num_value_heads": 4, "mlp_only_layers": [0]}),
    "qwen3.5": ("Qwen3_5Text", _DELTA_NET | {"linear_num_value_heads": 6, "tie_word_embeddings": True}),
    "qwen3.5-moe": ("Qwen3_5MoeText", _DELTA_NET | _GATED_EXPERTS | {"linear_num_value_heads": 2}),
    "granite-moe": ("GraniteMoe", _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "minimax-m2": ("MiniMaxM2", {"head_dim": 24, "rotary_dim": 8, "num_local_experts": 7, "num_experts_per_tok": 3}),
    "glm-4.5": ("Glm4Moe", _GLM_4 | {"head_dim": 24, "attention_bias": True, "use_qk_norm": True}),
    "glm-4.7-flash": ("Glm4MoeLite", _DEEPSEEK | _rope("default")),
    "gpt-oss": ("GptOss", _GPT_OSS),
    "deepseek-v2-lite": ("DeepseekV2", _DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 2}),
    "deepseek-v2": ("DeepseekV2", _DEEPSEEK | {"topk_method": "group_limited_greedy", "attention_bias": True}),
    "deepseek-v3": ("DeepseekV3", _DEEPSEEK),
    "deepseek-v3-half-split": ("DeepseekV3", _DEEPSEEK | {"rope_interleave": False, "norm_topk_prob": False}),
    "deepseek-v3.2": ("DeepseekV32", _SPARSE),
    "glm-5": ("GlmMoeDsa", _SPARSE | _GLM | _rope("default")),
}


def config_of(family, **overrides):
    name, settings = FAMILIES[family]
    return getattr(transformers, f"{name}Config")(**_COMMON | settings | overrides)


def save(family, folder, **overrides):
    config = config_of(family, **overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    # Fresh norms of 1 and biases of 0 would hide mistakes, and so would attention that is nearly uniform.
    for key, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, 1.5 * tensor.shape[-1] ** -0.5)
        elif key.endswith("A_log"):
            tensor.normal_(-4, 1)  # A state then lasts for tens of tokens, and a wrong one shows.
        else:
            tensor.normal_(0 if key.endswith("bias") else 1, 0.2)
    model.save_pretrained(folder)
    return as_trained(model)


def as_trained(model):
    """transformers gives GLM's latent norms DeepSeek's eps, where its makers use the config's."""
    if model.config.model_type in ("glm_moe_dsa", "glm4_moe_lite"):
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = model.config.rms_norm_eps
    return model
