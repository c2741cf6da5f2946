"""Llama, and the families that differ from it only in details: Mistral, Qwen2, Qwen3 and Granite."""

from typing import Any

from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.projection import GatedMlp
from headrace.layers.weights import Weights
from headrace.models.decoder import Decoder, Multipliers, Sublayer


def build(
    weights: Weights,
    config: Any,
    rope: Tensor,
    *,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    granite: bool = False,
) -> Decoder:
    # Qwen2 has biases on q, k and v alone, whatever its config says.
    out_bias = getattr(config, "attention_bias", False) and not qkv_bias

    def block(weights: Weights, index: int) -> tuple[Attention, Sublayer]:
        attention = Attention(
            weights / "self_attn",
            config,
            rope,
            scale=config.attention_multiplier if granite else None,
            qk_norm=qk_norm,
            qkv_bias=qkv_bias or out_bias,
            out_bias=out_bias,
        )
        mlp_bias = getattr(config, "mlp_bias", False)
        return attention, GatedMlp(weights / "mlp", config.hidden_size, config.intermediate_size, mlp_bias)

    if not granite:
        return Decoder(weights, config, block)
    multipliers = Multipliers(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)
    return Decoder(weights, config, block, multipliers)
