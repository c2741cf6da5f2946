"""Small random checkpoints whose heads are as wide as a real model's. They need no download."""

from support import tiny_models

_COMMON = {"hidden_size": 256, "intermediate_size": 384, "max_position_embeddings": 16_384}
# Every token takes every expert, since in bf16 a close choice could go either way.
_EXPERTS = {"num_experts_per_tok": 4, "moe_intermediate_size": 128}
_GQA = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "num_experts": 4}
_MLA = {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
}
_DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 128,
}
FAMILIES = {
    "qwen3-moe": _COMMON | _EXPERTS | _GQA,
    "qwen3-next": _COMMON | _EXPERTS | _GQA | _DELTA_NET,
    "deepseek-v3": _COMMON | _EXPERTS | _MLA,
}
BF16_TOLERANCE = 0.25  # of a logprob, against transformers in fp32


def save(family, folder):
    return tiny_models.save(family, folder, **FAMILIES[family])
