"""MiniMax-M2: one norm over all query heads and one over all key heads, partial RoPE, and sigmoid routing."""

import torch
from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.expert_layouts import NUMBERED
from headrace.layers.experts import Experts
from headrace.layers.mlp import activation_of
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import Block
from headrace.models.decoder import Decoder
from headrace.ops import Gating


def _experts(weights: Weights, config: ModelConfig) -> Experts:
    bias = weights.take("e_score_correction_bias", config.num_experts, dtype=torch.float32)
    gating = Gating(config.num_experts_per_tok, sigmoid=True, renormalize=True, bias=bias)
    # It is published in fp32, and rounding it would change which experts are chosen.
    router = weights.take("gate.weight", config.num_experts, config.hidden_size, dtype=torch.float32)
    return Experts(
        weights, router, gating, width=config.intermediate_size, layout=NUMBERED, activation=activation_of(config)
    )


def build(weights: Weights, config: ModelConfig, rope: Tensor) -> Decoder:
    def block(weights: Weights, layer: int) -> Block:
        attention = Attention(weights / "self_attn", config, rope, scale=config.head_dim**-0.5, joint_qk_norm=True)
        return Block(attention, _experts(weights / "block_sparse_moe", config))

    return Decoder(weights, config, block)
