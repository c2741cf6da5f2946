"""What every family shares: an embedding, pre-norm blocks, and an output head."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from headrace import ops
from headrace.kv_cache.field import CacheField
from headrace.layers.experts import Experts
from headrace.layers.residual import Residual
from headrace.layers.vocabulary import Vocabulary
from headrace.layers.weights import Weights


class Sublayer(Protocol):
    def __call__(self, stream: Residual, step: ops.Step) -> None:
        """Read the stream, and add to it once."""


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
        self.vocabulary = Vocabulary(weights, config.vocab_size, hidden, config.tie_word_embeddings)
        self.sublayers: list[Sublayer] = []
        self.norms: list[ops.Norm] = []  # one before each sublayer, and one before the head
        self.cache_fields: list[CacheField] = []
        self.mesh = weights.mesh
        self.build_block = build_block
        self.predictor: Any = None  # a `MultiTokenPredictor`, if drafts need one
        for index in range(config.num_hidden_layers):
            block = weights / "model.layers" / index
            attention, mlp = build_block(block, index)
            self.sublayers += [attention, mlp]
            self.norms += [block.norm(name, hidden, eps) for name in ("input_layernorm", "post_attention_layernorm")]
            self.cache_fields += attention.cache_fields
            weights.on_layer_loaded()
        self.norms.append(weights.norm("model.norm", hidden, eps))

    def __call__(self, step: ops.Step) -> Tensor:
        """[tokens, hidden], before the final norm."""
        # The ranks that share out the vocabulary must all look up the same tokens.
        h = self.vocabulary.embed(step.context.all_tokens(step), self.multipliers.embedding)
        h = self._blocks(step.context.own_rows(h), step)
        return step.context.gather_rows(h)

    def logits(self, h: Tensor, out: Tensor | None = None) -> Tensor:
        return self.vocabulary.logits(h, self.norms[-1], self.multipliers.logits, out)

    def serve_peers(self, peer_tokens: int) -> None:
        for sublayer in self.sublayers:
            if isinstance(sublayer, Experts):
                sublayer.serve_peers(self.multipliers.residual, peer_tokens)

    def _blocks(self, h: Tensor, step: ops.Step) -> Tensor:
        stream = Residual(h, self.norms, self.multipliers.residual, self.mesh.tp)
        for sublayer in self.sublayers:
            sublayer(stream, step)
        return stream.residual
