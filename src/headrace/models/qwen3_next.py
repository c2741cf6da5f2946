"""Qwen3-Next, and Qwen3.5 and the releases built on it: Gated DeltaNet, with gated attention in every few layers."""

from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import AttentionSublayer, Block
from headrace.models.decoder import Decoder
from headrace.models.mlps import qwen_experts


def build(weights: Weights, config: ModelConfig, rope: Tensor, *, interleaved: bool = False) -> Decoder:
    def attention(weights: Weights, layer: int) -> AttentionSublayer:
        if config.is_linear(layer):
            return GatedDeltaNet(weights / "linear_attn", config, interleaved=interleaved)
        return Attention(
            weights / "self_attn",
            config,
            rope,
            qk_norm=True,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            output_gate=config.attn_output_gate,
        )

    def block(weights: Weights, layer: int) -> Block:
        mlp = qwen_experts(weights, config, layer, shared_width=config.shared_expert_intermediate_size)
        return Block(attention(weights, layer), mlp)

    return Decoder(weights, config, block)
