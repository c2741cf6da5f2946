"""Qwen3-Next, and Qwen3.5 and the releases built on it: Gated DeltaNet, with gated attention in every few layers."""

from torch import Tensor

from headrace.errors import UserError
from headrace.layers.attention import Attention
from headrace.layers.delta_net import GatedDeltaNet
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import AttentionSublayer, Block
from headrace.models.decoder import Decoder
from headrace.models.llama import qwen_experts


def build(weights: Weights, config: ModelConfig, rope: Tensor, *, interleaved: bool = False) -> Decoder:
    _check_supported(config)

    def attention(weights: Weights, layer: int) -> AttentionSublayer:
        if config.is_linear(layer):
            return GatedDeltaNet(weights / "linear_attn", config, interleaved=interleaved)
        return Attention(
            weights / "self_attn",
            config,
            rope,
            scale=config.head_dim**-0.5,
            qk_norm=True,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            output_gate=config.attn_output_gate,
        )

    def block(weights: Weights, layer: int) -> Block:
        mlp = qwen_experts(weights, config, layer, shared_width=config.shared_expert_intermediate_size)
        return Block(attention(weights, layer), mlp)

    return Decoder(weights, config, block)


def _check_supported(config: ModelConfig) -> None:
    for name in ("hidden_act", "output_gate_type"):
        if getattr(config, name) not in ("silu", "swish"):
            raise UserError(f"{name} {getattr(config, name)!r} is not supported with Gated DeltaNet; only silu is")
    if config.layer_scale:
        raise UserError("layer_scale is not supported")
    if unknown := set(config.layer_types or ()) - {"linear_attention", "full_attention"}:
        raise UserError(f"layer_types may hold linear_attention and full_attention, but not {min(unknown)}")
    if not config.linear_num_key_heads or config.linear_num_value_heads % config.linear_num_key_heads:
        raise UserError(
            f"linear_num_key_heads ({config.linear_num_key_heads}) does not divide "
            f"linear_num_value_heads ({config.linear_num_value_heads})"
        )
