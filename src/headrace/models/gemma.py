"""Gemma 3's text model: a norm before and after each sublayer, and sliding layers with a RoPE of their own."""

import torch
from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.mlp import GatedMlp
from headrace.layers.rope import rope_table
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import SANDWICH_NORMS, Block
from headrace.models.decoder import Decoder, Multipliers


def build(weights: Weights, config: ModelConfig, rope: Tensor) -> Decoder:
    max_len = len(rope)
    local_rope = rope_table(config, max_len, rope.device, rope=config.local_rope)

    def block(weights: Weights, layer: int) -> Block:
        attention = Attention(
            weights / "self_attn",
            config,
            local_rope if config.is_sliding(layer) else rope,
            scale=config.query_pre_attn_scalar**-0.5,
            qk_norm=True,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            window=config.layer_window(layer, max_len),
        )
        return Block(attention, GatedMlp(weights / "mlp", config))

    # Gemma's own code rounds this factor to the model's dtype.
    embedding_scale = torch.tensor(config.hidden_size**0.5, dtype=weights.backend.dtype).item()
    multipliers = Multipliers(embedding=embedding_scale)
    return Decoder(weights, config, block, multipliers, block_norms=SANDWICH_NORMS, tables=[local_rope])
