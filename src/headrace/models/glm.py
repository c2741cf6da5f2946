"""GLM-4.5 to 4.7: grouped-query attention with partial RoPE, beside DeepSeek V3's experts."""

from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models import deepseek
from headrace.models.block import Block
from headrace.models.decoder import Decoder


def build(weights: Weights, config: ModelConfig, rope: Tensor) -> Decoder:
    def block(weights: Weights, layer: int) -> Block:
        attention = Attention(
            weights / "self_attn", config, rope, qk_norm=config.use_qk_norm, qkv_bias=config.attention_bias
        )
        return Block(attention, deepseek.load_mlp(weights, config, layer))

    return Decoder(weights, config, block)
