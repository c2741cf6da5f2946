"""Granite 3, dense or with experts: Llama, with four multipliers from its config."""

from torch import Tensor

from headrace.layers.expert_layouts import STACKED
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig
from headrace.models import llama
from headrace.models.block import Sublayer
from headrace.models.decoder import Decoder, Multipliers
from headrace.models.mlps import LoadMlp, dense_mlp, load_experts
from headrace.ops import Gating


def experts(weights: Weights, config: ModelConfig, layer: int) -> Sublayer:
    # A softmax over the chosen logits equals the whole softmax, renormalized over the chosen.
    gating = Gating(config.num_experts_per_tok, renormalize=True)
    return load_experts(
        weights / "block_sparse_moe",
        config,
        gating,
        width=config.intermediate_size,
        layout=STACKED,
        router_name="router.layer",
    )


def build(weights: Weights, config: ModelConfig, rope: Tensor, *, mlp: LoadMlp = dense_mlp) -> Decoder:
    multipliers = Multipliers(
        embedding=config.embedding_multiplier,
        residual=config.residual_multiplier,
        logits=1 / config.logits_scaling,
    )
    return llama.build(weights, config, rope, mlp=mlp, scale=config.attention_multiplier, multipliers=multipliers)
