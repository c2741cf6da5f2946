"""What every family shares: an embedding, pre-norm blocks, and an output head."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from headrace import ops
from headrace.layers.cache_field import CacheField
from headrace.layers.projection import Projection
from headrace.layers.weights import Weights


class Sublayer(Protocol):
    def __call__(self, h: Tensor, norm: ops.Norm, scale: float, step: ops.Step) -> Tensor:
        """`h + scale * f(norm(h))`. The sublayer gets all three so that its kernels can fuse them."""


class AttentionSublayer(Sublayer, Protocol):
    cache_fields: list[CacheField]


class Multipliers(NamedTuple):
    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class Decoder:
    def __init__(
        self,
        weights: Weights,
        config: Any,
        build_block: Callable[[Weights, int], tuple[AttentionSublayer, Sublayer]],
        multipliers: Multipliers | None = None,
    ) -> None:
        hidden, eps, self.multipliers = config.hidden_size, config.rms_norm_eps, multipliers or Multipliers()
        self.embedding = weights.take("model.embed_tokens.weight", config.vocab_size, hidden)
        self.head = Projection(self._head_weight(weights, config.tie_word_embeddings))
        self.final_norm = weights.norm("model.norm", hidden, eps)
        self.sublayers: list[tuple[Sublayer, ops.Norm]] = []
        self.cache_fields: list[CacheField] = []
        for index in range(config.num_hidden_layers):
            block = weights / "model.layers" / index
            attention, mlp = build_block(block, index)
            self.sublayers.append((attention, block.norm("input_layernorm", hidden, eps)))
            self.sublayers.append((mlp, block.norm("post_attention_layernorm", hidden, eps)))
            self.cache_fields += attention.cache_fields
            weights.on_layer_loaded()

    def __call__(self, step: ops.Step) -> Tensor:
        """[tokens, hidden], before the final norm."""
        h = ops.take_rows(self.embedding, step.tokens, self.multipliers.embedding)
        for sublayer, norm in self.sublayers:
            h = sublayer(h, norm, self.multipliers.residual, step)
        return h

    def logits(self, h: Tensor, out: Tensor | None = None) -> Tensor:
        return self.head(h, norm=self.final_norm, scale=self.multipliers.logits, out=out)

    def _head_weight(self, weights: Weights, tied: bool) -> Tensor:
        # As in transformers, a head in the file wins over a config that says tied.
        if tied and "lm_head.weight" not in weights:
            return self.embedding
        head = weights.take("lm_head.weight", *self.embedding.shape)
        return self.embedding if tied and torch.equal(head, self.embedding) else head
