"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from torch import Tensor

from headrace import ops
from headrace.layers.attention import Attention
from headrace.layers.expert_layouts import INTERLEAVED
from headrace.layers.experts import Experts
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import Block
from headrace.models.decoder import Decoder


def _experts(weights: Weights, config: ModelConfig) -> Experts:
    router = weights.take("router.weight", config.num_experts, config.hidden_size)
    gating = ops.Gating(
        config.num_experts_per_tok,
        renormalize=True,  # which makes it a softmax over the chosen logits
        logit_bias=weights.take("router.bias", config.num_experts),
    )
    activation = ops.Activation(slope=config.swiglu_alpha, limit=config.swiglu_limit, up_offset=1.0)
    return Experts(weights, router, gating, width=config.intermediate_size, layout=INTERLEAVED, activation=activation)


def build(weights: Weights, config: ModelConfig, rope: Tensor) -> Decoder:
    def block(weights: Weights, layer: int) -> Block:
        attention = Attention(
            weights / "self_attn",
            config,
            rope,
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            window=config.layer_window(layer, max_len=len(rope)),
            sinks=True,
        )
        return Block(attention, _experts(weights / "mlp", config))

    return Decoder(weights, config, block)
