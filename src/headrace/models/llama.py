"""Llama, and the families that differ from it only in details: Mistral, Qwen and Granite, with experts too."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from headrace.layers.attention import Attention
from headrace.layers.experts import Experts, read_stacked
from headrace.layers.projection import GatedMlp
from headrace.layers.weights import Weights
from headrace.models.decoder import Decoder, Multipliers, Sublayer
from headrace.ops import Gating


def dense_mlp(weights: Weights, config: Any, index: int) -> Sublayer:
    return GatedMlp(weights / "mlp", config.hidden_size, config.intermediate_size, getattr(config, "mlp_bias", False))


def qwen_experts(weights: Weights, config: Any, index: int) -> Sublayer:
    if index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step:
        return dense_mlp(weights, config, index)
    gating = Gating(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    router = weights.take("mlp.gate.weight", config.num_experts, config.hidden_size)
    return Experts(weights / "mlp", router, config.moe_intermediate_size, gating)


def granite_experts(weights: Weights, config: Any, index: int) -> Sublayer:
    # A softmax over the chosen logits equals the whole softmax, renormalised over the chosen.
    gating = Gating(config.num_experts_per_tok, renormalize=True)
    router = weights.take("block_sparse_moe.router.layer.weight", config.num_local_experts, config.hidden_size)
    return Experts(weights / "block_sparse_moe", router, config.intermediate_size, gating, read_stacked)


def build(
    weights: Weights,
    config: Any,
    rope: Tensor,
    *,
    mlp: Callable[[Weights, Any, int], Sublayer] = dense_mlp,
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
        return attention, mlp(weights, config, index)

    if not granite:
        return Decoder(weights, config, block)
    multipliers = Multipliers(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)
    return Decoder(weights, config, block, multipliers)
