"""A transformer block, which is what a family's file builds."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from headrace import ops
from headrace.kv_cache.field import CacheField
from headrace.layers.residual import Residual
from headrace.layers.weights import Weights
from headrace.model_config import ModelConfig


class Sublayer(Protocol):
    def __call__(self, residual: Residual, step: ops.Step) -> None:
        """Read the residual stream, and add to it once."""


class AttentionSublayer(Sublayer, Protocol):
    cache_fields: list[CacheField]


class Block(NamedTuple):
    attention: AttentionSublayer
    mlp: Sublayer


BuildBlock = Callable[[Weights, int], Block]  # from a layer's weights and its number


def load_block_norms(weights: Weights, config: ModelConfig) -> list[ops.Norm]:
    """The norm before the attention, and the one before the MLP."""
    names = ("input_layernorm", "post_attention_layernorm")
    return [weights.norm(name, config.hidden_size, config.rms_norm_eps) for name in names]
