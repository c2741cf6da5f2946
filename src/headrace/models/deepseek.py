"""DeepSeek V2, V3 and V3.2, and the families built on them: R1, Kimi K2, GLM-4.7-Flash and GLM-5."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.errors import UserError
from headrace.layers.indexer import Indexer
from headrace.layers.latent_attention import LatentAttention
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import Block, Sublayer
from headrace.models.decoder import Decoder
from headrace.models.mlps import dense_mlp, load_experts
from headrace.ops import Gating

# DeepSeek's latent norms have this eps whatever the config says. GLM's have the config's.
_DEEPSEEK_LATENT_EPS = 1e-6

LoadGating = Callable[[Weights, ModelConfig], Gating]


def v2_gating(weights: Weights, config: ModelConfig) -> Gating:
    gating = Gating(config.num_experts_per_tok, factor=config.routed_scaling_factor, shared=config.n_shared_experts)
    if config.topk_method == "greedy":
        return gating
    if config.topk_method == "group_limited_greedy":
        return gating._replace(groups=config.n_group or 1, top_groups=config.topk_group or 1)
    raise UserError(f"topk_method {config.topk_method!r} is not supported for DeepSeek V2")


def v3_gating(weights: Weights, config: ModelConfig) -> Gating:
    return Gating(
        config.num_experts_per_tok,
        sigmoid=True,
        renormalize=config.norm_topk_prob,
        factor=config.routed_scaling_factor,
        bias=weights.take("e_score_correction_bias", config.num_experts, dtype=torch.float32),
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
        shared=config.n_shared_experts,
    )


def load_mlp(weights: Weights, config: ModelConfig, layer: int, gating: LoadGating = v3_gating) -> Sublayer:
    """The first few layers are dense. The others have experts, as has the prediction layer after the last."""
    if config.mlp_bias:
        raise UserError("mlp_bias is not supported beside experts")
    if layer < config.num_hidden_layers and not config.has_experts(layer):
        return dense_mlp(weights, config, layer)
    routing = gating(weights / "mlp.gate", config)
    return load_experts(weights / "mlp", config, routing, width=config.moe_intermediate_size)


def build(
    weights: Weights,
    config: ModelConfig,
    rope: Tensor,
    *,
    gating: LoadGating = v3_gating,
    sparse: bool = False,
    glm: bool = False,
) -> Decoder:
    if sparse and not (config.has_indexer(0) and config.q_lora_rank):
        raise UserError('sparse attention needs a q_lora_rank, and "full" as the first of indexer_types')
    latent_eps = config.rms_norm_eps if glm else _DEEPSEEK_LATENT_EPS
    top_k = config.index_topk if sparse else None

    def block(weights: Weights, layer: int) -> Block:
        is_predictor = layer == config.num_hidden_layers
        indexer = None
        if sparse and (is_predictor or config.has_indexer(layer)):
            indexer = Indexer(weights / "self_attn.indexer", config, rope)
        attention = LatentAttention(
            weights / "self_attn", config, rope, latent_eps=latent_eps, top_k=top_k, indexer=indexer
        )
        return Block(attention, load_mlp(weights, config, layer, gating))

    return Decoder(weights, config, block)
