"""Llama, and the families that differ from it only in details: Mistral, Mixtral, Qwen2 and Qwen3."""

from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import Block
from headrace.models.decoder import Decoder, Multipliers
from headrace.models.mlps import LoadMlp, dense_mlp


def build(
    weights: Weights,
    config: ModelConfig,
    rope: Tensor,
    *,
    mlp: LoadMlp = dense_mlp,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    scale: float | None = None,
    multipliers: Multipliers | None = None,
) -> Decoder:
    # Qwen2 has biases on q, k and v alone, whatever its config says.
    out_bias = config.attention_bias and not qkv_bias

    def block(weights: Weights, layer: int) -> Block:
        attention = Attention(
            weights / "self_attn",
            config,
            rope,
            scale=scale,
            qk_norm=qk_norm,
            qkv_bias=qkv_bias or out_bias,
            out_bias=out_bias,
            window=config.layer_window(layer, max_len=len(rope)),
        )
        return Block(attention, mlp(weights, config, layer))

    return Decoder(weights, config, block, multipliers)
