"""The MLPs that several families share, each loaded from a layer's weights and its number."""

from collections.abc import Callable

import torch

from headrace.layers.expert_layouts import NUMBERED, ExpertLayout
from headrace.layers.experts import Experts
from headrace.layers.mlp import GatedMlp, activation_of
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models.block import Sublayer
from headrace.ops import Gating

LoadMlp = Callable[[Weights, ModelConfig, int], Sublayer]


def dense_mlp(weights: Weights, config: ModelConfig, layer: int) -> Sublayer:
    return GatedMlp(weights / "mlp", config)


def qwen_experts(weights: Weights, config: ModelConfig, layer: int, *, shared_width: int = 0) -> Sublayer:
    if not config.has_experts(layer):
        return dense_mlp(weights, config, layer)
    gating = Gating(config.num_experts_per_tok, renormalize=config.norm_topk_prob)
    width = config.moe_intermediate_size
    return load_experts(weights / "mlp", config, gating, width=width, gated_shared_width=shared_width)


def mixtral_experts(weights: Weights, config: ModelConfig, layer: int) -> Sublayer:
    gating = Gating(config.num_experts_per_tok, renormalize=True)
    return load_experts(weights / "block_sparse_moe", config, gating, width=config.intermediate_size, layout=NUMBERED)


def load_experts(
    weights: Weights,
    config: ModelConfig,
    gating: Gating,
    *,
    width: int,
    layout: ExpertLayout | None = None,
    router_name: str = "gate",
    router_dtype: torch.dtype | None = None,
    gated_shared_width: int = 0,
) -> Experts:
    """Experts with the config's activation, and their router. `Experts` explains the rest."""
    router = weights.take(f"{router_name}.weight", config.num_experts, config.hidden_size, dtype=router_dtype)
    return Experts(
        weights,
        router,
        gating,
        width=width,
        layout=layout,
        activation=activation_of(config),
        gated_shared_width=gated_shared_width,
    )
