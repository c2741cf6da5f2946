"""Llama, and the families that differ from it only in details: Mistral, Mixtral, Qwen and Granite."""

from collections.abc import Callable

from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.expert_layouts import NUMBERED, STACKED
from headrace.layers.experts import Experts
from headrace.layers.mlp import GatedMlp, activation_of
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import Block, Sublayer
from headrace.models.decoder import Decoder, Multipliers
from headrace.ops import Gating


def dense_mlp(weights: Weights, config: ModelConfig, layer: int) -> Sublayer:
    return GatedMlp(weights / "mlp", config)


def qwen_experts(weights: Weights, config: ModelConfig, layer: int, *, shared_width: int = 0) -> Sublayer:
    if not config.has_experts(layer):
        return dense_mlp(weights, config, layer)
    gating = Gating(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    router = weights.take("mlp.gate.weight", config.num_experts, config.hidden_size)
    return Experts(
        weights / "mlp",
        router,
        gating,
        width=config.moe_intermediate_size,
        gated_shared_width=shared_width,
        activation=activation_of(config),
    )


def granite_experts(weights: Weights, config: ModelConfig, layer: int) -> Sublayer:
    # A softmax over the chosen logits equals the whole softmax, renormalized over the chosen.
    gating = Gating(config.num_experts_per_tok, renormalize=True)
    router = weights.take("block_sparse_moe.router.layer.weight", config.num_experts, config.hidden_size)
    return Experts(
        weights / "block_sparse_moe",
        router,
        gating,
        width=config.intermediate_size,
        layout=STACKED,
        activation=activation_of(config),
    )


def mixtral_experts(weights: Weights, config: ModelConfig, layer: int) -> Sublayer:
    gating = Gating(config.num_experts_per_tok, renormalize=True)
    router = weights.take("block_sparse_moe.gate.weight", config.num_experts, config.hidden_size)
    return Experts(
        weights / "block_sparse_moe",
        router,
        gating,
        width=config.intermediate_size,
        layout=NUMBERED,
        activation=activation_of(config),
    )


def build(
    weights: Weights,
    config: ModelConfig,
    rope: Tensor,
    *,
    mlp: Callable[[Weights, ModelConfig, int], Sublayer] = dense_mlp,
    qk_norm: bool = False,
    qkv_bias: bool = False,
    granite: bool = False,
) -> Decoder:
    # Qwen2 has biases on q, k and v alone, whatever its config says.
    out_bias = config.attention_bias and not qkv_bias
    scale = config.head_dim**-0.5
    multipliers = Multipliers()
    if granite:
        scale = config.attention_multiplier
        multipliers = Multipliers(
            embedding=config.embedding_multiplier,
            residual=config.residual_multiplier,
            logits=1 / config.logits_scaling,
        )

    def block(weights: Weights, layer: int) -> Block:
        attention = Attention(
            weights / "self_attn",
            config,
            rope,
            scale=scale,
            qk_norm=qk_norm,
            qkv_bias=qkv_bias or out_bias,
            out_bias=out_bias,
            window=config.layer_window(layer, len(rope)),
        )
        return Block(attention, mlp(weights, config, layer))

    return Decoder(weights, config, block, multipliers)
