"""DeepSeek V2, V3 and V3.2, and the families built on them: R1, Kimi K2 and GLM-5."""

from typing import Any

import torch
from torch import Tensor

from headrace.errors import UserError
from headrace.layers.experts import Experts
from headrace.layers.indexer import Indexer
from headrace.layers.latent_attention import LatentAttention
from headrace.layers.projection import GatedMlp
from headrace.layers.weights import Weights
from headrace.models.decoder import Decoder, Sublayer
from headrace.ops import Gating


def build(
    weights: Weights, config: Any, rope: Tensor, *, v2: bool = False, sparse: bool = False, glm: bool = False
) -> Decoder:
    layers, hidden = config.num_hidden_layers, config.hidden_size
    dense = min(config.first_k_dense_replace or 0, layers)
    mlp_types = getattr(config, "mlp_layer_types", None) or ["dense"] * dense + ["sparse"] * (layers - dense)
    indexer_types = getattr(config, "indexer_types", None) or ["full"] * layers
    if sparse and (indexer_types[0] != "full" or not config.q_lora_rank):
        raise UserError('sparse attention needs a q_lora_rank, and "full" as the first of indexer_types')

    def block(weights: Weights, index: int) -> tuple[LatentAttention, Sublayer]:
        indexer, predicts = None, index == layers  # The multi-token-prediction layer follows the last.
        if sparse and (predicts or indexer_types[index] == "full"):
            # V3.2's indexer pairs its RoPE dimensions otherwise than its attention does; GLM-5's does not.
            interleaved = getattr(config, "indexer_rope_interleave", glm)
            indexer = Indexer(weights / "self_attn.indexer", config, rope, interleaved)
        top_k = config.index_topk if sparse else None
        interleaved = getattr(config, "rope_interleave", True)
        attention = LatentAttention(weights / "self_attn", config, rope, interleaved, top_k, indexer)
        if not predicts and mlp_types[index] == "dense":
            return attention, GatedMlp(weights / "mlp", hidden, config.intermediate_size)
        gating = _v2_gating(config) if v2 else _v3_gating(weights / "mlp.gate", config)
        gating = gating._replace(factor=config.routed_scaling_factor, shared=config.n_shared_experts or 0)
        router = weights.take("mlp.gate.weight", config.n_routed_experts, hidden)
        return attention, Experts(weights / "mlp", router, config.moe_intermediate_size, gating)

    if getattr(config, "mlp_bias", False):
        raise UserError("mlp_bias is not supported beside experts")
    return Decoder(weights, config, block)


def _v2_gating(config: Any) -> Gating:
    if config.topk_method == "greedy":
        return Gating(config.num_experts_per_tok)
    if config.topk_method == "group_limited_greedy":
        return Gating(config.num_experts_per_tok, groups=config.n_group, top_groups=config.topk_group)
    raise UserError(f"topk_method {config.topk_method!r} is not supported for DeepSeek V2")


def _v3_gating(weights: Weights, config: Any) -> Gating:
    return Gating(
        config.num_experts_per_tok,
        sigmoid=True,
        renormalize=bool(config.norm_topk_prob),
        bias=weights.take("e_score_correction_bias", config.n_routed_experts, dtype=torch.float32),
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
