"""A transformer block, which is what a family's file builds."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from headrace import ops
from headrace.kv_cache.field import CacheField
from headrace.layers.residual import Residual, SandwichResidual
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


class BlockNorms(NamedTuple):
    """Where a family's blocks have their norms."""

    names: tuple[str, ...]  # in the order in which they run
    residual: type[Residual]

    def load(self, weights: Weights, config: ModelConfig) -> list[ops.Norm]:
        return [weights.norm(name, config.hidden_size, config.rms_norm_eps) for name in self.names]


PRE_NORMS = BlockNorms(("input_layernorm", "post_attention_layernorm"), Residual)
SANDWICH_NORMS = BlockNorms(
    ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    SandwichResidual,
)
