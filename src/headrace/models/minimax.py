"""MiniMax-M2: one norm over all query heads and one over all key heads, partial RoPE, and sigmoid routing."""

import torch
from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.expert_layouts import NUMBERED
from headrace.layers.experts import Experts
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import Block
from headrace.models.decoder import Decoder
from headrace.models.mlps import load_experts
from headrace.ops import Gating


def _experts(weights: Weights, config: ModelConfig) -> Experts:
    bias = weights.take("e_score_correction_bias", config.num_experts, dtype=torch.float32)
    gating = Gating(config.num_experts_per_tok, sigmoid=True, renormalize=True, bias=bias)
    return load_experts(
        weights,
        config,
        gating,
        width=config.intermediate_size,
        layout=NUMBERED,
        router_dtype=torch.float32,  # as it is published; rounding it would change which experts are chosen
    )


def build(weights: Weights, config: ModelConfig, rope: Tensor) -> Decoder:
    def block(weights: Weights, layer: int) -> Block:
        attention = Attention(weights / "self_attn", config, rope, joint_qk_norm=True, qkv_bias=config.attention_bias)
        return Block(attention, _experts(weights / "block_sparse_moe", config))

    return Decoder(weights, config, block)
